/* Engines that are members of a cluster, on a real Valkey. */
#pragma once

#include "tests/engine/rig.h"

/* The test's own, which starts when it is first asked for. */
struct test_valkey *the_valkey(void);

/* Like start_engine(). It returns once the member has joined, and has swept. */
#define start_member(...) member_start(member_create((struct rig_config){__VA_ARGS__}))
struct rig *member_create(struct rig_config config);
struct rig *member_start(struct rig *rig);
/* Returns once it reads the stream, and has nothing left to announce. */
void await_announcements(struct rig *rig);
/* Returns once the other has applied every notice that this one has had reason to send. */
void pass_notices(struct rig *from, struct rig *to);
/* rig_put(), and await_announcements(). */
void share(struct rig *rig, const char *path, uint64_t seed, uint64_t size);
/* Puts a file into the root as libtierfs does, without asking the cluster for the name first. */
void put_without_lookup(struct rig *rig, const char *name, uint64_t seed, uint64_t size);
/* rig_verify() of a name that is there. A slow machine may turn a read into a miss, so it retries.
 */
MUST_CHECK int verify_shared(struct rig *rig, const char *path, uint64_t seed, uint64_t size);
/* How many keys Valkey has. */
uint64_t valkey_keys(void);
