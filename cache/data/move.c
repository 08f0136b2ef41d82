/* Saving a file's pages again, so that they leave a drive that is being emptied. */
#include "cache/data/private.h"

#include "cache/space/space.h"

/* NULL unless the page has a slot on a drive that is being emptied. */
static const struct disk_drive *drive_to_leave(const struct engine *engine, const struct page *page)
{
	const struct disk_drive *drive = page && page->slot ? page_drive(engine, page) : NULL;

	return drive && drive->closed ? drive : NULL;
}

/* Starts the page's save, unless it has one coming. Waits. */
static int move_page(struct engine *engine, struct node *node, uint32_t index)
{
	for (;;) {
		int err = pages_load(engine, &engine->background, node, index, index + 1);
		struct page *page = page_find(node, index);

		if (err || !drive_to_leave(engine, page) ||
		    page->flags & (PAGE_DIRTY | PAGE_SAVING))
			return err;
		if (disk_has_room(engine, page_unreserved(page))) {
			page->flags &= ~PAGE_READ_AHEAD;
			page_set_evicting(engine, page, false);
			page_start_save(engine, page, false);
			return 0;
		}
		/* A file that may be dropped is no better than those that would make way for it. */
		err = node_is_droppable(node) ? -ENOSPC
		                              : disk_make_room(engine, page_unreserved(page));
		if (err)
			return err;
	}
}

int content_leave_closed_drives(struct engine *engine, struct node *node)
{
	const struct content *content = &node->content;
	int err = 0;

	for (uint32_t index = 0, at; !err && (at = page_seek(node, index)) < content->page_count;
	     index++) {
		index = content->pages[at]->index;
		if (drive_to_leave(engine, content->pages[at]))
			err = move_page(engine, node, index);
	}
	return err;
}
