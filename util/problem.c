#include "util/problem.h"

#include <stdarg.h>
#include <stdio.h>

int problem_set(struct problem *problem, int err, const char *format, ...)
{
	struct problem filled; /* the arguments may quote the old text */
	va_list arguments;

	if (!problem)
		return err;
	va_start(arguments, format);
	if (vsnprintf(filled.text, sizeof(filled.text), format, arguments) < 0)
		filled.text[0] = '\0';
	va_end(arguments);
	*problem = filled;
	return err;
}
