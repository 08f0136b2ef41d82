/* The table that declares every option of the daemon. */
#pragma once

#include "util/base.h"

enum option_type {
	OPTION_SWITCH,
	OPTION_TEXT,
	OPTION_TEXT_LIST,
	OPTION_PATH,
	OPTION_CHOICE,      /* stores the position among the words of `argument` */
	OPTION_CHOICE_TEXT, /* stores the word */
	OPTION_COUNT,
	OPTION_ID,   /* this and the next store a struct optional_number */
	OPTION_MASK, /* in octal */
	OPTION_SIZE,
	OPTION_MEMORY_SIZE,
	OPTION_DISK_SIZE,
	OPTION_SIZE_OR_OFF, /* stores a struct optional_size */
	OPTION_DRIVES,      /* see drives.c */
	OPTION_TIME,
};

struct option_spec {
	const char *topic; /* a heading in --help, set on the first option under it */
	const char *name, *argument;
	enum option_type type;
	size_t offset;
	const char *help;
	const char *preset; /* optional: the default, parsed like any value */
	uint64_t min, max;  /* the range of a number; a `max` of 0 means no limit */
};

extern const struct option_spec option_table[];
extern const size_t option_count;
