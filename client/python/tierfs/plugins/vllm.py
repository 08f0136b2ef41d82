"""A secondary tier for vLLM's OffloadingConnector with TieringOffloadingSpec.

A chunk is one file, and a job is one batch, read or written straight from the CPU tier.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from vllm.v1.kv_offload.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.base import Locality, LookupResult, Medium
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from tierfs.plugins._blocks import DEFAULT_TIMEOUT, Block, BlockCache, namespace

# A batch is already parallel inside; these keep a cold job from holding up a warm one.
_LOADS_AT_ONCE, _STORES_AT_ONCE = 8, 2


class _Transfer(NamedTuple):
    job: Any
    outcome: Future[tuple[list[bool], float]]  # whether each chunk moved, and the seconds taken


class _Lookups(AsyncLookupManager):
    def __init__(self, tier_type: str, exists: Callable[[Sequence[bytes]], list[bool]]) -> None:
        self._exists = exists
        super().__init__(tier_type)

    def batch_lookup(self, keys: Sequence[bytes], req_context: Any) -> list[bool]:
        return self._exists(keys)


def _folder(spec: Any, chunk_size: int, revision: str | None) -> str:
    """What vLLM's own file tier tells apart, and what it leaves out."""
    mapper = FileMapper.from_offloading_spec("", spec, spec.blocks_per_chunk, True)
    layout = None if spec.config.canonical_layout else spec.config.kv_cache_layout
    more = {"rank": mapper.rank, "size": chunk_size, "layout": layout, "revision": revision}
    return namespace(spec.config.model.name, mapper.get_run_config() | more)


class TierfsTier(SecondaryTierManager):
    """Options: `root_dir`, a `cache` directory in a mount; `revision`, which keeps different
    weights under one model name apart; `timeout`, in seconds for a job. Only the constructor
    raises, and no other method but `drain_jobs` and `shutdown` blocks.
    """

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        primary_kv_view: memoryview,
        tier_type: str,
        root_dir: str,
        revision: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        locality: str | None = None,
        **common: Any,
    ) -> None:
        super().__init__(offloading_spec, primary_kv_view, tier_type, **common)
        self.locality = None if locality is None else Locality(locality)
        self._folder = _folder(offloading_spec, self.block_size_bytes, revision)
        self._cache = BlockCache(root_dir, float(timeout))
        self._lookups = _Lookups(tier_type, self._exists)
        self._loaders = ThreadPoolExecutor(_LOADS_AT_ONCE, "tierfs-load")
        self._storers = ThreadPoolExecutor(_STORES_AT_ONCE, "tierfs-store")
        self._transfers: list[_Transfer] = []  # guarded by the tiering manager's lock

    def _name(self, key: bytes) -> str:
        return f"{self._folder}/{key.hex()}.kv"

    def _exists(self, keys: Sequence[bytes]) -> list[bool]:
        return self._cache.exists([self._name(key) for key in keys])

    def _blocks(self, job: Any) -> list[Block]:
        memory = self._primary_kv_view
        return [
            Block(self._name(key), memory[chunk : chunk + 1], self.block_size_bytes)
            for key, chunk in zip(job.keys, map(int, job.chunk_ids), strict=True)
        ]

    def _run(self, move: Callable[[list[Block]], list[bool]], job: Any) -> tuple[list[bool], float]:
        began, moved = time.monotonic(), [False] * len(job.keys)
        with self._cache.forgiving():
            moved = move(self._blocks(job))
        return moved, time.monotonic() - began

    def lookup(self, key: bytes, req_context: Any) -> Any:
        found = self._lookups.lookup(key, req_context)
        if found is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def submit_store(self, job_metadata: Any) -> None:
        outcome = self._storers.submit(self._run, self._cache.store, job_metadata)
        self._transfers.append(_Transfer(job_metadata, outcome))

    def submit_load(self, job_metadata: Any) -> None:
        outcome = self._loaders.submit(self._run, self._cache.load, job_metadata)
        self._transfers.append(_Transfer(job_metadata, outcome))

    def _conclude(self, transfer: _Transfer) -> Any:
        job, (moved, seconds) = transfer.job, transfer.outcome.result()
        good = [key for key, ok in zip(job.keys, moved) if ok]
        if job.is_promotion:
            # Or the scheduler would ask for the same lost chunk for ever.
            self._lookups.mark_miss([key for key, ok in zip(job.keys, moved) if not ok])
        else:
            self._lookups.mark_present(good)
        partial = job.is_promotion and 0 < len(good) < len(moved)
        return JobResult(
            job.job_id,
            success=all(moved),
            successful_keys=good if partial else None,
            transfer_time=seconds,
            transfer_bytes=len(good) * self.block_size_bytes,
        )

    def get_finished_jobs(self) -> list[Any]:
        transfers, self._transfers, results = self._transfers, [], []
        for transfer in transfers:
            if transfer.outcome.done():
                results.append(self._conclude(transfer))
            else:
                self._transfers.append(transfer)
        return results

    def drain_jobs(self) -> None:
        wait([transfer.outcome for transfer in self._transfers])

    def on_schedule_end(self, context: Any) -> None:
        self._lookups.flush()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)

    def shutdown(self) -> None:
        self._lookups.shutdown()
        self._loaders.shutdown()
        self._storers.shutdown()
        self._cache.close()
