"""The KV events that tell routers which chunks this node's memory and disk hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm.v1.kv_offload.base import Locality, Medium, OffloadingEvent

from tierfs.plugins._holdings import Holdings


def _event(keys: list[bytes], **more: Any) -> Any:
    # Dynamo ignores what is REMOTE, and the bucket is no nearer to this node than to any other.
    return OffloadingEvent(keys, Medium.STORAGE, locality=Locality.LOCAL, **more)


def _origin(keys: list[bytes], request: Any) -> dict[str, Any]:
    """The fields from which vLLM finds the tokens and the parent of each key."""
    if hasattr(OffloadingEvent, "req_context"):  # 0.35
        return {"req_context": request}
    positions = [request.get_offload_key_position(key) for key in keys]
    return {"req_id": request.req_id, "positions": positions}


class Events:
    """The tiering manager's lock guards all of it."""

    def __init__(self, path: str) -> None:
        self._holdings: Holdings[bytes] = Holdings(path)
        self._queued: list[Any] = []

    def announce(self, keys_by_name: Mapping[str, bytes], request: Any) -> None:
        """For chunks that were just stored or loaded."""
        new = [key for name, key in keys_by_name.items() if self._holdings.add(name, key)]
        if new:
            # Routers need parents first, and a job's keys come in any order.
            new.sort(key=lambda key: request.get_offload_key_position(key) or 0)
            origin = _origin(new, request)
            self._queued.append(_event(new, removed=False, removal_expected=True, **origin))

    def withdraw_all(self) -> None:
        """The next use of a chunk announces it again."""
        self._holdings.drop_all()
        self._queue_removals()

    def _queue_removals(self) -> None:
        if gone := self._holdings.take_gone():
            self._queued.append(_event(gone, removed=True))

    def take(self) -> list[Any]:
        self._queue_removals()
        events, self._queued = self._queued, []
        return events

    def close(self) -> None:
        self._holdings.close()
