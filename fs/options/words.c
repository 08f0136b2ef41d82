/* Writing parsed options out as arguments again, for the servers that the keeper will start. */
#include "fs/options/private.h"

/* Adds `--name=value` to the options' words, and if it came from a restart, to their changes. */
static int add_flag(struct parser *parser, const char *name, const char *value, bool is_change)
{
	struct options *options = parser->options;
	const char *flag = options_sprintf(options, "--%s=%s", name, value);
	int err = text_list_add(&options->words, flag);

	return err || !is_change ? err : text_list_add(&options->changes, flag);
}

static int add_flags(struct parser *parser, const struct option_spec *spec)
{
	const struct options *options = parser->options;
	const struct text_list *sets = &options->sets;
	enum source source = parser->set_by[spec - option_table];
	int err = 0;

	if (spec->type == OPTION_DRIVES) {
		for (size_t i = 0; !err && i < options->extra_disk_count; i++)
			err = add_flag(parser, spec->name, parser->drives[i].typed,
			               parser->drives[i].source == FROM_RESTART);
		return err;
	}
	if (spec->type == OPTION_TEXT_LIST) {
		for (size_t i = 0; !err && i < sets->count; i++)
			err = add_flag(parser, spec->name, sets->items[i],
			               i >= sets->count - parser->set_counts[FROM_RESTART]);
		return err;
	}
	const char *value = spec->type == OPTION_PATH
	                            ? *(const char *const *)((const char *)options + spec->offset)
	                            : parser->typed[spec - option_table];

	if (source == FROM_PRESET)
		return 0;
	if (spec->offset != offsetof(struct options, config))
		return add_flag(parser, spec->name, value, source == FROM_RESTART);
	/* The words have what the file said, so only the next restart is to read it again. */
	return source != FROM_RESTART
	               ? 0
	               : text_list_add(&parser->options->changes,
	                               options_sprintf(parser->options, "--config=%s", value));
}

int options_list_words(struct parser *parser)
{
	struct options *options = parser->options;
	const char *source = options->source;
	int err = 0;

	for (size_t i = 0; !err && i < option_count; i++)
		err = add_flags(parser, &option_table[i]);
	for (size_t i = 0; !err && i < options->mount_flags.count; i++)
		err = text_list_add(
		        &options->words,
		        options_sprintf(options, "-o%s", options->mount_flags.items[i]));
	if (!err)
		err = text_list_add(&options->words, "--");
	/* The source names the mount in the mount table. After a restart, it may not be the remote.
	 */
	if (!err && source && !options->changes.count)
		err = text_list_add(&options->words, source);
	if (!err)
		err = text_list_add(&options->words, options->mountpoint);
	return err;
}
