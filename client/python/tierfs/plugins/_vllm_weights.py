"""Which revision names the KV that a vLLM engine computes, as its weights change.

vLLM tells a tier of no weight update. The tier sees only the cache reset that goes with one, and
the weight version if the operator keeps one. The rules:

1. A reset ends a revision, because the weights may have changed. Resets with no request between
   them count as one.
2. The next revision is the first new value of the directory's setting, whether it was set before
   the reset or after it. Until then, nothing is loaded or stored.
3. A new value alone changes nothing: this engine may still have the old weights.
4. While the engine's own caches may hold KV of earlier weights, no revision is taken up.
"""

from __future__ import annotations

import logging
import traceback
import weakref
from typing import Any, NamedTuple

from tierfs.plugins._revision import UNKNOWN, Revision, RevisionFollower

logger = logging.getLogger("tierfs.plugins")


class Engine:
    """The EngineCore that is making this tier. vLLM passes no reference to it, so it is taken from
    the stack. A tiering manager that runs on its own has none.
    """

    def __init__(self) -> None:
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        cores = (caller for caller in callers if hasattr(type(caller), "get_weight_version"))
        # The core owns the tier, and a cycle would keep its GPU memory from being freed.
        self._core: Any = next(map(weakref.proxy, cores), None)

    def weight_version(self) -> str | None:
        return None if self._core is None else str(self._core.get_weight_version())

    def holds_blocks(self) -> bool:
        """vLLM resets its tiers even when running requests keep it from clearing the GPU."""
        return self._core is not None and bool(self._core.scheduler.get_kv_cache_usage())


class Pinned(NamedTuple):
    """The tier's `revision` option, which takes the place of the directory's setting."""

    revision: str

    def current(self) -> Revision:
        return self.revision

    def refresh(self) -> Revision:
        return self.revision

    def close(self) -> None:
        pass


class Weights:
    """The tiering manager's lock guards all of it. `fixed` is the operator's promise that a reset
    never means other weights.
    """

    def __init__(self, setting: RevisionFollower | Pinned, engine: Engine, fixed: bool) -> None:
        self._setting, self._engine, self._fixed = setting, engine, fixed
        self._revision = setting.current()  # UNKNOWN while nothing is shared
        self._spent = self._revision  # the latest value that may name these or earlier weights
        self._original = True  # nothing suggests other weights than those loaded at the start
        self._idle = False  # no request has run since the last reset
        self._mixed = False  # rule 4
        self._version = engine.weight_version()
        self._version_may_change = False  # the reset for a revision comes before its update

    def revision(self) -> Revision:
        """Call whenever the engine works on a request. Never blocks."""
        if self._version_changed() and not self._idle:
            self._mixed = True
            self._stop("the weight version changed without a cache reset")
        self._idle = False
        if self._revision is UNKNOWN and not self._mixed:
            latest = self._setting.current()
            if self._original or self._is_new(latest):
                self._take_up(latest)
            elif self._spent is UNKNOWN:
                self._spent = latest
        return self._revision

    def caches_reset(self) -> None:
        """May wait for the daemon."""
        if self._fixed:
            return
        self._version_changed()
        latest, sharing = self._setting.refresh(), self._revision is not UNKNOWN
        self._mixed = self._engine.holds_blocks()
        if self._mixed:
            self._stop("running requests kept the GPU's cache from being reset")
        elif sharing and self._is_new(latest):
            self._take_up(latest)
            self._version_may_change = True
        elif not (self._idle and latest == self._revision):
            self._stop("the caches were reset, so the weights may have changed")
        # A value that came while nothing was shared names the weights from before this reset.
        self._spent, self._original, self._idle = latest, False, True

    def _version_changed(self) -> bool:
        before, self._version = self._version, self._engine.weight_version()
        if self._version != before and self._idle:
            if not self._version_may_change:
                self._stop("the weight version changed twice under one revision")
            self._version_may_change = False
        return self._version != before

    def _is_new(self, latest: Revision) -> bool:
        return self._spent is not UNKNOWN and latest not in (UNKNOWN, None, self._spent)

    def _take_up(self, revision: Revision) -> None:
        self._revision = self._spent = revision

    def _stop(self, reason: str) -> None:
        if self._revision is not UNKNOWN:
            logger.warning("tierfs: not sharing blocks: %s. %s", reason, self._remedy())
        self._revision, self._original = UNKNOWN, False

    def _remedy(self) -> str:
        if self._fixed:
            return "Restart the server, without fixed_weights"
        if isinstance(self._setting, Pinned):
            step = "Restart the server with the revision of its weights"
        elif self._mixed:
            step = "Pause and resume the server, then run `tierctl set DIR revision=NEW`"
        else:
            step = "Run `tierctl set DIR revision=NEW` once every server has its new weights"
        return f"{step}. If they never change, give the tier the option fixed_weights"

    def close(self) -> None:
        self._setting.close()
