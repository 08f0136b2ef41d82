"""What the plug-ins share, which needs no engine."""

from contextlib import closing

import pytest
import tierfs
from rig import wait_until
from tierfs.plugins._holdings import Holdings
from tierfs.plugins._versions import UnsupportedEngine, require


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(version):
        (tmp_path / "engine-0.dist-info").mkdir()
        (tmp_path / "engine-0.dist-info/METADATA").write_text(f"Name: engine\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("version", ["0.35.0", "0.35.2", "0.35.0+cpu", "0.35.0.post1"])
def test_a_supported_release_is_recognised(install, version):
    install(version)
    assert require("engine", ["0.34", "0.35"]) == "0.35"


@pytest.mark.parametrize("version", ["0.36.0", "0.350.0", "10.35.0", "0.3"])
def test_any_other_is_told_the_supported_ones(install, version):
    install(version)
    with pytest.raises(UnsupportedEngine, match=f"engine 0.34 and 0.35, not {version}:"):
        require("engine", ["0.34", "0.35"])


def test_so_is_a_missing_engine():
    with pytest.raises(UnsupportedEngine, match=r"0\.35, and engine is not installed"):
        require("engine", ["0.35"])


def test_blocks_that_leave_the_node_are_reported_once(rig):
    mount = rig.mount("--class", "cache", remote=True, prefix="holdings")
    names = ["in memory", "on disk", "in the bucket", "removed"]
    with tierfs.Client(mount.path) as client, closing(Holdings(str(mount.path))) as holdings:
        client.put(names, [b"x" * 65536] * 4).check()
        assert [holdings.add(name, label) for label, name in enumerate(names)] == [True] * 4
        assert not holdings.add("in memory", 0)
        client.evict(["on disk"], tierfs.Tier.DISK).check()
        client.evict(["in the bucket"], tierfs.Tier.REMOTE).check()
        client.remove(["removed"]).check()
        wait_until(lambda: not any(name in holdings for name in names[2:]), "the sweep")
        assert holdings.has_gone()
        assert sorted(holdings.take_gone()) == [2, 3]
        assert not holdings.has_gone()


def test_a_block_that_is_forgotten_counts_as_gone(folder, client):
    client.put(["a", "b", "c"], [b"x"] * 3).check()
    with closing(Holdings(str(folder), capacity=2)) as holdings:
        for name in "abac":
            holdings.add(name, name)
        assert holdings.take_gone() == ["b"]
        holdings.drop_all()
        assert not holdings.add("a", "a"), "no router has been told that it went"
        assert holdings.take_gone() == ["c"]


def test_asking_where_a_block_is_does_not_move_it(rig):
    mount = rig.mount("--class", "cache")
    with tierfs.Client(mount.path) as client:
        client.put(["block"], [b"x" * 65536]).check()
        client.evict(["block"]).check()
        assert {client.locate(["block"])[0].tier for _ in range(500)} == {tierfs.Tier.DISK}
    assert mount.figure("disk_read_bytes") == 0
