"""The benchmark of a big machine, at sizes that say nothing about speed."""

from bench import big_machine
from bench.load import Plan
from bench.lock import lock
from bench.tables import Targets
from rig import MIB, Rig

TINY = Plan(rounds=1, total=8 * MIB, seconds=0.02, files=50)


def test_a_target_is_met_or_not():
    table = Targets("work")
    table.compare("fast", 8, 2, at_least=5)
    table.compare("cheap", 3, 2, at_most=2)
    table.bound("small", 401, 400)
    assert [line[-3:] for line in table.cells()] == [
        ["**4.00**", "at least 5", "**no**"],
        ["**1.50**", "at most 2", "yes"],
        ["", "at most 400", "**no**"],
    ]


def test_the_files_that_are_looked_up_were_put():
    with Rig() as rig:
        mount = rig.mount("--class", "cache")
        big_machine.fill(mount, 0, 100, step=10)
        assert mount.figure("files") == 100
        costs = big_machine.cold_costs(mount, 1, list(range(0, 100, 10)))
    assert min(costs.values()) > 0


def test_each_kind_of_work_gets_a_serial_fraction():
    with Rig() as rig:
        holds, cores = lock(rig, TINY).tables
    assert len(holds.cells()) == len(cores.cells()) == 5
    assert all(float(line[4]) > 0 for line in cores.cells())
