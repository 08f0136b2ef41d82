/* What the files of this folder share: the option table and the storing of values. */
#pragma once

#include "fs/options/options.h"
#include "fs/options/table.h"
#include "util/cmdline.h"

struct cmdline_option option_as_flag(const struct option_spec *spec);

/* Parses and stores a value, NULL for a bare switch. A relative path starts at `folder`. */
MUST_CHECK int option_store(struct options *options, const struct option_spec *spec,
                            const char *value, const char *folder, struct problem *problem);
/* A formatted copy that lasts until options_free(), or NULL. */
char *options_keep(struct options *options, const char *format, ...) PRINTF_LIKE(2);
/* -ENOMEM for a NULL text too. */
MUST_CHECK int text_list_add(struct text_list *list, const char *text);
