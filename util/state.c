#include "util/state.h"

#include "util/text.h"

#include <pwd.h>
#include <stdlib.h>
#include <unistd.h>

bool state_folder(char out[PATH_MAX])
{
	const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");

	if (geteuid() == 0)
		return text_copy(out, PATH_MAX, "/var/lib/tierfs");
	if (state && state[0] == '/')
		return text_format(out, PATH_MAX, "%s/tierfs", state);
	if (!home || home[0] != '/') {
		const struct passwd *account = getpwuid(geteuid());

		home = account ? account->pw_dir : NULL;
	}
	return home && text_format(out, PATH_MAX, "%s/.local/state/tierfs", home);
}
