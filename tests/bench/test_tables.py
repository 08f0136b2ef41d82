"""How `make bench` turns rounds into the docs' tables."""

from bench.tables import Table, ratio, write_block


def test_a_ratio_is_taken_within_each_round():
    table = Table("GB/s", {"to the best": ratio("ours", "a", "b")})
    table.add("get", "ours", 2, 30, 4000)
    table.add("get", "a", 1, 1, 1000)
    table.add("get", "b", 0.5, 10, 1)
    assert table.markdown().splitlines()[2] == (
        "| get | 30.0 (2.00 to 4,000) | 1.00 (1.00 to 1,000) | 1.00 (0.500 to 10.0) | **3.00** |"
    )


def test_a_block_is_replaced_and_the_prose_is_kept(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n")
    write_block(page, "disk", "old\n", create=True)
    page.write_text(page.read_text() + "after\n")
    write_block(page, "disk", "new\n", create=True)
    write_block(page, "other", "unwanted\n", create=False)
    assert (
        page.read_text() == "before\n\n<!-- bench:disk -->\n\nnew\n\n<!-- /bench:disk -->\nafter\n"
    )
