/* tierctl bench: the work of a KV cache, timed on any directory. */
#pragma once

/* words[0] is the command's name. Returns the exit status. */
int bench_main(char **words);
