"""Tells the SGLang plug-in whose pages it is moving, by watching the server that it runs in.

SGLang tells a storage backend of neither updates nor flushes, so these come from its hook registry.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_context, get_model, get_serving

from tierfs.plugins._revision import UNKNOWN, Revision, RevisionFollower
from tierfs.plugins._sglang_weights import NO_VERSION, Name, NotSharing, Weights

_MANAGER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_UPDATER = "model_executor.model_runner_components.weight_updater.WeightUpdater"
# The sources in SGLang's log of changed settings.
_LOADED, _LABELLED = "model_runner.update_model_fields", "scheduler.weight_version"


class _Hooks:
    """Installed once, and kept while no backend is attached, so that no update goes unseen."""

    def __init__(self) -> None:
        self.weights = weights = Weights(lambda: get_serving().weight_version)
        self.pinned: str | None = None  # the `revision` option of the last backend
        self._load_succeeded = False
        # The scheduler keeps bound methods of its request handlers, and a backend that is attached
        # at run time comes too late to hook those. These are looked up at each call.
        self._install(
            (f"{_MANAGER}._observe_weight_load", HookType.AROUND, self._load),
            (f"{_MANAGER}.record_weight_version_after_update", HookType.BEFORE, self._loaded),
            (f"{_UPDATER}.begin_weight_update", HookType.BEFORE, _plain(weights.begin_update)),
            (f"{_UPDATER}.end_weight_update", HookType.AFTER, self._session_ended),
            ("managers.scheduler.Scheduler.run_batch", HookType.BEFORE, _plain(weights.computing)),
            (
                "managers.cache_controller.HiCacheController.reset",
                HookType.AFTER,
                _plain(weights.flushed),
            ),
        )
        self._catch_up()

    @staticmethod
    def _install(*hooks: tuple[str, HookType, Callable[..., Any]]) -> None:
        # The registry's apply_hooks() would pass over a target that another plug-in has hooked,
        # and would only log one that is missing.
        for name, kind, hook in hooks:
            HookRegistry._apply_target(f"sglang.srt.{name}", [(kind, hook, None)])

    def _catch_up(self) -> None:
        """Allows for the updates that came before the first backend was attached."""
        log = get_context().overrides_log()
        changes = [source for source, _ in log if source in (_LOADED, _LABELLED)]
        if changes:
            self.weights.begin_update()
            self.weights.end_update(succeeded=True)
            if changes[-1] == _LABELLED:
                self.weights.forget_name()

    @contextmanager
    def _load(self, observe: Callable[..., Any], *arguments: Any) -> Iterator[None]:
        self._load_succeeded = False
        self.weights.begin_update()
        try:
            with observe(*arguments):
                yield
        finally:
            self.weights.end_update(self._load_succeeded)

    def _loaded(self, *_: Any) -> None:
        self._load_succeeded = True

    def _session_ended(self, error: str | None, *_: Any, **__: Any) -> None:
        self.weights.end_update(succeeded=error is None)


def _plain(call: Callable[[], None]) -> Callable[..., None]:
    return lambda *_, **__: call()


_hooks = functools.cache(_Hooks)


class _Offers(RevisionFollower):
    """Offers every answer, since an idle server too must take the first name that comes."""

    def __init__(self, path: str, weights: Weights) -> None:
        self._weights = weights
        super().__init__(path)

    def refresh(self) -> Revision:
        revision = super().refresh()
        self._weights.offer(revision)
        return revision


class InServer:
    """Names pages after the weights of the scheduler in this process."""

    def __init__(self, path: str, pinned: str | None) -> None:
        hooks = _hooks()
        self._weights = hooks.weights
        if pinned != hooks.pinned:
            hooks.pinned = pinned
            self._weights.forget_name()
        self._offers = _Offers(path, self._weights) if pinned is None else None
        if pinned is not None:
            self._weights.offer(pinned)

    @property
    def epoch(self) -> object:
        return self._weights.epoch

    def name(self) -> Name:
        return self._weights.name()

    def close(self) -> None:
        if self._offers:
            self._offers.close()
        self._weights.offer(UNKNOWN)


class Standalone:
    """For a program that drives the backend itself. With no weights to watch, pages are named
    after the revision of the moment.
    """

    def __init__(self, path: str, pinned: str | None) -> None:
        self._pinned = pinned
        self._follower = RevisionFollower(path) if pinned is None else None

    @property
    def epoch(self) -> object:
        return self._follower and self._follower.current()

    def name(self) -> Name:
        revision = self._follower.refresh() if self._follower else self._pinned
        if revision is UNKNOWN:
            raise NotSharing("the directory's revision is unknown: check the mount")
        return Name(revision, NO_VERSION)

    def close(self) -> None:
        if self._follower:
            self._follower.close()


def _in_server() -> bool:
    return bool(get_context().is_config_namespace_published("serving"))


def naming(path: str, pinned: str | None) -> InServer | Standalone:
    """`pinned`, if given, stands in place of the directory's revision."""
    return InServer(path, pinned) if _in_server() else Standalone(path, pinned)


def kv_cache_dtype() -> str | None:
    """The server's --kv-cache-dtype."""
    return get_model().kv_cache_dtype if _in_server() else None
