"""How the pages of an SGLang host pool become files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import torch

from tierfs import Address
from tierfs.plugins._blocks import Block, BlockCache, namespace
from tierfs.plugins._sglang_weights import NO_VERSION, Name

_POOL_IDENTITY = (
    *("layout", "dtype", "page_size", "size_per_token", "storage_format_tag"),
    *("layer_num", "head_num", "head_dim", "start_layer", "end_layer"),
)


def file_name(folder: str, key: str) -> str:
    # Keys are usually hex digits, which quote() takes long to leave as they are.
    return f"{folder}/{key if key.encode().isalnum() else quote(key, safe='')}.kv"


def flat_block(folder: str, key: str, page: Any) -> Block:
    # Some pools have pages without bytes, and an empty file is never uploaded.
    memory = page if page.nbytes else memoryview(bytearray(1))
    return Block(file_name(folder, key), memory, memory.nbytes)


class Pool:
    """One host pool and its directories. Pages in place and flat copies of them can order their
    bytes differently, so each form has its own.
    """

    def __init__(
        self, host: Any, span: int, model: str, identity: dict[str, Any], zero_copy: bool
    ) -> None:
        """`span` is the number of host slots that one page takes."""
        self.host, self.span, self._model = host, span, model
        self.zero_copy = zero_copy and self._is_addressable()
        self._identity = identity | {field: getattr(host, field, None) for field in _POOL_IDENTITY}

    def flat_folder(self, name: Name) -> str:
        identity = self._identity | {"revision": name.revision}
        # Without a version, the folder must be the one in which tierfs 0.1 stored its pages.
        if name.weight_version != NO_VERSION:
            identity["weight_version"] = name.weight_version
        return namespace(self._model, identity)

    def folder(self, name: Name) -> str:
        """Where the pages of load() and store() belong."""
        return self.flat_folder(name) + ("-v1" if self.zero_copy else "")

    def _is_addressable(self) -> bool:
        try:
            return self.host.get_page_buffer_meta(torch.arange(self.span)) is not None
        except (AttributeError, NotImplementedError, ValueError):
            return False

    def _starts(self, keys: Sequence[str], indices: Any) -> list[int]:
        if len(indices) != len(keys) * self.span:
            raise ValueError(f"{len(indices)} host slots for {len(keys)} pages of {self.span}")
        return list(indices[:: self.span].tolist())

    def _in_place(self, folder: str, keys: Sequence[str], indices: Any) -> list[Block]:
        pointers, sizes = self.host.get_page_buffer_meta(indices)
        segments = list(map(Address, pointers, sizes))
        each, left_over = divmod(len(segments), len(keys))
        if left_over or not each:
            raise ValueError(f"{len(segments)} buffers for {len(keys)} pages")
        return [
            Block(file_name(folder, key), segments[at : at + each], sum(sizes[at : at + each]))
            for key, at in zip(keys, range(0, len(segments), each))
        ]

    def load(self, cache: BlockCache, folder: str, keys: Sequence[str], indices: Any) -> list[bool]:
        starts = self._starts(keys, indices)
        if self.zero_copy:
            return cache.load(self._in_place(folder, keys, indices))
        pages = [self.host.get_dummy_flat_data_page() for _ in keys]
        loaded = cache.load([flat_block(folder, *pair) for pair in zip(keys, pages)])
        for start, page, ok in zip(starts, pages, loaded):
            if ok:
                self.host.set_from_flat_data_page(start, page)
        return loaded

    def store(
        self, cache: BlockCache, folder: str, keys: Sequence[str], indices: Any
    ) -> list[bool]:
        starts = self._starts(keys, indices)
        if self.zero_copy:
            return cache.store(self._in_place(folder, keys, indices))
        pages = [self.host.get_data_page(start, flat=True).contiguous() for start in starts]
        return cache.store([flat_block(folder, *pair) for pair in zip(keys, pages)])
