"""The replay that holds the eviction policy against LRU."""

from bench import eviction
from rig import Rig

CHAINS = ([1, 2, 3], [4], [4, 5], [6, 3], [1, 2, 3])


def test_lanes_take_requests_as_they_become_free():
    order = eviction.interleave(CHAINS, 2)
    assert [access.number for access in order] == [1, 4, 2, 4, 3, 5, 6, 1, 3, 2, 3]


def test_lru_and_a_mount_count_only_the_blocks_of_a_prefix():
    order = eviction.interleave(CHAINS, 2)
    assert [eviction.lru_hits(order, capacity) for capacity in (2, 6)] == [1, 4]
    with Rig() as rig:
        assert eviction.mount_hits(rig.mount("--class", "cache").path, order, 2) == (4, 6)
