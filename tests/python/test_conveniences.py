"""Listing, the version, and the ways to read `Results` and to wait for a job."""

import errno
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import tierfs
from rig import frozen, program, run


def test_the_version_is_that_of_the_programs():
    assert tierfs.__version__ in run(program("tierctl"), "--version").split()


def test_a_listing_gives_keys(folder, client):
    keys = ["a", "kv/deep/c", "kv/é b", os.fsdecode(b"kv/\xff")]
    client.put(keys, [b"x"] * 4).check()
    (folder / "link").symlink_to("kv")
    (folder / "empty").mkdir()
    assert client.list() == tierfs.Store(client).list() == keys
    assert client.list("kv") == client.list(b"./kv//") == keys[1:]
    assert client.list(recursive=False) == ["a", "empty/", "kv/"]
    assert client.list("absent") == client.list("empty") == []
    client.remove(client.list("kv")).check(missing_ok=False)
    assert client.list() == ["a"]


@pytest.mark.parametrize(
    ("key", "code"),
    [("..", errno.EINVAL), ("/", errno.EINVAL), ("link", errno.ELOOP), ("file", errno.ENOTDIR)],
)
def test_a_listing_follows_the_rules_of_keys(folder, client, key, code):
    (folder / "link").symlink_to(".")
    (folder / "file").touch()
    with pytest.raises(OSError) as raised:
        client.list(key)
    assert raised.value.errno == code


def test_a_slice_of_results_checks_its_own_items(client):
    client.put(["hit", "dir/file"], [b"abc", b""]).check()
    results = client.exists(["hit", "miss", "../bad", "dir"])
    assert list(results[::-1]) == list(results)[::-1]
    assert results[:1].all_ok and results[:1].sizes == [3]
    assert not results[:2].check().all_ok
    with pytest.raises(FileNotFoundError, match="miss"):
        results[:2].check(missing_ok=False)
    with pytest.raises(OSError, match="not a usable key"):
        results[2:].check()
    with pytest.raises(IsADirectoryError, match="'dir'"):
        results[3:].check()


def test_a_truth_test_warns_and_keeps_its_value(client):
    failed = client.put(["../a"], [b"x"])
    for subject in (failed, failed.ok):
        with pytest.warns(RuntimeWarning, match="all_ok") as caught:
            assert subject
        assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not failed.all_ok and failed.ok == [False]
        assert client.put(["a"], [b"x"]).ok


def test_a_result_that_is_late_leaves_the_job_running(mount, client):
    with frozen(mount.server_pid):
        job = client.submit_put(["key"], [b"late"])
        for timeout in (0, 0.1):
            with pytest.raises(TimeoutError):
                job.result(timeout)
    assert job.result().all_ok
    assert client.get(["key"]) == [b"late"]


def test_one_thread_stops_a_job_that_another_waits_for(mount, client):
    with ThreadPoolExecutor(1) as other, frozen(mount.server_pid):
        job = client.submit_exists(["key"])
        waiting = other.submit(job.result)
        assert job.wait(0.2)[0].error == waiting.result()[0].error == errno.ETIMEDOUT
