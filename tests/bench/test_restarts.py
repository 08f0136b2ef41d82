"""The benchmark of restarts, at a size that says nothing about speed."""

from bench.load import Plan
from bench.restarts import Caller, restarts
from rig import MIB, Rig, frozen


def test_each_event_gets_a_figure_a_round():
    with Rig() as rig:
        table = restarts(rig, Plan(rounds=2, total=16 * MIB, seconds=0.05, files=50))
        assert rig.mounts[0].figure("server_restarts") == 4
    assert table.title == "50 files, 50 open"
    assert [len(row["longest wait, ms"]) for row in table.rows.values()] == [2, 2, 2]


def test_the_caller_feels_a_server_that_stands_still():
    with Rig() as rig:
        mount = rig.mount()
        caller = Caller(mount.path, 2)
        caller.longest_wait()
        with frozen(mount.server_pid):
            caller.process.join(0.5)
        assert caller.longest_wait() > 0.1
        caller.finish()
