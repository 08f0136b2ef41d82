"""The plug-in without a server. test_lmcache.py runs these in each release's own environment."""

import json
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

import pytest
import torch
from harness import files_in
from lmcache.v1.distributed import api
from lmcache_driver import CHUNK_SIZE, Driver
from lmcache_server import plugin
from rig import frozen, wait_until
from tierfs.plugins._blocks import BlockCache

CHAIN = [0, 1, 2, 3]


@pytest.fixture(scope="module")
def mount(rig):
    return rig.mount("--class", "cache")


@pytest.fixture
def folder(mount, tmp_path):
    (mount.path / tmp_path.name).mkdir()
    return mount.path / tmp_path.name


@pytest.fixture
def start(folder):
    """Makes adapters on the test's folder."""
    with ExitStack() as drivers:

        def start(options=None, **more):
            return drivers.enter_context(closing(Driver(plugin(folder, **options or {}), **more)))

        yield start


def wait_for_revision(driver, revision, known=True):
    wanted = {"revision": revision, "revision_known": known}.items()
    wait_until(lambda: wanted <= driver.adapter.report_status().items(), "the plug-in to follow")


def set_revision(mount, folder, driver, revision):
    mount.ctl("set", folder, f"revision={revision}")
    wait_for_revision(driver, revision)


def test_each_chunk_hits_or_misses_by_itself(start):
    writer, reader = start(), start()
    assert writer.store([0, 2, 3])
    assert reader.lookup(CHAIN) == reader.load(CHAIN) == [0, 2, 3]


@pytest.mark.parametrize(
    "difference",
    [
        {"model_name": "org-model"},
        {"kv_rank": api.ObjectKey.ComputeKVRank(2, 0, 2, 0)},
        {"object_group_id": 1},
        {"cache_salt": "tenant"},
        {"dtype": torch.float16},
        {"shape": (2, 8, 256, 128)},
        {"options": {"revision": "2"}},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_servers_that_differ_share_nothing(start, difference):
    assert start().store(CHAIN)
    other = start(**difference)
    assert other.lookup(CHAIN) == other.load(CHAIN) == []
    assert other.store([0])
    assert other.lookup(CHAIN) == other.load(CHAIN) == [0]


def test_long_and_odd_names_fit(start):
    driver = start(model_name="../" + "模型/" * 200, cache_salt="é" * 127 + "\n")
    assert driver.store(CHAIN)
    assert driver.load(CHAIN) == CHAIN


@pytest.mark.parametrize("size", [CHUNK_SIZE - 1, CHUNK_SIZE + 1])
def test_a_file_of_the_wrong_size_misses_and_is_written_again(start, folder, size):
    driver = start()
    assert driver.store(CHAIN)
    next(folder.glob("*/*.kv")).write_bytes(bytes(size))
    assert len(driver.load(CHAIN)) == len(CHAIN) - 1
    assert driver.store(CHAIN)
    assert driver.load(CHAIN) == CHAIN


def test_a_dead_daemon_is_a_miss_until_it_is_back(start, mount, caplog):
    driver = start()
    assert driver.store(CHAIN)
    assert mount.stop() == 0
    try:
        assert driver.lookup(CHAIN) == driver.load(CHAIN) == []
        assert not driver.store([4])
        assert "not cached" in caplog.text
    finally:
        mount.start()
    wait_until(lambda: driver.load(CHAIN) == CHAIN, "the chunks to hit again")


def test_tasks_end_while_the_daemon_stands_still(start, mount):
    driver = start({"timeout": 1, "revision": "pinned"})
    assert driver.store(CHAIN)
    with frozen(mount.server_pid):
        assert driver.lookup(CHAIN) == driver.load(CHAIN) == []
        assert not driver.store([4])


def submit_stores(driver, numbers):
    """One task for each. Returns a function that waits for all, and counts the successes."""
    submit = driver.adapter.submit_store_task
    tasks = [submit(driver.keys([number]), driver.filled([number])) for number in numbers]
    results = {}

    def ended():
        results.update(driver.adapter.pop_completed_store_tasks())
        return len(results) == len(tasks)

    def successes():
        wait_until(ended, "the stores to end")
        return sum(results[task].is_successful() for task in tasks)

    return successes


@contextmanager
def stores_held():
    """Stores wait just before they call the daemon. Yields a list of those that came so far."""
    store, arrived, release = BlockCache.store, [], threading.Event()

    def held(cache, blocks):
        arrived.append(blocks)
        release.wait()
        return store(cache, blocks)

    with mock.patch.object(BlockCache, "store", held):
        try:
            yield arrived
        finally:
            release.set()


def test_a_backlog_is_dropped_before_its_buffers_are_reused(start, folder):
    driver = start({"timeout": 1})
    with stores_held() as arrived:
        successes = submit_stores(driver, CHAIN)
        late = time.monotonic() + 1
        wait_until(lambda: time.monotonic() > late, "the timeout to pass")
    assert successes() <= len(arrived) < len(CHAIN)
    assert len(files_in(folder)) <= len(arrived)


def test_the_revision_is_followed_and_the_old_chunks_stay(start, mount, folder):
    driver = start()
    assert driver.store([0])
    set_revision(mount, folder, driver, "1")
    assert driver.store([1])
    set_revision(mount, folder, driver, "2")
    assert driver.lookup(CHAIN) == driver.load(CHAIN) == []
    assert driver.store([2])
    for pinned, chunks in (("", [0]), (1, [1]), ("2", [2]), (None, [2])):
        assert start({"revision": pinned}).load(CHAIN) == chunks


def test_a_queued_write_keeps_its_revision(start, mount, folder):
    driver = start({"timeout": 60})
    set_revision(mount, folder, driver, "old")
    with stores_held():
        successes = submit_stores(driver, CHAIN)
        set_revision(mount, folder, driver, "new")
    assert successes() == len(CHAIN)
    assert driver.load(CHAIN) == []
    assert start({"revision": "old"}).load(CHAIN) == CHAIN


def test_a_request_that_spans_a_change_stores_nothing(start, mount, folder):
    driver = start()
    assert driver.lookup([0, 1]) == []
    set_revision(mount, folder, driver, "new")
    assert driver.lookup([1, 2]) == []
    assert not driver.store([0, 1, 2])
    assert driver.load(CHAIN) == [2]
    assert len(files_in(folder)) == 1
    assert driver.lookup([0, 1]) == []
    assert driver.store([0, 1])


def test_a_chunk_that_was_loaded_before_a_change_is_stored_after_it(start, mount, folder):
    driver = start()
    assert driver.store(CHAIN)
    assert driver.lookup(CHAIN) == driver.load(CHAIN) == CHAIN
    set_revision(mount, folder, driver, "new")
    assert driver.lookup(CHAIN) == []
    assert driver.store(CHAIN)


def test_nothing_is_shared_while_the_revision_is_unknown(start, mount, folder):
    driver = start()
    with frozen(mount.server_pid):
        wait_for_revision(driver, None, known=False)
        successes = submit_stores(driver, CHAIN)
        json.dumps(driver.adapter.report_status())
    assert successes() == 0
    assert not files_in(folder)


def test_serialized_chunks_are_refused(start, folder, caplog):
    assert not start(shape=(CHUNK_SIZE,), dtype=torch.uint8).store(CHAIN)
    assert 'remove "serde"' in caplog.text
    assert not files_in(folder)


def test_a_deletion_is_refused_rather_than_feigned(start):
    driver = start()
    with pytest.raises(NotImplementedError, match="remove files in"):
        driver.adapter.delete(driver.keys(CHAIN))


def test_a_path_outside_a_mount_stops_the_start(tmp_path):
    with pytest.raises(OSError, match="tierfs"):
        Driver(plugin(tmp_path))


@pytest.mark.parametrize("options", [{}, {"base_path": "/kv"}, {"path": "/kv", "revison": "2"}])
def test_wrong_options_stop_the_start(folder, options):
    with pytest.raises(ValueError, match="give path"):
        Driver(plugin(folder) | {"adapter_params": options})


def test_another_release_stops_the_start(tmp_path):
    (tmp_path / "lmcache-0.5.8.dist-info").mkdir()
    (tmp_path / "lmcache-0.5.8.dist-info/METADATA").write_text("Name: lmcache\nVersion: 0.5.8\n")
    command = [sys.executable, "-c", "import tierfs.plugins.lmcache"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "supports lmcache 0.5.6 and 0.5.7, not 0.5.8" in done.stderr
