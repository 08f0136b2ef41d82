"""LMCache's `fs` connector, and the `fs` adapter of its multiprocess mode."""

import asyncio

import offline  # noqa: F401
import torch
from blocks import BLOCK_SIZE, MODEL, block, block_hash
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.connector.fs_connector import FSConnector
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.utils import CacheEngineKey
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import FSL2Adapter, FSL2AdapterConfig
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from lmcache.v1.memory_management import MemoryFormat
from rig import wait_until

LAYERS, TOKENS, HEADS, HEAD_DIM = 4, 256, 2, 128
SHAPE = torch.Size([2, LAYERS, TOKENS, HEADS * HEAD_DIM])


class Chunks:
    def __init__(self):
        self.allocator = TensorMemoryAllocator(torch.empty(64 * BLOCK_SIZE, dtype=torch.uint8))

    def chunk(self, data=bytes(BLOCK_SIZE)):
        chunk = self.allocator.allocate(SHAPE, torch.bfloat16, MemoryFormat.KV_2LTD)
        memoryview(chunk.byte_array).cast("B")[:] = data
        return chunk

    @staticmethod
    def take(chunk):
        data = bytes(chunk.byte_array)
        chunk.ref_count_down()
        return data


class Connector(Chunks):
    def __init__(self, folder):
        super().__init__()
        config = LMCacheEngineConfig.from_defaults(chunk_size=TOKENS)
        shape = (LAYERS, 2, TOKENS, HEADS, HEAD_DIM)
        metadata = LMCacheMetadata(MODEL, 1, 1, 0, 0, torch.bfloat16, shape)
        memory = LocalCPUBackend(config, metadata, memory_allocator=self.allocator)
        self.loop = asyncio.new_event_loop()
        self.connector = FSConnector(self.loop, memory, config, base_paths_str=str(folder))

    @staticmethod
    def key(number):
        return CacheEngineKey(MODEL, 1, 0, int.from_bytes(block_hash(number)[:8]), torch.bfloat16)

    def together(self, calls):
        async def gather():
            return await asyncio.gather(*calls)

        return self.loop.run_until_complete(gather())

    async def put(self, number):
        chunk = self.chunk(block(number))
        await self.connector.put(self.key(number), chunk)
        chunk.ref_count_down()

    async def get(self, number):
        key = self.key(number)
        chunk = await self.connector.get(key) if await self.connector.exists(key) else None
        return None if chunk is None else self.take(chunk)

    def store(self, numbers):
        self.together(map(self.put, numbers))

    def load(self, numbers):
        return self.together(map(self.get, numbers))

    def close(self):
        self.loop.run_until_complete(self.connector.close())
        self.loop.close()


class Adapter(Chunks):
    def __init__(self, folder):
        super().__init__()
        self.adapter = FSL2Adapter(FSL2AdapterConfig(str(folder), use_odirect=True))

    @staticmethod
    def keys(numbers):
        return [ObjectKey(block_hash(number), MODEL, 0) for number in numbers]

    @staticmethod
    def outcome(poll):
        results = []
        wait_until(lambda: results.append(poll()) or results[-1] is not None, "an LMCache task")
        return results[-1]

    def store(self, numbers):
        chunks = [self.chunk(block(number)) for number in numbers]
        task = self.adapter.submit_store_task(self.keys(numbers), chunks)
        result = self.outcome(lambda: self.adapter.pop_completed_store_tasks().get(task))
        assert result.is_successful()
        for chunk in chunks:
            chunk.ref_count_down()

    def load(self, numbers):
        lookup = self.adapter.submit_lookup_and_lock_task(self.keys(numbers), {})
        present = self.outcome(lambda: self.adapter.query_lookup_and_lock_result(lookup))
        found = [number for at, number in enumerate(numbers) if present.test(at)]
        chunks = [self.chunk() for _ in found]
        task = self.adapter.submit_load_task(self.keys(found), chunks)
        loaded = self.outcome(lambda: self.adapter.query_load_result(task))
        data = list(map(self.take, chunks))
        arrived = {number: data[at] for at, number in enumerate(found) if loaded.test(at)}
        return [arrived.get(number) for number in numbers]

    def close(self):
        self.adapter.close()
