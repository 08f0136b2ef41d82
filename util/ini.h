/* Files of `name = value` lines under optional `[section]` lines, as people really save them. */
#pragma once

#include "util/problem.h"

#define INI_SIZE_MAX (4 * MIB)

/* The strings last until the visitor returns. */
struct ini_entry {
	const char *section; /* trimmed; empty before the first section */
	const char *name;    /* trimmed, in the letter case of the file */
	const char *value;   /* without comment and quotes; NULL if the line has no '=' */
	const char *raw;     /* the value only trimmed, for those with quoting of their own */
	unsigned line;       /* from 1 */
	unsigned indent;     /* blanks before the name */
};

/* Nonzero ends the reading with that result. */
typedef int ini_visitor(void *context, const struct ini_entry *entry);

/*
 * Accepts LF, CRLF and CR, a byte order mark, and UTF-16. A comment starts with # or ; at the
 * start of a line, or after a blank outside quotes. One pair of quotes around a whole value is
 * dropped. Fails with what open() or read() said, -EFBIG, or -EINVAL for what is not such a file;
 * the problem then names the file. It is left alone when the visitor fails.
 */
MUST_CHECK int ini_read(const char *path, ini_visitor *visit, void *context,
                        struct problem *problem);
/* The same for text in memory. `origin` stands for the file's name in problems. */
MUST_CHECK int ini_parse(const char *text, size_t length, const char *origin, ini_visitor *visit,
                         void *context, struct problem *problem);
