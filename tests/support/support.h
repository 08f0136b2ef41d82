/*
 * What tests share. Helpers fail the test themselves unless they return an error, so call those
 * from the test's own thread. Whatever they make (folders, mounts, processes, strings) is cleaned
 * up when the test ends, however it ends: there is nothing to free and no fixture to declare.
 *
 * Every test starts with no AWS_* or proxy variable from outside, the test keys of bucket.h, no
 * AWS files, and the instance metadata service turned off.
 */
#pragma once

#include "tests/support/bucket.h"
#include "tests/support/check.h"
#include "tests/support/mount.h"
#include "tests/support/process.h"
#include "tests/support/proxy.h"
#include "tests/support/sample.h"
#include "tests/support/scratch.h"
#include "tests/support/valkey.h"
