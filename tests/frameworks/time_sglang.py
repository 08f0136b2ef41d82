"""For `make bench`: time_sglang.py MOUNT PAGES ROUNDS prints the bytes a second at which SGLang's
`file` backend and the plug-in prefetch a prompt, as {tier: {backend: [rate of each round]}}.
"""

import json
import sys
import time
from pathlib import Path

import drive_sglang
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


def main(mount, pages, rounds):
    client = Client(mount)
    engines = {"file": drive_sglang.File(mount, pages=pages)}
    engines["plug-in"] = drive_sglang.Plugin(mount, pages=pages)
    for engine in engines.values():
        engine.store(range(pages))
    client.sync()
    rates = {}
    for tier in (Tier.MEMORY, Tier.DISK, Tier.REMOTE):
        rates[tier.name.lower()] = measured = {name: [] for name in engines}
        for _ in range(rounds):
            for name, engine in engines.items():
                if tier != Tier.MEMORY:
                    client.evict([""], tier).check()
                measured[name].append(prefetch_rate(engine, pages))
    print(json.dumps(rates))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
