"""A HiCache storage backend for SGLang: `--hicache-storage-backend dynamic`.

A page is one file, read and written in batches straight from the host pool.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tierfs.plugins._blocks import DEFAULT_TIMEOUT, Block, BlockCache
from tierfs.plugins._versions import require

_LATEST, _PREVIOUS = "1.0.1", "0.5.23"
_RELEASE = require("sglang", (_LATEST, _PREVIOUS))

# ruff: noqa: E402
from sglang.srt.mem_cache import hicache_storage
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)

from tierfs.plugins._sglang_events import Events
from tierfs.plugins._sglang_pools import Pool, file_name, flat_block
from tierfs.plugins._sglang_server import kv_cache_dtype, naming

# Whatever changes the meaning of a page's bytes.
_CONFIG_IDENTITY = (
    *("pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size"),
    *("is_mla_model", "logical_page_size"),
)


def _options(extra_config: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Options may stand beside SGLang's own, or in an object of their own."""
    flat = {**(extra_config or {}), **keywords}
    return {**flat, **flat.get("extra_config", {}), **flat.get("tierfs", {})}


def _wants_events(options: Mapping[str, Any], zero_copy: bool) -> bool:
    wanted = options.get("enable_kv_events", False)
    if wanted not in (True, False):
        raise ValueError(f'tierfs: "enable_kv_events" must be true or false, not {wanted!r}')
    if wanted and _RELEASE != _LATEST:
        raise ValueError(
            f'tierfs: "enable_kv_events" needs SGLang {_LATEST}, and this is {_RELEASE}'
        )
    if wanted and not zero_copy:
        raise ValueError('tierfs: "enable_kv_events" needs "interface_v1": 1 in the extra config')
    return bool(wanted)


def _ready_made_events(extra_info: Any) -> Mapping[str, Any]:
    """SGLang's BlockStored for each key of a call that may be announced."""
    fields = (extra_info and extra_info.extra_info) or {}
    return fields.get("kv_event_metadata") or {}


def _leading(found: Sequence[bool]) -> int:
    return next((at for at, ok in enumerate(found) if not ok), len(found))


def _usable_prefixes(transfer: Any, found: Sequence[bool]) -> set[int]:
    """The prefix lengths, in pages, from which a side pool can be restored."""
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        return set(range(1, _leading(found) + 1))
    if transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
        raise ValueError(f"the hit policy {transfer.hit_policy} is not supported")
    window, run, lengths = len(transfer.keys or ()) or 1, 0, set()
    for length, ok in enumerate(found, 1):
        run = run + 1 if ok else 0
        if run >= min(window, length):
            lengths.add(length)
    return lengths


_Move = Callable[[Pool, BlockCache, str, Sequence[str], Any], list[bool]]


class TierfsStorage(HiCacheStorage):
    """Options: `path`, a `cache` directory in a mount; `revision`, in place of the directory's;
    `timeout`, in seconds for a batch; `enable_kv_events`. Nothing raises after the start.
    """

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, keywords: Mapping[str, Any] | None = None) -> None:
        config, options = storage_config, _options(storage_config.extra_config, keywords or {})
        if "path" not in options:
            raise ValueError('tierfs: add "path": "/mnt/kv" to the backend\'s extra config')
        # Only this flag, and only at the top level, makes SGLang use the v1 calls.
        self._zero_copy = bool((config.extra_config or {}).get("interface_v1"))
        self.publishes_kv_events = _wants_events(options, self._zero_copy)

        self._model, self._tp = config.model_name or "", (config.tp_rank, config.tp_size)
        self._identity = {field: getattr(config, field) for field in _CONFIG_IDENTITY}
        self._identity["extra_backend_tag"] = options.get("extra_backend_tag")
        self._replicated = config.is_rank_replicated if _RELEASE == _LATEST else config.is_mla_model
        # SGLang announces a page once every rank that stores a part of it has done so.
        self.kv_event_shard = config.attn_cp_rank * config.tp_size + config.tp_rank
        self.kv_event_shard_count = 1 if self._replicated else config.attn_cp_size * config.tp_size

        path = options["path"]
        self._cache = BlockCache(path, float(options.get("timeout", DEFAULT_TIMEOUT)))
        self._naming = names = naming(path, options.get("revision"))
        self._events = Events(path, lambda: names.epoch) if self.publishes_kv_events else None
        self._pools: dict[str, Pool] = {}

    def _is_shared_by_ranks(self, name: str, host: Any) -> bool:
        """MLA pages are the same on every rank, but Mamba states and MHA drafts never are."""
        is_mha = any(kind.__name__ == "MHATokenToKVPoolHost" for kind in type(host).__mro__)
        sharded = name == PoolName.MAMBA or (name != PoolName.KV and is_mha)
        return bool(self._replicated) and not sharded

    def _register(self, name: str, host: Any, zero_copy: bool) -> None:
        identity = self._identity | {"pool": name}
        if not self._is_shared_by_ranks(name, host):
            identity["tp"] = self._tp
        if _RELEASE == _LATEST:
            span = hicache_storage.l3_page_span(host)
        else:
            span = host.page_size * getattr(host, "dcp_size", 1)
            # The model's name lacks the KV dtype here, and a host pool has every FP8 as uint8.
            identity["kv_cache_dtype"] = kv_cache_dtype()
        self._pools[name] = Pool(host, span, self._model, identity, zero_copy)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._register(str(PoolName.KV), mem_pool_host, self._zero_copy)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != PoolName.KV or PoolName.KV not in self._pools:
            with self._cache.forgiving():  # a side pool may come while the server runs
                self._register(str(host_pool_name), host_pool, zero_copy=True)

    def _exists(self, pool: str, keys: Sequence[str]) -> list[bool]:
        with self._cache.forgiving():
            folder = self._pools[pool].folder(self._naming.name())
            return self._cache.exists([file_name(folder, key) for key in keys])
        return [False] * len(keys)

    def _move(
        self, move: _Move, pool: str, keys: Sequence[str], indices: Any, extra_info: Any
    ) -> list[bool]:
        if not keys:
            return []
        with self._cache.forgiving():
            epoch, folder = self._naming.epoch, self._pools[pool].folder(self._naming.name())
            moved = move(self._pools[pool], self._cache, folder, keys, indices)
            if self._events and pool == PoolName.KV:
                events = _ready_made_events(extra_info)
                held = (key for key, ok in zip(keys, moved) if ok and key in events)
                self._events.announce({file_name(folder, key): events[key] for key in held}, epoch)
            return moved
        return [False] * len(keys)

    def pending_kv_events(self) -> int:
        return self._events.pending() if self._events else 0

    def take_kv_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return _leading(self._exists(PoolName.KV, keys))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move(Pool.load, PoolName.KV, keys, host_indices, extra_info)

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move(Pool.store, PoolName.KV, keys, host_indices, extra_info)

    # Hybrid models, which have pools beside the KV pool.

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        with self._cache.forgiving():
            pages = self.batch_exists(keys)
            usable, hits = set(range(1, pages + 1)), {str(PoolName.KV): pages}
            for transfer in pool_transfers or ():
                lengths = _usable_prefixes(transfer, self._exists(transfer.name, keys[:pages]))
                hits[transfer.name] = max(lengths, default=0)
                usable &= lengths
            hits = {name: count for name, count in hits.items() if count}
            return PoolTransferResult(max(usable, default=0), hits, sorted(usable))
        return PoolTransferResult.empty()

    def _move_all(self, move: _Move, transfers: Any, extra_info: Any) -> dict[str, list[bool]]:
        return {
            t.name: self._move(move, t.name, t.keys or (), t.host_indices, extra_info)
            for t in transfers
        }

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_all(Pool.load, transfers, extra_info)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_all(Pool.store, transfers, extra_info)

    # The copying calls, which SGLang uses without interface_v1.

    def _flat_folder(self) -> str:
        return self._pools[PoolName.KV].flat_folder(self._naming.name())

    def _flat(self, keys: Sequence[str], pages: Any) -> list[Block]:
        folder = self._flat_folder()
        return [flat_block(folder, key, page) for key, page in zip(keys, pages, strict=True)]

    def batch_get(
        self, keys: Sequence[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        with self._cache.forgiving():
            loaded = self._cache.load(self._flat(keys, target_locations))
            return [page if ok else None for page, ok in zip(target_locations, loaded)]
        return [None] * len(keys)

    def batch_set(
        self,
        keys: Sequence[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        with self._cache.forgiving():
            return all(self._cache.store(self._flat(keys, [page.contiguous() for page in values])))
        return False

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def exists(self, key: str) -> bool:
        """Whether `get` would find it."""
        with self._cache.forgiving():
            return self._cache.exists([file_name(self._flat_folder(), key)])[0]
        return False

    def clear(self) -> None:
        """Removes this rank's pages of these weights, and no others."""
        with self._cache.forgiving():
            name = self._naming.name()
            for pool in self._pools.values():
                for folder in {pool.folder(name), pool.flat_folder(name)}:
                    self._cache.clear(folder)

    def close(self) -> None:
        if self._events:
            self._events.close()
        self._naming.close()
        self._cache.close()
