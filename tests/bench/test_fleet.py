"""The fleet's benchmarks and `make run-fleet`, at sizes that say nothing about speed."""

import json
import sys

from bench import fleet, fleet_size
from bench.load import Files
from rig import MIB, Rig, run
from rig.system import ROOT


def test_the_demonstration_reads_a_block_from_a_peer():
    shown = run("env", f"PYTHONPATH={ROOT / 'tools'}", sys.executable, "-m", "rig.try_fleet")
    assert shown.count("peer_hits: 1") == 2


def test_valkeys_own_values_are_timed_and_then_deleted():
    with Rig() as rig:
        assert fleet.valkey_values(rig.valkey, Files(MIB, 3)) > 0
        assert rig.valkey.ask("DBSIZE") == ":0\r\n"


def test_a_trace_counts_only_the_blocks_of_a_prefix(tmp_path):
    path = tmp_path / "trace.jsonl"
    chains = ([1, 2, 3], [1, 2, 4], [5, 3], [1, 2])
    path.write_text("".join(json.dumps({"hash_ids": chain}) + "\n" for chain in chains))
    with Rig() as rig:
        mount = rig.mount("--class", "cache")
        assert fleet_size.hit_ratio([mount], fleet_size.read_trace(path)) == 40
