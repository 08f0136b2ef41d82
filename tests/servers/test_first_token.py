"""The benchmark of the first token and its example, at a size that says nothing about speed."""

from bench.first_token import first_token
from bench.load import Plan


def test_each_source_gets_a_figure_a_round(rig):
    table = first_token(rig, Plan(rounds=2, total=0, seconds=0, files=0), tokens=64)
    assert {label: len(row["first token, ms"]) for label, row in table.rows.items()} == {
        "recompute": 2,
        "hit from memory": 2,
        "hit from disk": 2,
        "hit from S3": 2,
    }
