/*
 * Which keys changed lately. What a listing or the feed says about such a key may be older than
 * what we know, so it is checked instead of believed. Memory is fixed: the oldest part is
 * forgotten.
 */
#pragma once

#include "util/base.h"

struct history;

MUST_CHECK int history_create(struct history **out);
void history_note(struct history *history, uint64_t key_hash, int64_t now);
/* True also if the history does not reach back that far. */
bool history_changed_since(const struct history *history, uint64_t key_hash, int64_t time);
/* The earliest time for which the answer is exact. */
int64_t history_reach(const struct history *history);
