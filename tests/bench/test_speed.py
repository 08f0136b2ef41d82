"""The table against /dev/shm and its way into the README, at sizes that say nothing about speed."""

from xml.etree import ElementTree

import pytest
from bench import against_shm, races
from bench.__main__ import publish
from bench.load import Files, Plan
from bench.tables import Result, Results, Words
from rig import MIB, Rig

TINY = Plan(rounds=1, total=4 * MIB, seconds=0.01, files=0)
RESULTS = [
    Result("small", "put", [1, 2, 9], [4, 4, 4], target=0.45),
    Result("small", "get", [6], [4], target=2),
    Result("tail <&>", "get", [3], [2], target=2, unit="µs", is_time=True),
    Result("cold", "get", [5], [1]),
]


def test_a_rate_must_reach_its_target_and_a_time_must_stay_under_it():
    assert [line[-3:] for line in Results("work", RESULTS).cells()] == [
        ["**0.50**", "at least 0.45", "yes"],
        ["**1.50**", "at least 2", "**no**"],
        ["**1.50**", "at most 2", "yes"],
        ["**5.00**", "", ""],
    ]


def test_a_figure_cannot_be_measured_twice():
    with pytest.raises(AssertionError, match="measured twice"):
        Results("work", RESULTS * 2).summary()


def test_the_readme_gets_every_ratio_with_the_losses_in_bold(tmp_path):
    docs, readme = tmp_path / "docs", tmp_path / "README.md"
    docs.mkdir()
    readme.write_text("<!-- bench:speed -->\nstale\n<!-- /bench:speed -->\n")
    publish(docs, "speed", Results("work", RESULTS), Words("measured on", []))
    assert [line for line in readme.read_text().splitlines() if line.startswith("|")] == [
        "| work | put | get |",
        "| --- | --- | --- |",
        "| small | **0.50** | 1.50 |",
        "| tail <&> |  | **1.50** |",
        "| cold |  | 5.00 |",
    ]
    assert "stale" not in readme.read_text()
    assert Results("work", RESULTS).markdown() in (docs / "performance.md").read_text()
    assert "tail <&>" in ElementTree.parse(docs / "performance.svg").getroot().itertext()


def test_a_table_and_its_machine_go_to_the_page_that_has_its_block(tmp_path):
    first, fleet = tmp_path / "performance.md", tmp_path / "performance-fleet.md"
    first.write_text("untouched\n")
    fleet.write_text("<!-- bench:fleet-trace -->\n<!-- /bench:fleet-trace -->\n")
    publish(tmp_path, "fleet-trace", Words("hits", []), Words("measured on", []))
    assert "| hits |" in fleet.read_text() and "| measured on |" in fleet.read_text()
    assert first.read_text() == "untouched\n"


def test_sides_take_turns_and_the_first_round_is_not_counted(tmp_path):
    turns, sides = [], []
    for name in "ab":
        (tmp_path / name).mkdir()
        sides.append(races.Side(tmp_path / name, Files(4096, 2), lambda n=name: turns.append(n)))
    rates = races.race(TINY._replace(rounds=2), *sides)
    assert "".join(turns) == "aabb" * 3
    assert [[len(side[step]) for step in races.STEPS] for side in rates] == [[2, 2, 2]] * 2
    assert not list(tmp_path.glob("*/*/*"))


def test_a_cold_object_is_read_whole_by_tierfs_and_by_plain_gets():
    with Rig() as rig:
        # The size is no multiple of a range, so the last GET is short.
        result = against_shm.cold_object(rig, TINY._replace(total=3 * MIB))
        assert not rig.mounts
    assert result.work.startswith("a cold object of 12 MiB")
    assert len(result.ratios) == 1 and result.ratio > 0


def test_hot_files_are_timed_on_a_mount_that_is_discarded(tmp_path):
    with Rig() as rig:
        result = against_shm.hot_files(rig, TINY, tmp_path)
        assert not rig.mounts
    assert len(result.ratios) == 1 and result.ratio > 0
