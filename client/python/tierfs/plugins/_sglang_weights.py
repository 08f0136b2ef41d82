"""Decides under which name an SGLang server may share its pages.

1. Weights keep their name for as long as they are loaded. A revision that is set meanwhile is
   for the next weights.
2. Changed weights have no name until the revision or the weight version is a new one.
3. Nothing is shared while the server's own caches may hold KV of earlier weights: a queued write
   would store it, and so would any page that is computed on top of it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from tierfs.plugins._revision import UNKNOWN, Revision

logger = logging.getLogger("tierfs.plugins")

#: SGLang's weight version when it was given none.
NO_VERSION = "default"


class Name(NamedTuple):
    revision: Revision
    weight_version: str


def _is_new(offered: Name, previous: Name) -> bool:
    """A revision that is unset, or is lost with its directory, names nothing."""
    same_version = offered.weight_version == previous.weight_version
    return not same_version or offered.revision not in (None, previous.revision)


class NotSharing(Exception):
    """Says why no page may be loaded or stored, and how to mend that."""


class Weights:
    """The weights of one scheduler process. No method blocks, and any thread may call it."""

    def __init__(self, version: Callable[[], str]) -> None:
        self._version = version
        self._lock = threading.Lock()  # guards all of the below
        self._revision: Revision = UNKNOWN
        self._name: Name | None = None
        self._previous: Name | None = None  # of the weights before these
        self._open_updates = 0
        self._update_failed = False
        self._caches_empty = False
        self._caches_stale = False
        #: Changes whenever what routers were told about this server stops being true.
        self.epoch = 0

    def name(self) -> Name:
        """For a load or a store that is about to begin. Raises NotSharing."""
        with self._lock:
            self._settle()
            if self._open_updates:
                raise NotSharing("the weights are being updated")
            if self._update_failed:
                raise NotSharing("a weight update failed: repeat it, with a new name")
            if self._name is None and self._revision is UNKNOWN:
                raise NotSharing("the directory's revision is unknown: check the mount")
            if self._name is None:
                raise NotSharing("the weights changed: set a new revision or weight version")
            if self._caches_stale:
                raise NotSharing("the server holds KV of its earlier weights: call /flush_cache")
            self._caches_empty = False
            return self._name

    def offer(self, revision: Revision) -> None:
        """Takes note of what the revision is now."""
        with self._lock:
            self._revision = revision
            self._settle()

    def forget_name(self) -> None:
        """Lets the weights take whatever name is offered next, as they did at the start."""
        with self._lock:
            self._revision, self._name, self._previous = UNKNOWN, None, None

    def begin_update(self) -> None:
        """Call before the weights change. An update inside another is a part of it."""
        with self._lock:
            self._begin_update()

    def end_update(self, succeeded: bool) -> None:
        """A failed update may leave the old weights, the new ones or some of each."""
        with self._lock:
            if not self._open_updates:  # the first backend was attached in the middle of it
                self._begin_update()
            self._open_updates -= 1
            self._update_failed |= not succeeded
            self._settle()

    def computing(self) -> None:
        """Call before the server computes KV."""
        with self._lock:
            self._settle()
            self._caches_empty = False
            self._caches_stale |= self._open_updates > 0

    def flushed(self) -> None:
        """Call once the server has dropped its KV and its queued writes."""
        with self._lock:
            self._settle()
            self._caches_empty, self._caches_stale = True, False
            self.epoch += 1

    def _begin_update(self) -> None:
        if not self._open_updates:
            self._settle()
            if not self._update_failed:
                self._retire(self._name or Name(self._revision, self._version()))
            self._caches_stale |= not self._caches_empty
            self._update_failed = False
        self._open_updates += 1

    def _retire(self, name: Name) -> None:
        self._name, self._previous = None, name
        self.epoch += 1

    def _settle(self) -> None:
        offered = Name(self._revision, self._version())
        if self._name and self._name.weight_version != offered.weight_version:
            # The caller of /update_weight_version may know of a change that was not seen here.
            self._retire(self._name)
            self._caches_stale |= not self._caches_empty
        if self._name or self._open_updates or self._update_failed or offered.revision is UNKNOWN:
            return
        if self._previous and self._previous.revision is UNKNOWN:
            # The first revision to be heard after an update may well date from before it.
            self._previous = self._previous._replace(revision=offered.revision)
        if self._previous is None or _is_new(offered, self._previous):
            self._name = offered
            logger.info("tierfs: the weights have revision %r and weight version %r", *offered)
