/*
 * Criterion maps the memory that it shares with each test at an address drawn with rand_r(), nearly
 * always one that ThreadSanitizer has reserved, and then gives up. This rand_r(), linked only into
 * such builds, steers it to the free range just below the program. Other callers see no change.
 */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* Criterion maps at 0x200000000000 + (draw << 24), so these are 0x5500... to 0x5540... */
#define FIRST_GOOD_DRAW 0x350000
#define GOOD_DRAWS 0x4000

int rand_r(unsigned *seed)
{
	int (*real)(unsigned *) = dlsym(RTLD_NEXT, "rand_r");
	int draw = real(seed);
	Dl_info caller;

	if (dladdr(__builtin_return_address(0), &caller) &&
	    strstr(caller.dli_fname, "libcriterion"))
		return FIRST_GOOD_DRAW + draw % GOOD_DRAWS;
	return draw;
}
