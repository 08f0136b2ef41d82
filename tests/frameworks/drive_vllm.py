"""vLLM's secondary tiers under its own tiering manager, called as its scheduler does."""

import uuid

import numpy as np
from blocks import BLOCK_SIZE, MODEL, block, block_hash
from offline import stubbed
from rig import wait_until

with stubbed("xgrammar"):
    import vllm.v1.kv_offload.tiering.fs.manager  # noqa: F401
    from vllm.v1.kv_offload import base, config
    from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

CHUNKS = 32
PLUGIN = {"type": "TierfsTier", "module_path": "tierfs.plugins.vllm"}


def offload_keys(numbers):
    return [base.make_offload_key(block_hash(number), 0) for number in numbers]


def offloading_config(tier, model=MODEL, dtype="bfloat16", layout="LBNHC", events=False):
    sizes = ("world_size", "local_world_size", "tp_size", "pp_size", "pcp_size", "dcp_size")
    return config.OffloadingConfig(
        groups=(config.OffloadingGroupConfig(16, ("layer",), group_id=0),),
        worker_kv_bytes_per_block=BLOCK_SIZE,
        enable_kv_cache_events=events,
        extra_config={"cpu_bytes_to_use": CHUNKS * BLOCK_SIZE, "secondary_tiers": [tier]},
        engine_id=uuid.uuid4().hex,
        model=config.OffloadingModelConfig(model, dtype),
        cache=config.OffloadingCacheConfig(tokens_per_hash=16, blocks_per_chunk=1),
        parallel=config.OffloadingParallelConfig(
            **dict.fromkeys(sizes, 1),
            rank=0,
            data_parallel_index=0,
            data_parallel_size=1,
            data_parallel_rank_local=None,
            is_parallelism_agnostic=False,
        ),
        kv_cache_layout=layout,
    )


class Tiering:
    """Unless `resets` is false, every request ends with a reset, so that the next load needs the
    secondary tier.
    """

    def __init__(self, tier, resets=True, **options):
        self.resets = resets
        self.manager = TieringOffloadingSpec(offloading_config(tier, **options)).get_manager()
        self.tier = self.manager.secondary_tiers[0]

    def chunks(self):
        return np.asarray(self.manager.primary_tier.get_kv_memoryview()).view(np.uint8)

    def begin(self):
        request = base.ReqContext(uuid.uuid4().hex)
        self.manager.on_new_request(request)
        return request

    def step(self):
        self.manager.on_schedule_end(base.ScheduleEndContext((), ()))

    def reset(self):
        self.manager.reset_cache()
        self.manager.on_reset_flushed()
        self.chunks()[:] = 0

    def finish(self, request):
        self.manager.on_request_finished(request)
        wait_until(lambda: self.step() or not self.manager.has_pending_work(), "the jobs to end")
        if self.resets:
            self.reset()

    def store(self, numbers):
        self.finish(self.begin_store(numbers))

    def begin_store(self, numbers):
        request, keys = self.begin(), offload_keys(numbers)
        trigger = next(iter(base.StoreTrigger))
        prepared = self.manager.prepare_store(keys, request, trigger=trigger)
        for number, chunk in zip(numbers, prepared.store_spec.chunk_ids):
            self.chunks()[chunk] = np.frombuffer(block(number), np.uint8)
        self.manager.complete_store(keys, request, trigger=trigger)
        return request

    def load(self, numbers):
        request, keys, verdicts = self.begin(), offload_keys(numbers), []

        def settled():
            verdicts[:] = [self.manager.lookup(key, request) for key in keys]
            self.step()
            return set(verdicts) <= {base.LookupResult.HIT, base.LookupResult.MISS}

        wait_until(settled, "every lookup to end in a hit or a miss")
        found = [key for key, verdict in zip(keys, verdicts) if verdict is base.LookupResult.HIT]
        places = self.manager.prepare_load(found, request).chunk_ids
        data = {key: self.chunks()[chunk].tobytes() for key, chunk in zip(found, places)}
        self.manager.complete_load(found, request)
        self.finish(request)
        return [data.get(key) for key in keys]

    def close(self):
        self.manager.shutdown()


class Fs(Tiering):
    def __init__(self, folder):
        super().__init__({"type": "fs", "root_dir": str(folder)})


class Plugin(Tiering):
    def __init__(self, folder, extra=None, resets=True, **options):
        tier = PLUGIN | {"root_dir": str(folder), "fixed_weights": resets} | (extra or {})
        super().__init__(tier, resets, **options)
