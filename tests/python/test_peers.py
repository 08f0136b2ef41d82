"""Batches of libtierfs on a member whose peers have the blocks."""

import os

import pytest
import tierfs
from rig import wait_until

PATIENT = ("--class", "cache", "--cluster-timeout", "30s", "--peer-timeout", "30s")


@pytest.fixture(scope="module")
def members(rig):
    mounts = [rig.member(*PATIENT) for _ in range(3)]
    yield mounts
    for mount in mounts:
        rig.discard(mount)


def test_a_batch_comes_from_several_peers(members):
    *writers, reader = members
    blocks = {f"model/{number:02x}/block": os.urandom(100_000) for number in range(40)}
    for turn, writer in enumerate(writers):
        with tierfs.Client(writer.path) as client:
            keys = list(blocks)[turn::2]
            client.put(keys, [blocks[key] for key in keys]).check()

    with tierfs.Client(reader.path) as client:
        wait_until(lambda: client.exists(blocks).leading == len(blocks), "the announcements")
        wait_until(lambda: client.get(blocks) == list(blocks.values()), "the blocks")
    assert reader.figure("peer_hits") == len(blocks)


def test_a_batch_of_misses_asks_the_cluster_once(members):
    keys = [f"absent/{number}" for number in range(100)]

    def round_trips(client):
        before = members[0].status()["cluster"]["round_trips"]
        assert not any(client.exists(keys).ok)
        return members[0].status()["cluster"]["round_trips"] - before

    # Heartbeats and the stream make a few round trips too.
    with tierfs.Client(members[0].path) as client:
        wait_until(lambda: round_trips(client) == 1, "a batch with one round trip")
