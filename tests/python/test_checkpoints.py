import contextlib
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import tierfs

pytestmark = pytest.mark.filterwarnings("ignore:.* is not uploaded:RuntimeWarning")
needs_minio = pytest.mark.skipif(
    os.environ.get("CI") != "true" and not shutil.which("minio"), reason="needs MinIO"
)


@pytest.fixture
def checkpoints(folder):
    with tierfs.Checkpoints(folder / "run") as checkpoints:
        yield checkpoints


def test_save_list_load_and_delete(checkpoints, folder):
    state = numpy.arange(1 << 20)
    checkpoints.save("step-10", state)
    state[:] = 0
    checkpoints.save("step-9", b"PK looks like a zip")
    (folder / "run/half").mkdir()
    (folder / "run/half/rank-00000-of-00002.pt").touch()
    (folder / "run/notes").touch()

    assert checkpoints.list() == ["step-9", "step-10"]
    assert numpy.array_equal(checkpoints.load("step-10"), numpy.arange(1 << 20))
    assert checkpoints.load("step-9") == b"PK looks like a zip"
    checkpoints.delete("step-10")
    checkpoints.delete("never-saved")
    checkpoints.wait()
    assert sorted(os.listdir(folder / "run")) == ["half", "notes", "step-9"]
    with pytest.raises(FileNotFoundError):
        checkpoints.load("step-10")


def test_bad_names_and_places_are_refused(checkpoints, tmp_path):
    for name in ("", "..", "a/b"):
        with pytest.raises(ValueError, match="one directory"):
            checkpoints.delete(name)
    with pytest.raises(OSError, match="not in a tierfs mount"):
        tierfs.Checkpoints(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_wait_raises_for_a_save_that_failed_or_vanished(checkpoints, folder):
    (folder / "run/taken").touch()
    checkpoints.save("taken", b"state")
    checkpoints.save("lost", b"state")
    with pytest.raises(NotADirectoryError):
        checkpoints.wait()
    (folder / "run/lost/rank-00000-of-00001.pt").unlink()
    with pytest.raises(FileNotFoundError, match="vanished"):
        checkpoints.wait()
    checkpoints.wait()


@needs_minio
def test_wait_raises_until_the_upload_has_succeeded(rig):
    with tierfs.Checkpoints(rig.mount(remote=True).path / "run") as checkpoints:
        with rig.minio.frozen():
            checkpoints.save("first", b"state")
            with pytest.raises(TimeoutError):
                checkpoints.wait(timeout=0.2)
        checkpoints.wait()
    with tierfs.Checkpoints(rig.mount(remote=True).path / "run") as elsewhere:
        assert elsewhere.load("first") == b"state"


@needs_minio
@pytest.mark.filterwarnings("error")
def test_a_directory_that_is_not_sure_to_be_uploaded_is_warned_of(rig, folder):
    options = ("--set", "kv class=cache", "--set", "scratch class=local")
    top = rig.mount(*options, remote=True, prefix="warned").path
    risks = {top / "kv/run": "dropped", top / "scratch": "not uploaded", folder: "not uploaded"}
    for path, risk in risks.items():
        with pytest.warns(RuntimeWarning, match=risk):
            tierfs.Checkpoints(path).close()
    tierfs.Checkpoints(top / "run").close()


@needs_minio
def test_another_node_sees_a_checkpoint_once_wait_has_returned(rig):
    here, there = (rig.mount(remote=True, prefix="seen").path / "run" for _ in "ab")
    with tierfs.Checkpoints(here) as writer, tierfs.Checkpoints(there) as reader:
        writer.save("listed", b"1", wait=True)
        assert reader.list() == ["listed"]
        for state in (b"new", b"replaced"):
            writer.save("loaded", state, wait=True)
            assert reader.load("loaded") == state
        with rig.minio.down(), pytest.warns(RuntimeWarning, match="may lack"):
            assert reader.load("loaded") == b"replaced"


def test_a_failed_save_leaves_nothing_and_spares_the_old_checkpoint(rig):
    run = rig.mount(memory=8 << 20, disk=16 << 20).path / "run"
    with tierfs.Checkpoints(run) as checkpoints:
        checkpoints.save("old", bytes(10 << 20), wait=True)
        for name in ("new", "old"):
            with pytest.raises(OSError, match="No space"):
                checkpoints.save(name, bytes(10 << 20), wait=True)
        assert os.listdir(run) == checkpoints.list() == ["old"]


class Threads:
    """Stands in for torch.distributed, with a thread for each of two ranks."""

    def __init__(self):
        self.local, self.meeting = threading.local(), threading.Barrier(2, timeout=60)
        self.objects = [None, None]
        self.is_available = self.is_initialized = lambda: True
        self.get_rank, self.get_world_size = lambda _: self.local.rank, lambda _: 2
        self.barrier = lambda _: self.meeting.wait()

    def all_gather_object(self, objects, own, _):
        self.objects[self.local.rank] = own
        self.meeting.wait()
        objects[:] = self.objects
        self.meeting.wait()


@needs_minio
def test_one_ranks_failure_removes_the_other_ranks_files(rig, monkeypatch):
    mounts = [rig.mount(memory=8 << 20, disk=16 << 20, remote=True, prefix="ranks") for _ in "ab"]
    group = Threads()
    monkeypatch.setitem(sys.modules, "torch.distributed", group)

    def train(rank):
        group.local.rank = rank
        with tierfs.Checkpoints(mounts[rank].path / "run") as checkpoints:
            for name in ("whole", "mixed"):
                checkpoints.save(name, b"old", wait=True)
            for name in ("partial", "mixed"):
                with pytest.raises(OSError, match="larger than"):
                    checkpoints.save(name, bytes(17 << 20 if rank else 1), wait=True)
            mounts[rank].sync()

    with ThreadPoolExecutor() as pool:
        list(pool.map(train, (0, 1)))
    assert os.listdir(rig.mount(remote=True, prefix="ranks").path / "run") == ["whole"]


def cannot_be_copied(checkpoints, rank):
    with pytest.raises(TypeError if rank else OSError):
        checkpoints.save("a", object() if rank else b"new", wait=True)


def cannot_be_copied_a_second_time(checkpoints, rank):
    checkpoints.save("a", b"old")
    with pytest.raises(TypeError) if rank else contextlib.nullcontext():
        checkpoints.save("a", object() if rank else b"new")
    with pytest.raises(OSError, match="rank 1 failed"):
        checkpoints.wait()


def vanishes(checkpoints, rank):
    checkpoints.save("a", b"new")
    if rank:
        checkpoints.load("a")
        (checkpoints.path / "a/rank-00001-of-00002.pt").unlink()
    with pytest.raises(OSError, match="vanished"):
        checkpoints.wait()


@pytest.mark.parametrize("fail", [cannot_be_copied, cannot_be_copied_a_second_time, vanishes])
def test_every_rank_raises_and_nothing_is_left_if_one_ranks_state(fail, folder, monkeypatch):
    group = Threads()
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    monkeypatch.delitem(sys.modules, "torch", raising=False)  # which would pickle anything

    def train(rank):
        group.local.rank = rank
        with tierfs.Checkpoints(folder / "run") as checkpoints:
            fail(checkpoints, rank)

    with ThreadPoolExecutor() as pool:
        list(pool.map(train, (0, 1)))
    assert os.listdir(folder / "run") == []


def test_a_state_dict_is_a_file_that_torch_loads(checkpoints, folder, torch):
    state = {"model": torch.nn.Linear(3, 2).bfloat16().state_dict(), "step": 4}
    checkpoints.save("a", state, wait=True)
    for got in (checkpoints.load("a"), torch.load(folder / "run/a/rank-00000-of-00001.pt")):
        assert got["step"] == 4 and torch.equal(got["model"]["bias"], state["model"]["bias"])

    checkpoints.save("module", torch.nn.Linear(3, 2))
    with pytest.raises(Exception, match="Weights only"):
        checkpoints.load("module")


RANK = """
import sys, pytest, tierfs, torch.distributed as dist
rank = int(sys.argv[3])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
checkpoints = tierfs.Checkpoints(sys.argv[1])
checkpoints.save("good", {"rank": rank}, wait=True)
assert checkpoints.list() == ["good"]
assert checkpoints.load("good")["rank"] == rank
assert checkpoints.load("good", rank=1 - rank)["rank"] == 1 - rank
checkpoints.save("x" * 300 if rank else "fine", {})
with pytest.raises(OSError, match="too long"):
    checkpoints.wait()
assert not (checkpoints.path / "fine").exists()
dist.destroy_process_group()
"""


def test_ranks_wait_for_each_other_and_fail_together(folder, root, tmp_path, torch):
    command = [sys.executable, "-c", RANK, folder, tmp_path / "meeting"]
    settings = {"PYTHONPATH": str(root / "client/python"), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], env={**os.environ, **settings}) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
