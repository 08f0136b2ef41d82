"""vLLM's server on the CPU, with the plug-in and with its own `fs` tier.

Each class starts two servers on two mounts of one bucket. A server's own caches never hold what
the other one computed, so such a hit has come through the bucket.
"""

import itertools
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from harness import (
    TOLERANCE,
    assert_same,
    cache_mount,
    long_prompt,
    python_of,
    subscribed_to,
    wait_until_shared,
)
from rig import MIB, wait_until
from vllm_server import BLOCK_TOKENS, Vllm

LATEST, OLDER = "vllm-0.36.0", "vllm-0.35.0"
PLUGIN = {"type": "TierfsTier", "module_path": "tierfs.plugins.vllm"}
FS = {"type": "fs"}
BLOCKS = 3
STORED_TOKENS = BLOCKS * BLOCK_TOKENS


def prompt_for(tag):
    """BLOCKS whole blocks, and about half of another."""
    return long_prompt(tag, lines=27)


class Node(Vllm):
    def __init__(self, rig, python, model, mount, tier):
        self.mount, self.python = mount, python
        self.endpoint = f"ipc://{mount.folder}/events"
        extra = {
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": 128 * MIB,
            "block_size": BLOCK_TOKENS,
            "secondary_tiers": [tier | {"root_dir": str(mount.path)}],
        }
        options = []
        if tier.get("enable_kv_events"):
            extra["self_describing_kv_events"] = True
            events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": self.endpoint}
            options = ["--kv-events-config", json.dumps(events)]
        transfer = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
        super().__init__(
            rig, python, model, transfer | {"kv_connector_extra_config": extra}, *options
        )

    def block_files(self):
        return {path for end in ("kv", "bin") for path in self.mount.path.rglob(f"*.{end}")}

    def compute(self, prompt):
        answer = self.ask(prompt)
        assert answer.cached_tokens == 0
        return answer

    def store(self, prompt, reader):
        """Computes the prompt, and waits until the reader's mount has its blocks."""
        wait_until_shared(reader.mount, self.mount)
        before = self.block_files()
        answer = self.compute(prompt)
        wait_until(lambda: len(self.block_files() - before) >= BLOCKS, "the stores", pause=0.1)
        wait_until_shared(self.mount, reader.mount)
        return answer

    def assert_hits(self, prompt, recomputed):
        answer = self.ask(prompt)
        assert answer.cached_tokens == STORED_TOKENS
        assert_same(answer, recomputed)

    @contextmanager
    def paused(self, query=""):
        """Unless the query says otherwise, this waits for the stores and resets the caches."""
        self.server.post(f"/pause{query}")
        try:
            yield
        finally:
            self.server.post("/resume")

    def load_weights(self, model):
        update = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
        self.server.post("/collective_rpc", update)

    def change_weight_version(self):
        self.server.post("/update_weight_version", {"new_version": uuid.uuid4().hex})


def set_revision(nodes):
    """One `tierctl set` for them all."""
    revision, first = uuid.uuid4().hex, nodes[0].mount
    first.ctl("set", first.path, f"revision={revision}")
    wait_until(
        lambda: all(revision in node.mount.ctl("set", node.mount.path) for node in nodes),
        "every mount to show the revision",
        pause=0.2,
    )
    for node in nodes:
        node.ask("A request takes longer than the plug-in does to notice.", tokens=1)


def subscribed(rig, node):
    def publish_a_reset():
        node.server.post("/reset_prefix_cache")
        node.ask("An engine publishes only as it steps.", tokens=1)

    return subscribed_to(rig, node.python, node.endpoint, "STORAGE", publish_a_reset)


def hashes(events):
    return [block for event in events for block in event["block_hashes"]]


class TwoServers:
    release = LATEST
    tier = PLUGIN

    @pytest.fixture(scope="class")
    @classmethod
    def nodes(cls, rig, models):
        python = python_of(cls.release)
        mounts = [cache_mount(rig, prefix=cls.__name__) for _ in range(2)]
        with ThreadPoolExecutor() as pool:
            yield list(pool.map(lambda m: Node(rig, python, models.original, m, cls.tier), mounts))
        while rig.servers:
            rig.dismiss(rig.servers[-1])
        for mount in mounts:
            rig.discard(mount)

    def test_a_prompt_hits_on_a_cold_mount(self, nodes):
        writer, reader = nodes
        prompt, before = prompt_for("cold"), reader.mount.figure("downloaded_bytes")
        reader.assert_hits(prompt, writer.store(prompt, reader))
        assert reader.mount.figure("downloaded_bytes") > before + BLOCKS * MIB


class Disturbed(TwoServers):
    def test_answers_stay_right(self, nodes, disturbance, request):
        healthy, disturbed = nodes
        tag = request.node.callspec.id
        old, new = prompt_for(f"before {tag}"), prompt_for(f"during {tag}")
        recomputed = healthy.store(old, disturbed)
        with disturbance(disturbed.mount):
            assert_same(disturbed.ask(old), recomputed)
            recomputed = disturbed.compute(new)
        disturbed.mount.sync()
        assert_same(healthy.ask(new), recomputed)

        attempts = itertools.count()

        def hits_again():
            prompt = prompt_for(f"after {tag} {next(attempts)}")
            recomputed, answer = healthy.store(prompt, disturbed), disturbed.ask(prompt)
            assert_same(answer, recomputed)
            return answer.cached_tokens == STORED_TOKENS

        wait_until(hits_again, "hits to return", timeout=120)


class TestFsTier(Disturbed):
    tier = FS


class TestPlugin(Disturbed):
    """Every test leaves both servers sharing, on equal weights."""

    tier = PLUGIN | {"enable_kv_events": True}

    def test_routers_hear_what_a_node_holds(self, rig, nodes):
        writer, reader = nodes
        prompt = prompt_for("events")
        tokens = writer.server.post("/tokenize", {"prompt": prompt})["tokens"]
        with subscribed(rig, writer) as of_writer, subscribed(rig, reader) as of_reader:
            reader.assert_hits(prompt, writer.store(prompt, reader))
            wait_until(
                lambda: len(of_writer("BlockStored")) == len(of_reader("BlockStored")) == BLOCKS,
                "the stored and the loaded blocks to be announced",
            )
            blocks = hashes(of_writer("BlockStored"))
            for stored in (of_writer("BlockStored"), of_reader("BlockStored")):
                assert hashes(stored) == blocks
                assert [it["parent_block_hash"] for it in stored] == [None, *blocks[:-1]]
                assert [t for it in stored for t in it["token_ids"]] == tokens[:STORED_TOKENS]
                assert {(it["locality"], it["block_size"]) for it in stored} == {("LOCAL", 64)}
            assert not set(blocks) & set(hashes(of_reader("BlockRemoved")))

            def withdrawn():
                reader.ask("An engine publishes only as it steps.", tokens=1)
                return set(blocks) <= set(hashes(of_reader("BlockRemoved")))

            reader.mount.evict("remote")
            wait_until(withdrawn, "the evicted blocks to be withdrawn", timeout=120)
            assert not set(blocks) & set(hashes(of_writer("BlockRemoved")))

    def test_new_weights_never_get_old_blocks(self, nodes, models):
        early, late = nodes
        asked, kept, fresh = map(prompt_for, ("asked", "kept", "fresh"))
        old_answer, kept_answer = early.store(asked, late), early.store(kept, late)

        # Without a new name, the updated server neither loads nor stores.
        with early.paused():
            early.load_weights(models.changed)
        files = early.block_files()
        new_answer = early.compute(asked)
        assert_same(new_answer, early.ask(asked, cache_salt=uuid.uuid4().hex))
        assert new_answer.text != old_answer.text
        assert abs(new_answer.first_logprob - old_answer.first_logprob) > 10 * TOLERANCE
        assert "not sharing blocks" in early.server.log.read_text()
        assert early.block_files() == files

        # With one it shares again, but not with the server that still has the old weights.
        set_revision(nodes)
        fresh_answer = early.store(fresh, late)
        late.assert_hits(kept, kept_answer)
        late.store(fresh, early)

        # That server moves at its own update, and leaves behind what its CPU tier held.
        with late.paused():
            late.load_weights(models.changed)
            late.change_weight_version()
        late.server.post("/reset_prefix_cache?reset_external=true")
        late.assert_hits(fresh, fresh_answer)
        early.assert_hits(kept, late.store(kept, early))
        assert_same(late.compute(asked), new_answer)

    def test_a_new_weight_version_without_a_reset_stops_the_sharing(self, nodes):
        other, updated = nodes
        first, second, third = map(prompt_for, ("no reset", "no reset, named", "reset"))
        other.store(first, updated)
        other.store(second, updated)
        files = updated.block_files()
        with updated.paused("?clear_cache=false"):
            updated.change_weight_version()
        updated.compute(first)
        set_revision(nodes)
        updated.compute(second)  # its GPU may hold old blocks, which no name can mend
        updated.compute(prompt_for("never stored"))
        with updated.paused():
            assert updated.block_files() == files
        set_revision(nodes)
        with other.paused():
            pass
        updated.assert_hits(third, other.store(third, updated))


class TestOlderRelease(TwoServers):
    release = OLDER
    tier = PLUGIN | {"fixed_weights": True}

    def test_fixed_weights_hit_after_a_reset(self, nodes):
        node, other = nodes
        prompt = prompt_for("fixed")
        recomputed = node.store(prompt, other)
        with node.paused():
            pass
        node.assert_hits(prompt, recomputed)
