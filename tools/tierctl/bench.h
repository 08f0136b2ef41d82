/* tierctl bench times the workload of a KV cache in any directory. */
#pragma once

/* words[0] is the command's name. Returns the exit status. */
int bench_main(char **words);
