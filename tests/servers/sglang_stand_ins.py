"""`python -m sglang.launch_server`, with stand-ins for what needs a GPU.

They are set up on import, so that the processes which SGLang spawns get them too.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec


def missing_kernel(name):
    """Any kernel can be imported, and raises if it is called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments, **keywords):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return refuse


def copy_to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """The device has K's layers and then V's. The host has K and V as [page, layer, token]."""
    layers = len(src_ptrs) // len(dst_ptrs)
    for at, device in enumerate(src_ptrs):
        host = dst_ptrs[at // layers]
        host[dst_indices // page_size, at % layers, dst_indices % page_size] = device[src_indices]


def copy_to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


sys.modules["sgl_kernel"] = module_from_spec(ModuleSpec("sgl_kernel", None))
sys.modules["sgl_kernel"].__getattr__ = missing_kernel

from sglang.srt.mem_cache.pool_host import base, mha  # noqa: E402

base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30  # it would insist on 10 GiB of free memory
mha.MHATokenToKVPoolHost.pin_memory = property(lambda pool: False, lambda pool, wanted: None)
mha.transfer_kv_all_layer_direct_lf_pf = copy_to_host
mha.transfer_kv_per_layer_direct_pf_lf = copy_to_device

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
