/* An intrusive, circular, doubly linked list. A zeroed link is on no list. */
#pragma once

#include "util/base.h"

struct list {
	struct list *prev, *next;
};

/* The current link may be removed inside the loop. `link` is a name, which takes no parentheses. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define list_each(link, head)                                                                 \
	for (struct list *link = (head)->next, *link##_next = (link)->next; (link) != (head); \
	     (link) = link##_next, link##_next = (link)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void list_init(struct list *head)
{
	head->prev = head->next = head;
}

static inline bool list_empty(const struct list *head)
{
	return head->next == head;
}

static inline bool list_linked(const struct list *link)
{
	return link->next != NULL;
}

static inline void list_append(struct list *head, struct list *link)
{
	link->prev = head->prev;
	link->next = head;
	head->prev->next = link;
	head->prev = link;
}

static inline void list_prepend(struct list *head, struct list *link)
{
	list_append(head->next, link);
}

/* Does nothing to a link that is on no list. */
static inline void list_remove(struct list *link)
{
	if (!list_linked(link))
		return;
	link->prev->next = link->next;
	link->next->prev = link->prev;
	link->prev = link->next = NULL;
}

/* Removes and returns the first link, or NULL. */
static inline struct list *list_shift(struct list *head)
{
	struct list *link = head->next;

	if (link == head)
		return NULL;
	head->next = link->next;
	link->next->prev = head;
	link->prev = link->next = NULL;
	return link;
}
