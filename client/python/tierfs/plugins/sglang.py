"""A HiCache storage backend for SGLang: `--hicache-storage-backend dynamic`.

A page is one file, read and written in batches straight from the host pool.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
    l3_page_span,
)

from tierfs import Address
from tierfs.plugins._blocks import DEFAULT_TIMEOUT, Block, BlockCache, namespace

# Whatever changes the meaning of a page's bytes. The model's name includes its KV dtype.
_CONFIG_IDENTITY = (
    *("pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size"),
    *("is_mla_model", "logical_page_size"),
)
_POOL_IDENTITY = (
    *("layout", "dtype", "page_size", "size_per_token", "storage_format_tag"),
    *("layer_num", "head_num", "head_dim", "start_layer", "end_layer"),
)


def _options(extra_config: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Options may stand beside SGLang's own, or in an object of their own."""
    flat = {**(extra_config or {}), **keywords}
    return {**flat, **flat.get("extra_config", {}), **flat.get("tierfs", {})}


def _name(folder: str, key: str) -> str:
    return f"{folder}/{quote(key, safe='')}.kv"


def _flat_block(folder: str, key: str, page: Any) -> Block:
    # Some pools have pages without bytes, and an empty file is never uploaded.
    memory = page if page.nbytes else memoryview(bytearray(1))
    return Block(_name(folder, key), memory, memory.nbytes)


class _Pool:
    """One host pool and its directories. Pages in place and flat copies of them can order their
    bytes differently, so each form has its own.
    """

    def __init__(self, host: Any, model: str, identity: dict[str, Any], zero_copy: bool) -> None:
        self.host = host
        self.span = l3_page_span(host)
        self.zero_copy = zero_copy and self._is_addressable()
        identity = identity | {field: getattr(host, field, None) for field in _POOL_IDENTITY}
        self.flat_folder = namespace(model, identity)
        self.folder = self.flat_folder + ("-v1" if self.zero_copy else "")

    def _is_addressable(self) -> bool:
        try:
            return self.host.get_page_buffer_meta(torch.arange(self.span)) is not None
        except (AttributeError, NotImplementedError, ValueError):
            return False

    def _starts(self, keys: Sequence[str], indices: Any) -> list[int]:
        if len(indices) != len(keys) * self.span:
            raise ValueError(f"{len(indices)} host slots for {len(keys)} pages of {self.span}")
        return list(indices[:: self.span].tolist())

    def _in_place(self, keys: Sequence[str], indices: Any) -> list[Block]:
        pointers, sizes = self.host.get_page_buffer_meta(indices)
        segments = list(map(Address, pointers, sizes))
        each, left_over = divmod(len(segments), len(keys))
        if left_over or not each:
            raise ValueError(f"{len(segments)} buffers for {len(keys)} pages")
        pages = (segments[at : at + each] for at in range(0, len(segments), each))
        return [
            Block(_name(self.folder, key), page, sum(segment.length for segment in page))
            for key, page in zip(keys, pages)
        ]

    def load(self, cache: BlockCache, keys: Sequence[str], indices: Any) -> list[bool]:
        starts = self._starts(keys, indices)
        if self.zero_copy:
            return cache.load(self._in_place(keys, indices))
        pages = [self.host.get_dummy_flat_data_page() for _ in keys]
        loaded = cache.load([_flat_block(self.folder, *pair) for pair in zip(keys, pages)])
        for start, page, ok in zip(starts, pages, loaded):
            if ok:
                self.host.set_from_flat_data_page(start, page)
        return loaded

    def store(self, cache: BlockCache, keys: Sequence[str], indices: Any) -> list[bool]:
        starts = self._starts(keys, indices)
        if self.zero_copy:
            return cache.store(self._in_place(keys, indices))
        pages = [self.host.get_data_page(start, flat=True).contiguous() for start in starts]
        return cache.store([_flat_block(self.folder, *pair) for pair in zip(keys, pages)])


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


_Move = Callable[[_Pool, BlockCache, Sequence[str], Any], list[bool]]


class TierfsStorage(HiCacheStorage):
    """Options: `path`, a `cache` directory in a mount; `revision`, which keeps different weights
    under one model name apart; `timeout`, in seconds for a batch. Only the constructor raises.
    """

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, keywords: Mapping[str, Any] | None = None) -> None:
        self._config = storage_config
        self._options = _options(storage_config.extra_config, keywords or {})
        if "path" not in self._options:
            raise ValueError('tierfs: add "path": "/mnt/kv" to the backend\'s extra config')
        timeout = float(self._options.get("timeout", DEFAULT_TIMEOUT))
        self._cache = BlockCache(self._options["path"], timeout)
        self._pools: dict[str, _Pool] = {}

    def _is_shared_by_ranks(self, name: str, host: Any) -> bool:
        """MLA pages are the same on every rank, but Mamba states and MHA drafts never are."""
        is_mha = any(kind.__name__ == "MHATokenToKVPoolHost" for kind in type(host).__mro__)
        sharded = name == PoolName.MAMBA or (name != PoolName.KV and is_mha)
        return bool(self._config.is_rank_replicated) and not sharded

    def _register(self, name: str, host: Any, zero_copy: bool) -> None:
        config = self._config
        with self._cache.forgiving():
            identity = {field: getattr(config, field) for field in _CONFIG_IDENTITY}
            identity |= {tag: self._options.get(tag) for tag in ("revision", "extra_backend_tag")}
            identity["pool"] = name
            if not self._is_shared_by_ranks(name, host):
                identity["tp"] = config.tp_rank, config.tp_size
            self._pools[name] = _Pool(host, config.model_name or "", identity, zero_copy)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        # Only this flag, and only at the top level, makes SGLang use the v1 calls.
        zero_copy = bool((self._config.extra_config or {}).get("interface_v1"))
        self._register(str(PoolName.KV), mem_pool_host, zero_copy)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != PoolName.KV or PoolName.KV not in self._pools:
            self._register(str(host_pool_name), host_pool, zero_copy=True)

    def _exists(self, pool: str, keys: Sequence[str]) -> list[bool]:
        with self._cache.forgiving():
            return self._cache.exists([_name(self._pools[pool].folder, key) for key in keys])
        return [False] * len(keys)

    def _move(self, move: _Move, pool: str, keys: Sequence[str], indices: Any) -> list[bool]:
        with self._cache.forgiving():
            return move(self._pools[pool], self._cache, keys, indices) if keys else []
        return [False] * len(keys)

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return _leading(self._exists(PoolName.KV, keys))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move(_Pool.load, PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move(_Pool.store, PoolName.KV, keys, host_indices)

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

    def _move_all(self, move: _Move, transfers: Sequence[Any]) -> dict[str, list[bool]]:
        return {t.name: self._move(move, t.name, t.keys or (), t.host_indices) for t in transfers}

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_all(_Pool.load, transfers)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_all(_Pool.store, transfers)

    # The copying calls, which SGLang uses without interface_v1.

    def _flat(self, keys: Sequence[str], pages: Any) -> list[Block]:
        folder = self._pools[PoolName.KV].flat_folder
        return [_flat_block(folder, key, page) for key, page in zip(keys, pages, strict=True)]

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
            return self._cache.exists([_name(self._pools[PoolName.KV].flat_folder, key)])[0]
        return False

    def clear(self) -> None:
        """Removes this rank's pages of this model, and no others."""
        for pool in self._pools.values():
            for folder in {pool.folder, pool.flat_folder}:
                self._cache.clear(folder)

    def close(self) -> None:
        self._cache.close()
