"""A secondary tier for vLLM's OffloadingConnector with TieringOffloadingSpec.

A chunk is one file, and a job is one batch, read or written straight from the CPU tier.
"""

# ruff: noqa: E402 - in another release, the imports would fail without saying why

from __future__ import annotations

from tierfs.plugins._versions import require

RELEASE = require("vllm", ("0.35", "0.36"))

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from vllm.v1.kv_offload.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.base import Locality, LookupResult, Medium
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from tierfs.plugins._blocks import DEFAULT_TIMEOUT, Block, BlockCache, namespace
from tierfs.plugins._revision import UNKNOWN, Revision, RevisionFollower
from tierfs.plugins._vllm_events import Events
from tierfs.plugins._vllm_weights import Engine, Pinned, Weights

# A batch is already parallel inside; these keep a cold job from holding up a warm one.
_LOADS_AT_ONCE, _STORES_AT_ONCE = 8, 2


class _Transfer(NamedTuple):
    job: Any
    folder: str  # fixed when the job is submitted, so a later revision never gets its chunks
    outcome: Future[tuple[list[bool], float]]  # whether each chunk moved, and the seconds taken


class _Lookups(AsyncLookupManager):
    """Its keys are the names of files, so a verdict holds for one revision only."""

    def __init__(self, tier_type: str, cache: BlockCache) -> None:
        self._cache = cache
        super().__init__(tier_type)

    def batch_lookup(self, keys: Sequence[str], req_context: Any) -> list[bool]:
        return self._cache.exists(keys)


def _folder(spec: Any, chunk_size: int, revision: str | None) -> str:
    """What vLLM's own file tier tells apart, and what it leaves out."""
    mapper = FileMapper.from_offloading_spec("", spec, spec.blocks_per_chunk, True)
    layout = None if spec.config.canonical_layout else spec.config.kv_cache_layout
    more = {"rank": mapper.rank, "size": chunk_size, "layout": layout, "revision": revision}
    return namespace(spec.config.model.name, mapper.get_run_config() | more)


def _name(folder: str, key: bytes) -> str:
    return f"{folder}/{key.hex()}.kv"


def _check_switches(**switches: object) -> None:
    """The text "false" would count as true."""
    for option, value in switches.items():
        if not isinstance(value, bool):
            raise ValueError(f"tierfs: {option} is {value!r}: give true or false, without quotes")


class TierfsTier(SecondaryTierManager):
    """Options: `root_dir`, a `cache` directory in a mount; `revision`, which names the weights in
    place of the directory's setting; `fixed_weights`, to go on sharing after a cache reset;
    `enable_kv_events`; `timeout`, in seconds for a job. Only the constructor raises, and no other
    method but `drain_jobs` and `shutdown` blocks.
    """

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        primary_kv_view: memoryview | None = None,
        tier_type: str = "TierfsTier",
        root_dir: str | None = None,
        revision: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        locality: str | None = None,
        *,
        fixed_weights: bool = False,
        enable_kv_events: bool = False,
        **common: Any,
    ) -> None:
        if root_dir is None:
            raise ValueError('tierfs: add "root_dir": "/mnt/kv" to the tier\'s options')
        if primary_kv_view is not None:  # 0.36 passes `parent_ctx` in its place
            common["primary_kv_view"] = primary_kv_view
        super().__init__(offloading_spec, tier_type=tier_type, **common)
        _check_switches(fixed_weights=fixed_weights, enable_kv_events=enable_kv_events)
        if enable_kv_events and not offloading_spec.kv_events_config.enable_kv_cache_events:
            raise ValueError(
                "tierfs: enable_kv_events is set, but vLLM publishes no events: "
                "set enable_kv_cache_events in --kv-events-config"
            )
        self.locality = None if locality is None else Locality(locality)
        self._cache = BlockCache(root_dir, float(timeout))
        setting = RevisionFollower(root_dir) if revision is None else Pinned(revision)
        self._weights = Weights(setting, Engine(), fixed_weights)
        self._events = Events(root_dir) if enable_kv_events else None
        self._lookups = _Lookups(self.tier_type, self._cache)
        self._loaders = ThreadPoolExecutor(_LOADS_AT_ONCE, "tierfs-load")
        self._storers = ThreadPoolExecutor(_STORES_AT_ONCE, "tierfs-store")
        # The tiering manager's lock guards the rest.
        self._revision: Revision = UNKNOWN
        self._folder: str | None = None  # that revision's, or None while nothing is shared
        self._transfers: list[_Transfer] = []
        self._results: list[Any] = []

    def _move_to(self, revision: Revision) -> None:
        self._revision, self._folder = revision, None
        if revision is not UNKNOWN:
            self._folder = _folder(self._offloading_spec, self.block_size_bytes, revision)
        if self._events:
            self._events.withdraw_all()

    def _follow_weights(self) -> str | None:
        """The folder for the KV that the engine is computing now."""
        if (revision := self._weights.revision()) != self._revision:
            self._move_to(revision)
        return self._folder

    def lookup(self, key: bytes, req_context: Any) -> Any:
        folder = self._follow_weights()
        found = folder is not None and self._lookups.lookup(_name(folder, key), req_context)
        if found is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def submit_store(self, job_metadata: Any) -> None:
        self._submit(self._storers, self._cache.store, job_metadata)

    def submit_load(self, job_metadata: Any) -> None:
        # Since 0.36 a load has no room in the CPU tier until it asks, under the manager's lock,
        # which the caller holds. If it gets none, vLLM wants to be told of a success.
        if RELEASE == "0.35" or job_metadata.materialize():
            self._submit(self._loaders, self._cache.load, job_metadata)
        else:
            self._results.append(JobResult(job_metadata.job_id, success=True))

    def _submit(
        self, pool: ThreadPoolExecutor, move: Callable[[list[Block]], list[bool]], job: Any
    ) -> None:
        if (folder := self._follow_weights()) is None:
            self._results.append(JobResult(job.job_id, success=False))
        else:
            outcome = pool.submit(self._run, move, job, folder)
            self._transfers.append(_Transfer(job, folder, outcome))

    def _blocks(self, job: Any, folder: str) -> list[Block]:
        memory = self._primary_kv_view
        return [
            Block(_name(folder, key), memory[chunk : chunk + 1], self.block_size_bytes)
            for key, chunk in zip(job.keys, map(int, job.chunk_ids), strict=True)
        ]

    def _run(
        self, move: Callable[[list[Block]], list[bool]], job: Any, folder: str
    ) -> tuple[list[bool], float]:
        began, moved = time.monotonic(), [False] * len(job.keys)
        with self._cache.forgiving():
            moved = move(self._blocks(job, folder))
        return moved, time.monotonic() - began

    def _conclude(self, transfer: _Transfer) -> Any:
        job, (moved, seconds) = transfer.job, transfer.outcome.result()
        names = [_name(transfer.folder, key) for key in job.keys]
        good = {name: key for name, key, ok in zip(names, job.keys, moved) if ok}
        if job.is_promotion:
            # Or the scheduler would ask for the same lost chunk for ever.
            self._lookups.mark_miss([name for name in names if name not in good])
        else:
            self._lookups.mark_present(good)
        if self._events and transfer.folder == self._folder:
            self._events.announce(good, job.req_context)
        partial = job.is_promotion and 0 < len(good) < len(moved)
        return JobResult(
            job.job_id,
            success=all(moved),
            successful_keys=list(good.values()) if partial else None,
            transfer_time=seconds,
            transfer_bytes=len(good) * self.block_size_bytes,
        )

    def get_finished_jobs(self) -> list[Any]:
        transfers, self._transfers = self._transfers, []
        results, self._results = self._results, []
        for transfer in transfers:
            if transfer.outcome.done():
                results.append(self._conclude(transfer))
            else:
                self._transfers.append(transfer)
        return results

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def drain_jobs(self) -> None:
        """vLLM calls this only to reset its caches, and empties the CPU tier next."""
        wait([transfer.outcome for transfer in self._transfers])
        self._weights.caches_reset()
        # Routers forget everything at a reset, even if the revision stays.
        self._move_to(UNKNOWN)

    def on_schedule_end(self, context: Any) -> None:
        if context.new_req_ids:  # a short request computes KV without a lookup or a store
            self._follow_weights()
        self._lookups.flush()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)

    def shutdown(self) -> None:
        self._lookups.shutdown()
        self._loaders.shutdown()
        self._storers.shutdown()
        if self._events:
            self._events.close()
        self._weights.close()
        self._cache.close()
