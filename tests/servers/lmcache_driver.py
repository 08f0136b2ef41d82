"""Makes the calls that LMCache's controllers make on an L2 adapter. Needs LMCache's environment."""

import functools
import hashlib
import random
import select

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.config import get_l2_adapter_config_class
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from lmcache.v1.platform import consume_fd

CHUNK_SIZE = 1 << 20
SHAPE = (2, 4, 256, 256)  # K and V, layers, tokens, and the width of all heads
PATIENCE_SECONDS = 120


@functools.cache
def contents(number):
    return random.Random(number).randbytes(CHUNK_SIZE)


def _outcome(event_fd, query):
    """Asks only after a signal, as the controllers do."""
    while True:
        assert select.select([event_fd], [], [], PATIENCE_SECONDS)[0], "no task signalled its end"
        consume_fd(event_fd)
        if (result := query()) is not None:
            return result


class Driver:
    """`spec` is the value of --l2-adapter, and `key_fields` go into every ObjectKey."""

    def __init__(self, spec, chunks=8, shape=SHAPE, dtype=torch.bfloat16, **key_fields):
        self.adapter = create_l2_adapter(get_l2_adapter_config_class(spec["type"]).from_dict(spec))
        self.layout = MemoryLayoutDesc([torch.Size(shape)], [dtype])
        self.key_fields = {"model_name": "org/model", "kv_rank": 0} | key_fields
        memory = TensorMemoryAllocator(torch.empty(chunks * CHUNK_SIZE, dtype=torch.uint8))
        self.l1 = memory.batched_allocate(self.layout.shapes, self.layout.dtypes, chunks)

    def keys(self, numbers):
        return [ObjectKey(hashlib.sha256(b"%d" % n).digest(), **self.key_fields) for n in numbers]

    def empty(self, numbers):
        """The object in L1 that each number has to itself."""
        objects = [self.l1[number] for number in numbers]
        for chunk in objects:
            chunk.raw_data.zero_()
        return objects

    def filled(self, numbers):
        objects = self.empty(numbers)
        for number, chunk in zip(numbers, objects):
            chunk.byte_array.cast("B")[:] = contents(number)
        return objects

    def store_result(self, task):
        pop = self.adapter.pop_completed_store_tasks
        return _outcome(self.adapter.get_store_event_fd(), lambda: pop().get(task))

    def lookup_result(self, task):
        event_fd = self.adapter.get_lookup_and_lock_event_fd()
        found = _outcome(event_fd, lambda: self.adapter.query_lookup_and_lock_result(task))
        return found.get_indices_list()

    def load_result(self, task):
        event_fd = self.adapter.get_load_event_fd()
        return _outcome(event_fd, lambda: self.adapter.query_load_result(task)).get_indices_list()

    def submit_lookup(self, keys):
        layouts = {self.key_fields.get("object_group_id", 0): self.layout}
        return self.adapter.submit_lookup_and_lock_task(keys, layouts)

    def store(self, numbers):
        """Whether all were stored."""
        objects = self.filled(numbers)
        task = self.adapter.submit_store_task(self.keys(numbers), objects)
        return self.store_result(task).is_successful()

    def lookup(self, numbers):
        """Those that were found."""
        return [numbers[at] for at in self.lookup_result(self.submit_lookup(self.keys(numbers)))]

    def load(self, numbers):
        """Those that were loaded. Fails if any has wrong bytes."""
        objects = self.empty(numbers)
        loaded = self.load_result(self.adapter.submit_load_task(self.keys(numbers), objects))
        assert not [at for at in loaded if bytes(objects[at].byte_array) != contents(numbers[at])]
        return [numbers[at] for at in loaded]

    def close(self):
        self.adapter.close()
        for chunk in self.l1:
            chunk.ref_count_down()
