#include "backends/s3/xml.h"

#include "backends/s3/buffer.h"
#include "util/text.h"

#include <errno.h>
#include <expat.h>
#include <limits.h>
#include <string.h>

#define PATH_SIZE 256

struct reader {
	XML_Parser parser;
	const char *root;
	xml_visitor *visit;
	void *context;
	char path[PATH_SIZE];
	struct buffer text;
	bool in_leaf;
	int err;
};

static void stop(struct reader *reader, int err)
{
	reader->err = err;
	XML_StopParser(reader->parser, XML_FALSE);
}

static void on_start(void *context, const XML_Char *name, const XML_Char **attributes)
{
	struct reader *reader = context;
	const char *colon = strrchr(name, ':');
	const char *local = colon ? colon + 1 : name;
	size_t used = strlen(reader->path);

	(void)attributes;
	if (reader->err)
		return;
	if (!*local || (!used && reader->root && strcmp(local, reader->root) != 0) ||
	    !text_format(reader->path + used, PATH_SIZE - used, "%s%s", used ? "/" : "", local))
		stop(reader, -EBADMSG);
	buffer_clear(&reader->text);
	reader->in_leaf = true;
}

static void on_text(void *context, const XML_Char *text, int length)
{
	struct reader *reader = context;

	if (reader->in_leaf)
		buffer_add(&reader->text, text, (size_t)length);
}

static void on_end(void *context, const XML_Char *name)
{
	struct reader *reader = context;
	char *slash = strrchr(reader->path, '/');
	int err = -ENOMEM;

	(void)name;
	if (reader->err)
		return;
	if (!reader->text.failed)
		err = reader->visit(reader->context, reader->path, buffer_text(&reader->text));
	if (err)
		stop(reader, err);
	*(slash ? slash : reader->path) = '\0';
	buffer_clear(&reader->text);
	reader->in_leaf = false;
}

/* Refuses a DOCTYPE. S3 never sends one, and it could define entities that expand without bound. */
static void on_doctype(void *context, const XML_Char *name, const XML_Char *system_id,
                       const XML_Char *public_id, int has_subset)
{
	(void)name;
	(void)system_id;
	(void)public_id;
	(void)has_subset;
	stop(context, -EBADMSG);
}

int xml_read(const char *document, size_t length, const char *root, xml_visitor *visit,
             void *context)
{
	struct reader reader = {.root = root, .visit = visit, .context = context};

	/* A slow operation keeps its connection alive with blanks, even before the declaration. */
	while (length && (*document == ' ' || *document == '\r' || *document == '\n')) {
		document++;
		length--;
	}
	if (!length || length > INT_MAX)
		return -EBADMSG;
	reader.parser = XML_ParserCreate("UTF-8");
	if (!reader.parser)
		return -ENOMEM;
	XML_SetUserData(reader.parser, &reader);
	XML_SetElementHandler(reader.parser, on_start, on_end);
	XML_SetCharacterDataHandler(reader.parser, on_text);
	XML_SetStartDoctypeDeclHandler(reader.parser, on_doctype);
	if (XML_Parse(reader.parser, document, (int)length, XML_TRUE) != XML_STATUS_OK &&
	    !reader.err)
		reader.err = -EBADMSG;
	XML_ParserFree(reader.parser);
	buffer_free(&reader.text);
	return reader.err;
}

static int keep_field(void *context, const char *path, const char *text)
{
	const char *slash = strrchr(path, '/');

	for (const struct xml_field *field = context; slash && field->name; field++)
		if (strcmp(slash + 1, field->name) == 0 &&
		    !text_copy(field->value, field->size, text))
			field->value[0] = '\0';
	return 0;
}

int xml_read_fields(const char *document, size_t length, const char *root,
                    const struct xml_field *fields)
{
	for (const struct xml_field *field = fields; field->name; field++)
		field->value[0] = '\0';
	return xml_read(document, length, root, keep_field, (void *)fields);
}
