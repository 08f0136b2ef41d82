/*
 * The list of --extra-disk. Every source adds to it. A folder that a stronger source names again
 * gets the size from there, and so does one that a later `tierctl restart` names.
 */
#include "fs/options/private.h"
#include "util/text.h"
#include "util/units.h"

#include <errno.h>
#include <string.h>

/* A size of 0 asks for the drive to be emptied. */
static int parse_size(const struct option_spec *spec, const char *text, struct extra_disk *out,
                      struct problem *problem)
{
	struct disk_limit limit;
	uint64_t bytes;

	out->drain = !units_parse_size(text, 0, &bytes, problem) && !bytes;
	int err = out->drain ? 0 : option_parse_disk_size(spec, &limit, text, problem);

	if (err)
		return problem_set(problem, err,
		                   "%s; if the colon is part of the folder's name, "
		                   "put a size after that, as in DIR:80%%",
		                   problem->text);
	out->size = out->drain ? 0 : limit.bytes;
	out->percent = out->drain ? 0 : limit.percent;
	return 0;
}

/* *size becomes the text of the size that is in force. */
static int parse_drive(struct parser *parser, const struct option_spec *spec, const char *value,
                       struct extra_disk *out, const char **size)
{
	const char *colon = strrchr(value, ':');

	if (colon && strchr(colon, '/'))
		colon = NULL;
	size_t length = colon ? (size_t)(colon - value) : strlen(value);

	if (!length)
		return problem_set(parser->problem, -EINVAL, "needs a folder: %s", spec->argument);
	while (length > 1 && value[length - 1] == '/')
		length--;
	const char *dir = options_sprintf(parser->options, "%.*s", (int)length, value);

	*size = colon ? colon + 1 : DEFAULT_DISK_SIZE;
	if (!dir)
		return problem_set(parser->problem, -ENOMEM, "out of memory");
	int err =
	        option_parse_path(parser->options, &out->dir, dir, parser->folder, parser->problem);

	return err ? err : parse_size(spec, *size, out, parser->problem);
}

int drives_add(struct parser *parser, enum source source, const struct option_spec *spec,
               const char *value)
{
	struct options *options = parser->options;
	struct extra_disk drive = {0};
	const char *size = NULL;
	size_t at = 0;
	int err = parse_drive(parser, spec, value ? value : "", &drive, &size);

	if (err)
		return err;
	while (at < options->extra_disk_count &&
	       !text_equal(options->extra_disks[at].dir, drive.dir))
		at++;
	if (at == ENGINE_MAX_EXTRA_DISKS)
		return problem_set(parser->problem, -E2BIG, "give at most %d drives",
		                   ENGINE_MAX_EXTRA_DISKS);
	if (at == options->extra_disk_count)
		options->extra_disk_count++;
	else if (parser->drives[at].source > source)
		return 0;
	else if (source != FROM_RESTART)
		return problem_set(parser->problem, -EINVAL, "%.200s is given twice; remove one",
		                   drive.dir);
	options->extra_disks[at] = drive;
	parser->drives[at].source = source;
	parser->drives[at].typed = options_sprintf(options, "%s:%s", drive.dir, size);
	return parser->drives[at].typed ? 0
	                                : problem_set(parser->problem, -ENOMEM, "out of memory");
}
