/* Writing the journal, and cleaning its tail. */
#include "cache/node/private.h"

#include "cache/node/entry.h"
#include "cache/resume.h"

/* The log is cleaned once it is this many times as long as its bases, and has this many bytes. */
#define SLACK_FACTOR 3
#define MIN_CLEANED (512 * KIB)

static void note_range(struct engine *engine, struct node *node, uint32_t first, uint32_t end)
{
	struct journal *journal = &engine->nodes->journal;
	struct journal_place *place = &node->journal;

	assert_locked(engine);
	if (!journal->log || node->state & NODE_ANONYMOUS)
		return;
	if (!list_linked(&place->pending_link)) {
		list_append(&journal->pending, &place->pending_link);
		node_hold(node);
		place->first = place->end = 0;
		engine->changes_pending = true;
	}
	if (first < end) {
		place->first = place->end ? (uint32_t)min_u64(place->first, first) : first;
		place->end = (uint32_t)max_u64(place->end, end);
	}
}

void journal_note(struct engine *engine, struct node *node)
{
	note_range(engine, node, 0, 0);
}

void journal_note_page(struct engine *engine, const struct page *page)
{
	note_range(engine, page->node, page->index, page->index + 1);
}

void journal_note_cut(struct engine *engine, struct node *node, uint32_t index)
{
	note_range(engine, node, index, UINT32_MAX);
}

void journal_sign(struct engine *engine, const struct caller *caller, struct node *node)
{
	const struct shared_log *log = engine->nodes->journal.log;

	if (!log || !caller->receipt)
		return;
	/* The node's entry takes the head past this position, at the next commit of the log. */
	journal_note(engine, node);
	assert_rule(J2, list_linked(&node->journal.pending_link));
	*caller->receipt = (struct receipt){shared_log_head(log) + 1, node->row.ino};
}

/* Whether restoring the file's pages needs no system call. A large file's are not looked at. */
static bool pages_are_settled(const struct content *content)
{
	bool has_bytes = false;

	if (content->page_count > WHOLE_FILE_PAGES)
		return !content->resident;
	for (uint32_t i = 0; i < content->page_count; i++) {
		if (content->pages[i]->flags & (PAGE_LOADING | PAGE_DROPPING))
			return false;
		has_bytes |= content->pages[i]->length;
	}
	return !content->resident || (has_bytes && !content->resident->loan.lent);
}

static bool is_settled(const struct engine *engine, const struct node *node)
{
	if (!node_is_committed(engine, node) || node->writers || node->state & NODE_FROZEN)
		return false;
	if (!is_linked(node))
		return !node->handles && !node->content.resident;
	return !(node->state & NODE_PAGES_CHANGED) && !list_linked(&node->unsaved_link) &&
	       pages_are_settled(&node->content);
}

static uint16_t flags_of(const struct engine *engine, const struct node *node,
                         const struct loan *loan)
{
	return (is_settled(engine, node) ? ENTRY_SETTLED : 0) |
	       (node->row.unstable ? ENTRY_UNSTABLE : 0) |
	       (node->state & NODE_VANISHED ? ENTRY_VANISHED : 0) |
	       (node->state & NODE_WRITTEN ? ENTRY_WRITTEN : 0) |
	       (node->writers || node->state & NODE_FROZEN ? ENTRY_RESIZING : 0) |
	       (loan->mapped_writable ? ENTRY_MAPPED_WRITABLE : 0) |
	       (loan->written_directly ? ENTRY_WRITTEN_DIRECTLY : 0) |
	       (loan->direct ? ENTRY_DIRECT_WRITER : 0) |
	       (loan->reallocating ? ENTRY_REALLOCATING : 0);
}

void entry_describe(const struct engine *engine, const struct node *node, struct entry *out)
{
	static const struct loan no_loan;
	const struct content *content = &node->content;
	const struct loan *loan = content->resident ? &content->resident->loan : &no_loan;
	const struct row *row = &node->row;

	*out = (struct entry){
	        .ino = row->ino,
	        .next_id = engine->nodes->facts.next_id,
	        .longest_path = engine->nodes->facts.longest_path,
	        .origin_limit = content->origin_limit,
	        .store_drives = content->store_drives,
	        .memory_id = content->resident ? memory_file_id(content->resident->file) : 0,
	        .memory_bytes = content->resident ? content->resident->bytes : 0,
	        .lent = loan->lent,
	        .preallocated = loan->preallocated,
	        .slot_count = content->slot_count,
	        .write_error = content->write_error,
	        .flags = flags_of(engine, node, loan),
	        .class = node->class,
	        .xattrs_size = (uint32_t)row->xattrs.size,
	};
#define X(type, column) out->row.column = row->column;
	ROW_NUMBERS(X)
#undef X
#define X(column) out->column##_size = row->column ? (uint32_t)strlen(row->column) + 1 : 0;
	ROW_TEXTS(X)
#undef X
}

static bool is_worth_an_entry(const struct page *page)
{
	return page->slot || page->flags & ENTRY_PAGE_FLAGS;
}

bool entry_describe_page(const struct page *page, struct entry_page *out)
{
	struct slot slot =
	        page->slot ? page->node->content.slots[page->slot - 1] : (struct slot){0};

	*out = (struct entry_page){
	        .index = page->index,
	        .flags = page->flags & ENTRY_PAGE_FLAGS,
	        .length = page->length,
	        .charge = page->charge,
	        .reserved = page->reserved,
	        .slot = page->slot,
	        .saved = page->saved,
	        .slot_length = slot.length,
	        .slot_hash = slot.hash,
	        .place = slot.place,
	        .hash = page->flags & PAGE_HASHED ? page->hash : 0,
	};
	return is_worth_an_entry(page);
}

/* Returns the entry's size. */
static uint32_t write_entry(struct engine *engine, const struct node *node, uint32_t first,
                            uint32_t end)
{
	struct shared_log *log = engine->nodes->journal.log;
	struct page **pages = node->content.pages;
	uint32_t from = page_seek(node, first), to = page_seek(node, end);
	struct entry_page page;
	struct entry entry;

	entry_describe(engine, node, &entry);
	entry.first = first;
	entry.end = end;
	for (uint32_t i = from; i < to; i++)
		entry.page_count += is_worth_an_entry(pages[i]);
	uint64_t size = sizeof(entry) + entry.page_count * sizeof(page) + entry.xattrs_size;

#define X(column) size += entry.column##_size;
	ROW_TEXTS(X)
#undef X
	entry.size = (uint32_t)round_up(size, sizeof(uint64_t));
	shared_log_append(log, &entry, sizeof(entry));
	for (uint32_t i = from; i < to; i++)
		if (entry_describe_page(pages[i], &page))
			shared_log_append(log, &page, sizeof(page));
#define X(column) shared_log_append(log, node->row.column, entry.column##_size);
	ROW_TEXTS(X)
#undef X
	shared_log_append(log, node->row.xattrs.data, entry.xattrs_size);
	shared_log_append(log, &(uint64_t){0}, entry.size - size);
	return entry.size;
}

void journal_forget(struct engine *engine, struct node *node)
{
	engine->nodes->journal.base_bytes -= node->journal.base_size;
	node->journal.base_size = 0;
	list_remove(&node->journal.base_link);
}

static void write_base(struct engine *engine, struct node *node)
{
	struct journal *journal = &engine->nodes->journal;
	struct journal_place *place = &node->journal;

	journal_forget(engine, node);
	place->base = shared_log_head(journal->log);
	place->base_size = write_entry(engine, node, 0, UINT32_MAX);
	journal->base_bytes += place->base_size;
	list_append(&journal->bases, &place->base_link);
}

bool is_journaled(const struct engine *engine, const struct node *node)
{
	return !(node->state & NODE_ANONYMOUS) && (!row_says_all(engine, node) || node->writers ||
	                                           (node->handles && !is_linked(node)));
}

static struct node *oldest_base(const struct journal *journal)
{
	return list_empty(&journal->bases)
	               ? NULL
	               : CONTAINER_OF(journal->bases.next, struct node, journal.base_link);
}

/* Moves the tail past at most `steps` bases, so that no one release of the lock takes long. */
static void clean(struct engine *engine, size_t steps)
{
	const struct journal *journal = &engine->nodes->journal;

	for (struct node *node; steps && (node = oldest_base(journal)); steps--) {
		uint64_t length = shared_log_head(journal->log) - node->journal.base;

		if (length <= max_u64(SLACK_FACTOR * journal->base_bytes, MIN_CLEANED))
			break;
		if (is_journaled(engine, node))
			write_base(engine, node);
		else
			journal_forget(engine, node);
	}
}

void journal_flush(struct engine *engine)
{
	struct journal *journal = &engine->nodes->journal;
	size_t count = 0;

	for (struct list *link; (link = list_shift(&journal->pending)); count++) {
		struct node *node = CONTAINER_OF(link, struct node, journal.pending_link);
		const struct journal_place *place = &node->journal;

		if (list_linked(&place->base_link) && (place->first || place->end != UINT32_MAX))
			write_entry(engine, node, place->first, place->end);
		else if (!(node->state & NODE_ANONYMOUS))
			write_base(engine, node);
		node_release(node);
	}
	if (!count)
		return;
	clean(engine, 4 * count);
	const struct node *oldest = oldest_base(journal);
	uint64_t tail = oldest ? oldest->journal.base : shared_log_head(journal->log);

	/* The last process's entries stay for as long as some image is yet to be restored. */
	shared_log_commit(journal->log, journal->images ? 0 : tail);
}

void journal_start(struct engine *engine, struct shared_log *log)
{
	struct journal *journal = &engine->nodes->journal;

	journal->log = log;
	journal->first_id = engine->nodes->facts.next_id;
	/* A node that has been restored needs a base in any case, to override its old entries. */
	list_each (link, &engine->nodes->lists.all) {
		struct node *node = CONTAINER_OF(link, struct node, link);

		if (journal->images || is_journaled(engine, node))
			journal_note(engine, node);
	}
	nodes_apply_changes(engine);
}
