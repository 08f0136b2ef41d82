/* tierctl bench: the work of a KV cache, timed on any directory. */
#pragma once

/* argv[0] is the command's name. Returns the exit status. */
int bench_main(int argc, char **argv);
