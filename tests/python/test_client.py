import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy
import pytest
import tierfs
from rig import MIB, frozen, wait_until
from tierfs import Tier


def test_every_kind_of_buffer_and_key(client, folder):
    raw = ctypes.create_string_buffer(b"raw", 3)
    keys = ["bytes", b"array", folder.relative_to(folder) / "d/é", os.fsdecode(b"\xff"), "none"]
    address = tierfs.Address(ctypes.addressof(raw), 3)
    client.put(
        keys, [b"abc", numpy.arange(3, dtype="u1"), address, (b"a", b"", address), []]
    ).check()

    assert client.get([*keys, "absent"]) == [b"abc", b"\0\1\2", b"raw", b"araw", b"", None]
    assert (folder / "d/é").read_bytes() == b"raw"


def test_each_item_has_its_own_result(client):
    client.put(["fits", "large"], [b"12345", b"x" * 9]).check()
    head, tail = bytearray(2), numpy.zeros(6, "u1")
    results = client.get_into(["fits", "absent", "large"], [[head, tail], head, [head, tail]])

    assert (head, tail.tobytes()) == (b"12", b"345\0\0\0")
    assert results[0] == (0, 5, Tier.MEMORY)
    assert results[1].missing and not results[1]
    assert results[2][:2] == (errno.EMSGSIZE, 9)
    assert (results.ok, results.leading) == ([True, False, False], 1)
    with pytest.raises(OSError, match="large: the file is larger"):
        results.check()
    with pytest.raises(FileNotFoundError, match="absent"):
        results.check(missing_ok=False)
    assert client.remove(["fits", "absent"]).ok == [True, False]
    assert len(client.exists([])) == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda c: c.exists("key"), TypeError, "list of keys"),
        (lambda c: c.exists(["a\0b"]), ValueError, "NUL"),
        (lambda c: c.put(["a", "b"], [b""]), ValueError, "one for each"),
        (lambda c: c.put(["a"], [[b""], [b""]]), ValueError, "one for each"),
        (lambda c: c.put(["a"], ["text"]), TypeError, "bytes-like"),
        (lambda c: c.put(["a"], [numpy.eye(4)[:, 0]]), ValueError, "contiguous"),
        (lambda c: c.get_into(["a"], [b"frozen"]), TypeError, "read-only"),
        (lambda c: c.read("a", [-1], [bytearray(1)]), ValueError, "from 0"),
        (lambda c: c.get(["../a"]), OSError, "relative path"),
        (lambda c: c.reserve("a", 1 << 60), OSError, "larger than the daemon"),
        (lambda c: c.sync(timeout=-1), ValueError, "seconds"),
        (lambda c: tierfs.Client("/"), OSError, "not in a tierfs mount"),
        (lambda c: (c.close(), c.exists(["a"])), ValueError, "closed"),
    ],
)
def test_mistakes_are_named_and_store_nothing(client, folder, call, error, words):
    with pytest.raises(error, match=words):
        call(client)
    assert not list(folder.iterdir())


def test_a_view_lasts_as_long_as_what_was_made_from_it(client, mount):
    client.put(["f"], [b"\7" * MIB]).check()
    with client.view(["f"])[0] as data:
        array = numpy.frombuffer(data, "u1")
    del data
    client.close()

    assert not array.flags.writeable and array.sum() == 7 * MIB
    assert mount.figure("memory_lent_bytes") >= MIB
    del array
    wait_until(lambda: mount.figure("memory_lent_bytes") == 0, "the loan to end")


def test_a_reservation_is_committed_or_discarded(client, mount):
    with client.reserve("kept", MIB) as file:
        array = numpy.frombuffer(file, "u1")
        array[:] = 3
    array[:] = 4
    with pytest.raises(ZeroDivisionError), client.reserve("lost", MIB) as file:
        file[0] = 1 // 0
    del file

    assert client.get(["kept", "lost"]) == [b"\3" * MIB, None]
    wait_until(lambda: mount.figure("open_files") == 0, "the discarded file to close")


def test_upkeep(client):
    client.put(["d/f"], [bytes(MIB)]).check()
    client.evict(["d"]).check()
    assert client.locate(["d/f"])[0].tier == Tier.DISK
    client.submit_warm(["d/f"]).wait().check()
    assert client.locate(["d/f"])[0].tier == Tier.MEMORY
    assert client.pin(["d"]).ok == client.unpin(["d"]).ok == [True]
    assert client.limits().memory_size == 128 * MIB
    with pytest.raises(FileNotFoundError):
        client.sync(["absent"])


def test_a_job_holds_its_buffers_until_its_deadline(client, mount):
    client.put(["f"], [b"late"]).check()
    room = bytearray(4)
    with frozen(mount.server_pid):
        job = client.submit_get(["f"], [room])
        assert not job.done()
        with pytest.raises(BufferError):
            room.clear()
        assert job.wait(0.02)[0].error == errno.ETIMEDOUT
    assert client.get(["f"]) == [b"late"]
    assert job.done() and room == bytes(4)
    room.clear()


def test_a_waiting_call_releases_the_gil(client, mount):
    started, answers = threading.Event(), []
    caller = threading.Thread(target=lambda: (started.set(), answers.append(client.get(["f"]))))
    with frozen(mount.server_pid):
        caller.start()
        started.wait()
        caller.join(0.05)
        assert not answers
    caller.join()
    assert answers == [[None]]


def test_forks_work_and_forgotten_jobs_end_before_exit(folder, root):
    script = """
import os, sys, tierfs
client = tierfs.Client(sys.argv[1])
client.submit_put(["before"], [bytes(8 << 20)])
if os.fork() == 0:
    sys.exit(not client.put(["child"], [b"c"])[0])
assert os.wait()[1] == 0
client.submit_put(["forgotten"], [bytes(8 << 20)])
"""
    environment = {**os.environ, "PYTHONPATH": str(root / "client/python")}
    subprocess.run([sys.executable, "-c", script, folder], env=environment, check=True, timeout=60)
    assert sorted(os.listdir(folder)) == ["before", "child", "forgotten"]


def test_an_absent_daemon_is_a_result_and_then_forgotten(rig):
    mount = rig.mount()
    with tierfs.Client(mount.path) as client:
        client.put(["f"], [b"kept"]).check()
        mount.kill()
        assert client.exists(["f"])[0].error == errno.ENOTCONN
        with pytest.raises(OSError, match="run tierfs"):
            client.get(["f"])
        mount.start()
        assert client.get(["f"]) == [b"kept"]


def test_a_commit_that_found_no_daemon_can_be_repeated(rig):
    mount = rig.mount()
    with tierfs.Client(mount.path) as client:
        reservation, in_a_block = client.reserve("f", MIB), client.reserve("g", MIB)
        reservation.data[:] = b"\5" * MIB
        mount.kill()
        with pytest.raises(OSError, match="run tierfs"):
            reservation.commit()
        with pytest.raises(OSError, match="run tierfs"), in_a_block:
            pass
        mount.start()
        reservation.commit()
        with pytest.raises(ValueError, match="discarded"):
            in_a_block.commit()
        assert client.get(["f", "g"]) == [b"\5" * MIB, None]


@pytest.mark.parametrize("by_socket", [False, True])
def test_a_client_outlasts_restarts_of_a_daemon_with_a_socket(rig, by_socket):
    socket = rig.new_folder("run") / "kv.sock"
    mount = rig.mount("--socket", socket)
    with tierfs.Client(socket if by_socket else mount.path, timeout=30) as client:
        assert client.path == str(mount.path)
        for key, end in (("stopped", mount.stop), ("killed", mount.kill)):
            client.put([key], [b"before"]).check()
            end()
            assert client.exists([key])[0].error == errno.ENOTCONN
            mount.start()
            assert client.get([key]) == [b"before"]
    rig.discard(mount)


def test_a_client_does_not_notice_that_its_server_is_killed(rig):
    mount = rig.mount()
    keys, values = ["small", "large"], [b"s", b"L" * MIB]
    with tierfs.Client(mount.path, timeout=30) as client:
        for _ in range(3):
            job = client.submit_put(keys, values)
            os.kill(mount.status()["server_pid"], signal.SIGKILL)
            job.wait().check(missing_ok=False)
            assert client.get(keys) == values
    rig.discard(mount)


@pytest.mark.skipif(
    os.environ.get("CI") != "true" and not shutil.which("minio"), reason="needs MinIO"
)
def test_with_close_to_open_another_mount_sees_each_change_at_once(rig):
    options = ("--set", "run consistency=close-to-open")
    paths = [rig.mount(*options, remote=True, prefix="barrier").path / "run" for _ in "ab"]
    with tierfs.Client(paths[0]) as a, tierfs.Client(paths[1]) as b:
        assert b.get(["d/f"]) == [None]
        for value in (b"small", bytes(3 << 20)):
            a.put(["d/f"], [value]).check()
            assert b.get(["d/f"]) == [value]
        b.write("d/f", [0], [b"x"]).check()
        assert a.get(["d/f"])[0][:2] == b"x\0"
        b.remove(["d/f"]).check()
        assert a.exists(["d/f"])[0].missing
