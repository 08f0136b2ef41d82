"""For `make bench`: time_lmcache.py MOUNT TMPFS CHUNKS ROUNDS prints the chunks a second at which
the plug-in and LMCache's `fs` adapter work, as {task: {adapter: [rate of each round]}}.

Each task is one batch of all the chunks, from its submit until its result. They fit in memory.
"""

import json
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

from lmcache_driver import Driver, contents
from lmcache_server import fs, plugin


def rate(count, task):
    began = time.perf_counter()
    result = task()
    return count / (time.perf_counter() - began), result


def one_round(driver, numbers):
    adapter, keys, count = driver.adapter, driver.keys(numbers), len(numbers)
    objects = driver.filled(numbers)
    store, stored = rate(
        count, lambda: driver.store_result(adapter.submit_store_task(keys, objects))
    )
    driver.empty(numbers)
    lookup, found = rate(count, lambda: driver.lookup_result(driver.submit_lookup(keys)))
    load, loaded = rate(count, lambda: driver.load_result(adapter.submit_load_task(keys, objects)))
    assert stored.is_successful()
    assert len(found) == len(loaded) == count
    assert all(bytes(chunk.byte_array) == contents(n) for n, chunk in zip(numbers, objects))
    return {"store": store, "lookup": lookup, "load": load}


def main(mount, tmpfs, chunks, rounds):
    sides = [
        ("plug-in", plugin, mount / "plug-in"),
        ("`fs` on the mount", fs, mount / "fs"),
        ("`fs` on /dev/shm", fs, tmpfs / "fs"),
    ]
    rates = defaultdict(lambda: {name: [] for name, *_ in sides})
    # Round 0 is not counted, and the order turns so that no side always follows the same one.
    for turn in range(rounds + 1):
        first = turn % len(sides)
        for name, spec, folder in sides[first:] + sides[:first]:
            folder.mkdir()
            driver = Driver(spec(folder), chunks)
            measured = one_round(driver, range(chunks))
            driver.close()
            shutil.rmtree(folder)
            for task in measured if turn else ():
                rates[task][name].append(measured[task])
    print(json.dumps(rates))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
