"""An L2 adapter for LMCache's multiprocess mode.

A chunk is one file, and a task is one batch, read or written straight from L1's buffers.
"""

# ruff: noqa: E402 - the release is checked before anything is imported from it

from __future__ import annotations

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import compress, count
from typing import Any

from tierfs.plugins._blocks import DEFAULT_TIMEOUT, Block, BlockCache, namespace
from tierfs.plugins._revision import UNKNOWN, Revision, RevisionFollower
from tierfs.plugins._versions import require

require("lmcache", ("0.5.6", "0.5.7"))

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed import api
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.platform import create_event_notifier

# A batch is already parallel inside; these keep a cold task from holding up a warm one.
_LOOKUPS_AT_ONCE, _LOADS_AT_ONCE, _STORES_AT_ONCE = 4, 8, 2
_OPTIONS = {"path", "revision", "timeout"}
# Enough for the prompts of all running requests: 33 million tokens, divided by the ranks.
_LOOKUPS_REMEMBERED = 1 << 17


class _Tasks:
    """Tasks of one kind, and the descriptor that LMCache polls to hear of their ends."""

    def __init__(self, kind: str, at_once: int, cache: BlockCache, timeout: float) -> None:
        self._cache, self._timeout = cache, timeout
        self._pool = ThreadPoolExecutor(at_once, f"tierfs-{kind}")
        self._notifier = create_event_notifier()
        self._lock = threading.Lock()  # guards the two below
        self._numbers = count()
        self._results: dict[int, Any] = {}
        self.event_fd: int = self._notifier.fileno()

    def submit(self, work: Callable[[], Any], failure: Any) -> int:
        """The task's result is what `work` returns, or `failure` if it raises or starts late."""
        with self._lock:
            task = next(self._numbers)
        self._pool.submit(self._run, task, work, failure, time.monotonic() + self._timeout)
        return task

    def _run(self, task: int, work: Callable[[], Any], result: Any, latest: float) -> None:
        with self._cache.forgiving():
            # LMCache's locks on buffers expire, so a backlog must not grow without bound: a
            # task would then move the bytes of whichever chunk had taken the buffer.
            if time.monotonic() > latest:
                raise TimeoutError(f"a task waited over {self._timeout} s for its turn")
            result = work()
        with self._lock:
            self._results[task] = result
        self._notifier.notify()

    def take(self, task: int) -> Any:
        with self._lock:
            return self._results.pop(task, None)

    def take_all(self) -> dict[int, Any]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        """Once this returns, no task touches a buffer."""
        self._pool.shutdown()
        self._notifier.close()


class _Wanted:
    """The revision at which each chunk was first looked up, until it is loaded or stored.

    A request looks its prompt up before it computes it. If the revision is another by the time
    that a chunk of it is stored, either revision's weights may have made that chunk.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the one below
        self._revisions: OrderedDict[int, Revision] = OrderedDict()  # by hash(key), oldest first

    def add(self, keys: Iterable[Any], revision: Revision) -> None:
        with self._lock:
            for digest in map(hash, keys):
                self._revisions[digest] = self._revisions.pop(digest, revision)
            while len(self._revisions) > _LOOKUPS_REMEMBERED:
                self._revisions.popitem(last=False)

    def settle(self, keys: Iterable[Any], revision: Revision) -> list[bool]:
        """Forgets the keys. False for each that was looked up at another revision."""
        with self._lock:
            return [self._revisions.pop(hash(key), revision) == revision for key in keys]


@lru_cache(maxsize=1024)
def _folder(
    model: str, rank: int, group: int, layout: tuple[Any, ...], revision: str | None
) -> str:
    # The rank is LMCache's own, which holds the world size as well.
    identity = {"rank": rank, "group": group, "layout": layout, "revision": revision}
    return namespace(model, {"engine": "lmcache", **identity})


def _name(key: Any, shapes: Sequence[Any], dtypes: Sequence[Any], revision: Revision) -> str:
    if revision is UNKNOWN:
        raise OSError("the daemon has not said which revision the directory has")
    layout = tuple(zip(map(tuple, shapes), dtypes))
    folder = _folder(key.model_name, key.kv_rank, key.object_group_id, layout, revision)
    # A salt is a user's text, and may be longer than a name.
    salt = key.cache_salt and "-" + hashlib.sha256(key.cache_salt.encode()).hexdigest()[:32]
    return f"{folder}/{key.chunk_hash.hex()}{salt}.kv"


def _blocks(keys: Sequence[Any], objects: Sequence[Any], revision: Revision) -> list[Block]:
    blocks = []
    for key, chunk in zip(keys, objects, strict=True):
        shapes = chunk.get_shapes()
        if len(shapes[0]) == 1:
            # Nothing says which serde made these bytes, or from what.
            raise ValueError('chunks were serialized: remove "serde" from --l2-adapter')
        name = _name(key, shapes, chunk.get_dtypes(), revision)
        blocks.append(Block(name, chunk.byte_array, chunk.get_size()))
    return blocks


def _bitmap(bits: Sequence[bool]) -> Any:
    bitmap = Bitmap(len(bits))
    bitmap.batched_set([at for at, bit in enumerate(bits) if bit])
    return bitmap


class TierfsAdapter(L2AdapterInterface):
    """Options, in `adapter_params`: `path`, a `cache` directory in a mount; `revision`, which names
    the weights in place of the directory's setting; `timeout`, in seconds for a task. No method
    but the constructor and `close` blocks.

    A task's revision is fixed by its submit, so a queued write never gets a later one's name.
    """

    def __init__(self, options: Mapping[str, Any], l1_memory_desc: Any = None) -> None:
        super().__init__()
        if "path" not in options or not options.keys() <= _OPTIONS:
            raise ValueError(
                f"tierfs: adapter_params has {sorted(options)}: give path, a cache directory in a "
                "mount, and at most revision and timeout besides"
            )
        timeout = float(options.get("timeout", DEFAULT_TIMEOUT))
        self._path = options["path"]
        self._cache = BlockCache(self._path, timeout)
        pinned = options.get("revision")
        self._follower = RevisionFollower(self._path) if pinned is None else None
        self._pinned = str(pinned) or None  # the empty text stands for no revision
        self._wanted = _Wanted()
        self._lookups = _Tasks("lookup", _LOOKUPS_AT_ONCE, self._cache, timeout)
        self._loads = _Tasks("load", _LOADS_AT_ONCE, self._cache, timeout)
        self._stores = _Tasks("store", _STORES_AT_ONCE, self._cache, timeout)

    def _revision(self) -> Revision:
        return self._follower.current() if self._follower else self._pinned

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.event_fd

    def submit_lookup_and_lock_task(
        self, keys: Sequence[Any], group_layout_descs: Mapping[int, Any]
    ) -> int:
        """Locks nothing: a chunk that is evicted before its load is a miss."""
        revision = self._revision()
        self._wanted.add(keys, revision)

        def look_up() -> Any:
            layouts = [group_layout_descs[key.object_group_id] for key in keys]
            names = [_name(key, it.shapes, it.dtypes, revision) for key, it in zip(keys, layouts)]
            return _bitmap(self._cache.exists(names))

        return self._lookups.submit(look_up, Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Any:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: Sequence[Any]) -> None:
        pass

    def get_load_event_fd(self) -> int:
        return self._loads.event_fd

    def submit_load_task(self, keys: Sequence[Any], objects: Sequence[Any]) -> int:
        revision = self._revision()

        def load() -> Any:
            loaded = self._cache.load(_blocks(keys, objects, revision))
            self._wanted.settle(compress(keys, loaded), revision)
            return _bitmap(loaded)

        return self._loads.submit(load, Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Any:
        return self._loads.take(task_id)

    def get_store_event_fd(self) -> int:
        return self._stores.event_fd

    def submit_store_task(self, keys: Sequence[Any], objects: Sequence[Any]) -> int:
        revision = self._revision()
        certain = self._wanted.settle(keys, revision)

        def store() -> Any:
            blocks = list(compress(_blocks(keys, objects, revision), certain))
            stored = self._cache.store(blocks)
            return L2StoreResult(all(certain + stored), sum(block.size for block in blocks))

        return self._stores.submit(store, L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, Any]:
        return self._stores.take_all()

    def delete(self, keys: Sequence[Any]) -> None:
        """The inherited method would report a deletion that it had not made."""
        raise NotImplementedError(
            f"a key does not tell tierfs which file it is: remove files in {self._path} instead"
        )

    def get_memory_tags(self) -> Any:
        """LMCache has asked for these since 0.5.7. `_shared` is "shared" in --l2-adapter."""
        residency = api.MemoryResidency.REMOTE if self._shared else api.MemoryResidency.LOCAL
        return api.MemoryTags(api.MemorySegment.STORAGE, residency)

    def report_status(self) -> dict[str, Any]:
        """Always healthy, since LMCache works on without its L2."""
        revision = self._revision()
        return {
            "is_healthy": True,
            "type": type(self).__name__,
            "path": self._path,
            "revision": None if revision is UNKNOWN else revision,
            "revision_known": revision is not UNKNOWN,
        }

    def close(self) -> None:
        for tasks in (self._lookups, self._loads, self._stores):
            tasks.close()
        if self._follower:
            self._follower.close()
        self._cache.close()
