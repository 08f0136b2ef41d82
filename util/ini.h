/*
 * Reads files of `name = value` lines under optional `[section]` lines: tierfs's configuration, and
 * AWS's config and credentials files.
 *
 * The inih library cannot replace this, because it rejects or misreads files that work here. As of
 * r55 it:
 *  - splits lines at 200 bytes, less than a session token, and cuts section names at 49;
 *  - joins an indented line to the value above, and so hides AWS's nested settings;
 *  - keeps quotes, no-break spaces and trailing # comments in values;
 *  - rejects UTF-16, a name without a value, and a byte order mark after the first line;
 *  - finds nothing in a file whose lines end in CR.
 */
#pragma once

#include "util/problem.h"

#define INI_SIZE_MAX (4 * MIB)

/* The strings last until the visitor returns. */
struct ini_entry {
	const char *section; /* trimmed; empty before the first section */
	const char *name;    /* trimmed, in the letter case of the file */
	const char *value;   /* without comment and quotes; NULL if the line has no '=' */
	const char *raw; /* the value with its quotes and comment, for callers that parse those */
	unsigned line;   /* from 1 */
	unsigned indent; /* blanks before the name */
};

/* A visitor that returns nonzero ends the reading with that result. */
typedef int ini_visitor(void *context, const struct ini_entry *entry);

/*
 * Accepts LF, CRLF and CR, a byte order mark, and UTF-16. A comment starts with # or ; at the start
 * of a line, or after a blank outside quotes. One pair of quotes around a whole value is dropped.
 *
 * Fails with the error of open() or read(), -EFBIG, or -EINVAL for a malformed file; the problem
 * then names the file. If the visitor fails, the problem is left unchanged.
 */
MUST_CHECK int ini_read(const char *path, ini_visitor *visit, void *context,
                        struct problem *problem);
/* Like ini_read(), for text in memory. `origin` stands for the file's name in problems. */
MUST_CHECK int ini_parse(const char *text, size_t length, const char *origin, ini_visitor *visit,
                         void *context, struct problem *problem);
