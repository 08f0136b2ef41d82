/* POSIX as programs expect it. Each check runs in an empty directory, which is the current one. */
#pragma once

struct posix_check {
	const char *name;
	void (*run)(void);
};

/* Each ends with an entry of NULLs. */
extern const struct posix_check posix_data_checks[], posix_name_checks[];
