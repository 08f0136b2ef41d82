/*
 * Which keys have changed lately, by hash, for rule X2. Its size is fixed, so the oldest changes
 * are forgotten.
 */
#pragma once

#include "util/base.h"

struct history;

/* The caller frees it with free(). */
MUST_CHECK int history_create(struct history **out);
void history_note(struct history *history, uint64_t key_hash, int64_t now);
/* True also if the history does not reach back that far. */
bool history_changed_since(const struct history *history, uint64_t key_hash, int64_t time);
/* The earliest time for which the answer is exact. */
int64_t history_reach(const struct history *history);
