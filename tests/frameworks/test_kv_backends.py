"""Every engine's block store, on tiers far smaller than what it writes."""

import time
from contextlib import closing

import drive_lmcache
import drive_nixl
import drive_sglang
import drive_vllm
import pytest
from blocks import BLOCK_SIZE, hits
from rig import MIB, wait_until

DRIVERS = {
    "sglang-file": drive_sglang.File,
    "sglang-plugin": drive_sglang.Plugin,
    "vllm-fs": drive_vllm.Fs,
    "vllm-plugin": drive_vllm.Plugin,
    "lmcache-connector": drive_lmcache.Connector,
    "lmcache-adapter": drive_lmcache.Adapter,
    "nixl-aio": drive_nixl.Posix,
    "nixl-uring": drive_nixl.PosixUring,
}
MEMORY, DISK = 32 * MIB, 64 * MIB
CHAIN = 8
# Half as much again as both local tiers hold.
PROMPTS = [range(first, first + CHAIN) for first in range(0, 144, CHAIN)]
every_driver = pytest.mark.parametrize("driver", DRIVERS.values(), ids=DRIVERS)


def cache_mount(rig, remote=True):
    return rig.mount("--class", "cache", memory=MEMORY, disk=DISK, remote=remote)


def loaded(engine, prompts):
    return sum(hits(prompt, engine.load(prompt)) for prompt in prompts)


@every_driver
def test_blocks_outlive_eviction_and_reach_a_cold_mount(rig, driver):
    first = cache_mount(rig)
    with closing(driver(first.path)) as engine:
        assert loaded(engine, PROMPTS[:1]) == 0
        for count, prompt in enumerate(PROMPTS, 1):
            engine.store(prompt)
            if count % 3 == 0:
                first.sync()  # a cache may drop what the remote has not taken yet
        assert loaded(engine, PROMPTS) == len(PROMPTS) * CHAIN
    assert first.figure("downloaded_bytes") > 0
    with closing(driver(cache_mount(rig).path)) as engine:
        assert loaded(engine, PROMPTS) == len(PROMPTS) * CHAIN


@every_driver
def test_a_full_cache_without_a_remote_gives_clean_misses(rig, driver):
    mount = cache_mount(rig, remote=False)
    with closing(driver(mount.path)) as engine:
        for prompt in PROMPTS:
            engine.store(prompt)
        assert 0 < loaded(engine, PROMPTS) <= (MEMORY + DISK) // BLOCK_SIZE
        engine.store(PROMPTS[0])
        assert loaded(engine, PROMPTS[:1]) > 0
    assert mount.figure("dropped_files") > 0


@every_driver
@pytest.mark.parametrize("outage", ["down", "frozen"])
def test_an_outage_is_a_quick_miss_and_ends(rig, driver, outage):
    before, during = PROMPTS[:2]
    mount = cache_mount(rig)
    with closing(driver(mount.path)) as engine:
        engine.store(before)
        mount.evict("remote")
        with getattr(rig.minio, outage)():
            began = time.monotonic()
            assert loaded(engine, [before]) == 0
            # Not a speed: one 2 s deadline for each block in turn would overrun this.
            assert time.monotonic() - began < 12
            engine.store(during)
            assert loaded(engine, [during]) == CHAIN
        mount.sync()
        wait_until(lambda: loaded(engine, [before]) == CHAIN, "hits to return", timeout=60)
    with closing(driver(cache_mount(rig).path)) as engine:
        assert loaded(engine, [before, during]) == 2 * CHAIN


def test_the_hf3fs_slot_file_spills_and_ignores_the_remote(rig):
    options = ("--set", "slots class=local")
    mount = rig.mount(*options, memory=MEMORY, disk=512 * MIB, remote=True)
    with closing(drive_sglang.Hf3fsMock(mount.path / "slots", 256 * MIB)) as engine:
        with rig.minio.down():
            for prompt in PROMPTS:
                engine.store(prompt)
            assert loaded(engine, PROMPTS) == len(PROMPTS) * CHAIN
        assert mount.figure("disk_read_bytes") > 0
    mount.sync()
    assert not list((rig.mount(*options, remote=True).path / "slots").iterdir())
