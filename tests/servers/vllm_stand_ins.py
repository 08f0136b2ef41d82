"""Lets vLLM's PyPI wheel, which has no CPU kernels, serve and offload without a GPU.

Only kernels and device checks are replaced. `--worker-cls` names this module's Worker, which makes
the server import it.
"""

import ctypes
from importlib.util import find_spec

# vLLM requires this import to come first: it replaces torch's streams and events.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

import torch
from vllm import _custom_ops
from vllm.platforms import PlatformEnum
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


def store_kv(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is indexed by block, head and token. A negative slot is padding."""
    real = torch.nonzero(slots >= 0).flatten()
    blocks, tokens = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[blocks, :, tokens] = key[real]
    value_cache[blocks, :, tokens] = value[real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **more):
    starts = query_start_loc.tolist()
    for start, end, length, table in zip(starts, starts[1:], seq_lens.tolist(), block_table):
        blocks = table[: -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        causal = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[None, start:end].transpose(1, 2)
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, causal, scale=more["scale"], enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)


def copy_blocks(sources, targets, sizes, **_):
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist()):
        ctypes.memmove(target, source, size)


def worker_on_any_device(spec, kv_caches):
    spec._worker = spec._worker or spec.create_worker(kv_caches)
    return spec._worker


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.cpu_attn_has_isa = lambda name: False
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_attn.ops.cpu_attn_reshape_and_cache = store_kv
cpu_attn.ops.cpu_attention_with_kv_cache = attend
torch.Event.query = lambda event: True
torch.Event.elapsed_time = lambda start, end: 1.0

if find_spec("vllm.v1.kv_offload.cpu.platforms"):
    # Since 0.36, each kind of device registers its way to copy.
    from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
    from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
    from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

    class Runtime(DeviceRuntime):
        capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

        def create_copy_engine(self, *, device_to_cpu, **_):
            config = TorchEngineConfig(torch.cuda, copy_blocks)
            return TorchCopyEngine(config, device_to_cpu=device_to_cpu)

    DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, "Runtime")
else:
    _custom_ops.swap_blocks_batch = copy_blocks
    CPUOffloadingSpec.get_worker = worker_on_any_device


class Worker(CPUWorker):
    pass
