/* The feed's tests run on the same fake clock as the engine's. */
#include "tests/engine/fake_clock.c" /* NOLINT(bugprone-suspicious-include) */
