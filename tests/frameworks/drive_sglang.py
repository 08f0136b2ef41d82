"""SGLang's HiCache storage backends, with its own host pool, called as its controller does."""

import json
import os
import signal
from unittest.mock import patch

import torch
from blocks import BLOCK_SIZE, MODEL, block, block_hash
from offline import stubbed

with stubbed("triton", "torchvision"):
    import sglang.srt.mem_cache.storage.hf3fs.mini_3fs_metadata_server  # noqa: F401
    from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

PAGE_TOKENS, HEADS, HEAD_DIM = 64, 4, 128
LAYERS = BLOCK_SIZE // (2 * PAGE_TOKENS * HEADS * HEAD_DIM * 2)
PLUGIN = {
    "backend_name": "tierfs",
    "module_path": "tierfs.plugins.sglang",
    "class_name": "TierfsStorage",
    "interface_v1": 1,
}


def host_pool(pages, layout, dtype):
    layers = tuple(torch.zeros(PAGE_TOKENS, HEADS, HEAD_DIM, dtype=dtype) for _ in range(LAYERS))
    pointers = torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.uint64)
    buffers = KVBuffers(
        k=layers, v=layers, k_data_ptrs=pointers, v_data_ptrs=pointers, layout=KVBufferLayout.NHD
    )
    geometry = MHABufferInfo(
        buffers=buffers,
        page_size=PAGE_TOKENS,
        head_num=HEADS,
        head_dim=HEAD_DIM,
        v_head_dim=HEAD_DIM,
        dtype=dtype,
        device=torch.device("cpu"),
    )
    return MHATokenToKVPoolHost(
        geometry,
        host_to_device_ratio=1,
        host_size=0,
        page_size=PAGE_TOKENS,
        layout=layout,
        pin_memory=False,
        device_capacity_tokens=PAGE_TOKENS,
        start_layer=0,
        end_layer=LAYERS,
        host_token_capacity=pages * PAGE_TOKENS,
    )


def page_keys(numbers):
    return [block_hash(number).hex() for number in numbers]


def slots(count):
    return torch.arange(count * PAGE_TOKENS)


def fill(pool, numbers):
    for at, number in enumerate(numbers):
        page = torch.frombuffer(bytearray(block(number)), dtype=pool.dtype)
        pool.set_from_flat_data_page(at * PAGE_TOKENS, page)


def page_bytes(pool, at):
    return pool.get_data_page(at * PAGE_TOKENS).view(torch.uint8).numpy().tobytes()


class Backend:
    """A backend with the zero-copy calls."""

    def __init__(self, kind, extra, pages=32, layout="page_first", dtype=torch.bfloat16, **fields):
        self.pool = host_pool(pages, layout, dtype)
        single = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0}
        usual = {"attn_cp_size": 1, "is_mla_model": False, "model_name": MODEL}
        config = HiCacheStorageConfig(
            **(single | usual | fields),
            enable_storage_metrics=False,
            is_page_first_layout=layout == "page_first",
            extra_config=extra,
        )
        self.storage = StorageBackendFactory.create_backend(kind, config, self.pool)
        self.storage.register_mem_pool_host(self.pool)

    def write(self, keys):
        return all(self.storage.batch_set_v1(keys, slots(len(keys))))

    def read(self, keys):
        return self.storage.batch_get_v1(keys, slots(len(keys)))

    def store(self, numbers):
        fill(self.pool, numbers)
        assert self.write(page_keys(numbers))

    def prefetch(self, keys):
        """Reads the leading run of hits into the pool, and says which pages arrived."""
        run = self.storage.batch_exists(keys)
        return (self.read(keys[:run]) if run else []) + [False] * (len(keys) - run)

    def load(self, numbers):
        self.pool.kv_buffer.zero_()
        arrived = self.prefetch(page_keys(numbers))
        return [page_bytes(self.pool, at) if ok else None for at, ok in enumerate(arrived)]

    def close(self):
        self.storage.close()


class File(Backend):
    def __init__(self, folder, **options):
        with patch.dict(os.environ, SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(folder)):
            super().__init__("file", {}, **options)

    def write(self, keys):
        pages = [self.pool.get_data_page(at * PAGE_TOKENS) for at in range(len(keys))]
        return self.storage.batch_set(keys, pages)

    def read(self, keys):
        pages = self.storage.batch_get(keys, [self.pool.get_dummy_flat_data_page() for _ in keys])
        for at, page in enumerate(pages):
            if page is not None:
                self.pool.set_from_flat_data_page(at * PAGE_TOKENS, page)
        return [page is not None for page in pages]


class FastFile(Backend):
    def __init__(self, folder, extra=None, **options):
        with patch.dict(os.environ, SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(folder)):
            super().__init__("fast_file", extra or {}, **options)


class Plugin(Backend):
    def __init__(self, folder, extra=None, **options):
        super().__init__("dynamic", PLUGIN | {"path": str(folder)} | (extra or {}), **options)


class Hf3fsMock(Backend):
    def __init__(self, folder, file_size):
        config = folder / "hf3fs.json"
        layout = {"file_path_prefix": f"{folder}/slots", "file_size": file_size}
        config.write_text(json.dumps(layout | {"numjobs": 4, "entries": 8}))
        with (
            patch.dict(os.environ, SGLANG_HICACHE_HF3FS_CONFIG_PATH=str(config)),
            patch.object(signal, "signal"),  # it would take Ctrl-C away from pytest
        ):
            super().__init__("hf3fs", {"use_mock_hf3fs_client": True})
