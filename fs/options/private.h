/* What the files of this folder share: the option table and the storing of values. */
#pragma once

#include "fs/options/options.h"
#include "fs/options/table.h"
#include "util/cmdline.h"

struct cmdline_option option_as_flag(const struct option_spec *spec);

/* Parses and stores a value, which is NULL for a bare switch. Relative paths start at `folder`. */
MUST_CHECK int option_store(struct options *options, const struct option_spec *spec,
                            const char *value, const char *folder, struct problem *problem);
/* Returns a formatted string that lasts until options_free(), or NULL if memory runs out. */
char *options_sprintf(struct options *options, const char *format, ...) PRINTF_LIKE(2);
/* A NULL `text` gives -ENOMEM, so the result of an allocation can be passed in unchecked. */
MUST_CHECK int text_list_add(struct text_list *list, const char *text);
