"""For `make bench`: time_sglang.py MOUNT TMPFS PAGES ROUNDS prints the bytes a second at which the
plug-in and SGLang's own backends prefetch a prompt, as {tier: {backend: [rate of each round]}}.
"""

import json
import sys
import time
from pathlib import Path

import drive_sglang
import torch
from blocks import BLOCK_SIZE, block
from tierfs import Client, Tier


def prefetch_rate(engine, pages):
    keys = drive_sglang.page_keys(range(pages))
    engine.pool.kv_buffer.zero_()
    began = time.perf_counter()
    arrived = engine.prefetch(keys)
    seconds = time.perf_counter() - began
    assert all(arrived)
    assert all(drive_sglang.page_bytes(engine.pool, at) == block(at) for at in range(pages))
    return pages * BLOCK_SIZE / seconds


def main(mount, tmpfs, pages, rounds):
    torch.set_num_threads(1)  # as SGLang's scheduler does; idle workers would spin on a core
    client = Client(mount)
    on_mount = {
        "plug-in": drive_sglang.Plugin(mount, pages=pages),
        "`file` on the mount": drive_sglang.File(mount, pages=pages),
    }
    engines = on_mount | {
        "`fast_file` on /dev/shm": drive_sglang.FastFile(tmpfs, pages=pages),
        "the same, with 4 readers": drive_sglang.FastFile(tmpfs, {"read_workers": 4}, pages=pages),
    }
    for engine in engines.values():
        engine.store(range(pages))
    client.sync()
    # The kernel marks a tmpfs's pages as active during their first reads, which slows those.
    for engine in 2 * list(engines.values()):
        prefetch_rate(engine, pages)
    rates = {}
    for tier in (Tier.MEMORY, Tier.DISK, Tier.REMOTE):
        racing = engines if tier == Tier.MEMORY else on_mount
        rates[tier.name.lower()] = measured = {name: [] for name in racing}
        for _ in range(rounds):
            for name, engine in racing.items():
                if tier != Tier.MEMORY:
                    client.evict([""], tier).check()
                measured[name].append(prefetch_rate(engine, pages))
    print(json.dumps(rates))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
