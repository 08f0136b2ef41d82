"""A real SGLang server on a mount, with the plug-in and with its own file backends.

Every test asks the same prompt. A `cache_salt` of its own gives it pages of its own.
"""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import (
    assert_same,
    cache_mount,
    files_in,
    long_prompt,
    members,
    python_of,
    subscribed_to,
    wait_until_announced,
    wait_until_shared,
)
from rig import frozen, wait_until
from rig.server import HttpError
from sglang_server import LATEST, PAGE_TOKENS, PREVIOUS, Sglang, file_flags, plugin_flags

PROMPT, PAGES = long_prompt(lines=16), 2
HIT = PAGES * PAGE_TOKENS
# The folder in which tierfs 0.1.0 stored this server's pages.
RELEASED_FOLDER = "smollm-dtype-float32-6c585d1e7e283d1f47419a5f-v1"


def new_salt():
    return uuid.uuid4().hex


def pages_in(mount):
    return {path for path in files_in(mount.path) if path.suffix == ".kv"}


def recompute(node):
    answer = node.ask_afresh(PROMPT, new_salt())
    assert answer.cached_tokens == 0
    return answer


def assert_computed(answer, recomputed):
    assert_same(answer, recomputed)
    assert answer.cached_tokens == 0


def assert_hit(answer, recomputed):
    assert_same(answer, recomputed)
    assert answer.cached_tokens == HIT


def assert_stores_and_hits(node, recomputed, salt=None):
    salt = salt or new_salt()
    assert_computed(node.ask_afresh(PROMPT, salt), recomputed)
    assert_hit(node.ask_afresh(PROMPT, salt), recomputed)


def assert_shares_nothing(node, mount, recomputed, salt):
    before = pages_in(mount)
    assert_computed(node.ask_afresh(PROMPT, salt), recomputed)
    assert pages_in(mount) == before


def assert_survives(node, mount, disturbance, recomputed):
    stored = new_salt()
    node.ask_afresh(PROMPT, stored)
    mount.sync()
    mount.evict("remote")  # so that a hit needs the bucket, and room for what it fetches
    with disturbance(mount):
        assert_same(node.ask_afresh(PROMPT, stored), recomputed)
        assert_computed(node.ask_afresh(PROMPT, new_salt()), recomputed)

    def hits_again():
        answer = node.ask_afresh(PROMPT, stored)
        assert_same(answer, recomputed)
        return answer.cached_tokens == HIT

    wait_until(hits_again, "a hit", timeout=120)


@pytest.fixture(scope="module")
def nodes(rig, mounts, models):
    """The plug-in on each mount. The first publishes KV events, and the second's writes outwait a
    mount that a test has frozen.
    """
    events = json.dumps({"publisher": "zmq", "endpoint": f"ipc://{rig.folder}/events"})
    flags = [
        (*plugin_flags(mounts.first.path, enable_kv_events=True), "--kv-events-config", events),
        plugin_flags(mounts.second.path, timeout=300),
    ]
    python_of(f"sglang-{LATEST}")  # installs it once, for both
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda own: Sglang(rig, models.original, *own), flags))


@pytest.fixture(scope="module")
def first(nodes):
    return nodes[0]


@pytest.fixture(scope="module")
def second(nodes):
    return nodes[1]


@pytest.fixture(scope="module")
def old(first):
    """What the original weights answer."""
    return recompute(first)


def restore_weights(node, models):
    node.command("/update_weight_version", new_version=new_salt())
    node.update_weights(models.original, weight_version="default")


@pytest.fixture(scope="module")
def new(second, models, old):
    """What the changed weights answer."""
    second.update_weights(models.changed)
    answer = recompute(second)
    restore_weights(second, models)
    assert answer.text != old.text
    return answer


@pytest.fixture
def shared(first, mounts, old):
    """The salt of pages that the original weights computed, and that both mounts show."""
    salt = new_salt()
    assert_computed(first.ask_afresh(PROMPT, salt), old)
    wait_until_shared(mounts.first, mounts.second)
    return salt


def test_a_cold_mount_hits(second, shared, old):
    assert_hit(second.ask_afresh(PROMPT, shared), old)


def test_a_peer_hits(rig, mounts, second, old):
    writer, reader = members(rig)
    salt = new_salt()
    try:
        second.attach_plugin(writer.path)
        assert_computed(second.ask_afresh(PROMPT, salt), old)
        wait_until_announced(writer, reader)
        second.attach_plugin(reader.path)
        assert_hit(second.ask_afresh(PROMPT, salt), old)
    finally:
        second.attach_plugin(mounts.second.path, timeout=300)
    assert reader.figure("peer_hits") >= PAGES


def test_pages_are_where_the_last_release_stored_them(mounts, shared):
    assert RELEASED_FOLDER in {page.parent.name for page in pages_in(mounts.first)}


def test_the_plugin_survives(first, mounts, disturbance, old):
    assert_survives(first, mounts.first, disturbance, old)


def subscribed(rig, node):
    return subscribed_to(rig, node.python, f"ipc://{rig.folder}/events", "DISK", node.flush)


def test_a_subscriber_hears_what_the_node_holds(rig, mounts, first, shared, old):
    tokens = first.server.post("/tokenize", {"prompt": PROMPT})["tokens"]
    with subscribed(rig, first) as events:

        def joined(kind, field="block_hashes"):
            return [item for event in events(kind) for item in event[field]]

        def hear(kind, count):
            wait_until(lambda: len(joined(kind)) >= count, f"{count} pages in {kind}")
            assert len(joined(kind)) == count
            return joined(kind)[-PAGES:]

        assert_hit(first.ask(PROMPT, shared), old)
        loaded = hear("BlockStored", PAGES)
        assert joined("BlockStored", "token_ids") == tokens[:HIT]
        assert events("BlockStored")[0]["parent_block_hash"] is None

        mounts.first.evict("remote")
        assert sorted(hear("BlockRemoved", PAGES)) == sorted(loaded)

        assert_computed(first.ask(PROMPT, new_salt()), old)
        stored = hear("BlockStored", 2 * PAGES)
        assert not set(stored) & set(loaded)

        first.flush()
        assert sorted(hear("BlockRemoved", 2 * PAGES)) == sorted(stored)


class TestWeightUpdates:
    """The second node's weights change, and the first stays behind."""

    @pytest.fixture
    def set_revision(self, mounts):
        def set_revision(text):
            mounts.first.ctl("set", mounts.first.path, f"revision={text}")

            def arrived():
                words = mounts.second.ctl("set", mounts.second.path).split()
                return f"revision={text}" in words

            wait_until(arrived, "the revision to reach the second mount", timeout=60, pause=0.1)

        return set_revision

    @pytest.fixture(autouse=True)
    def restore(self, second, models, new, set_revision):
        yield
        set_revision("none")
        restore_weights(second, models)

    def test_a_new_weight_version(self, second, models, shared, old, new):
        second.update_weights(models.changed, weight_version=new_salt())
        assert_stores_and_hits(second, new, shared)
        second.update_weights(models.original, weight_version="default")
        assert_hit(second.ask_afresh(PROMPT, shared), old)

    def test_a_revision_set_before(
        self, mounts, first, second, models, shared, old, new, set_revision
    ):
        set_revision(new_salt())
        late = new_salt()
        assert_computed(first.ask_afresh(PROMPT, late), old)
        wait_until_shared(mounts.first, mounts.second)

        second.update_weights(models.changed)
        assert_stores_and_hits(second, new, late)
        assert_computed(second.ask_afresh(PROMPT, shared), new)
        wait_until_shared(mounts.second, mounts.first)
        assert_hit(first.ask_afresh(PROMPT, shared), old)

    def test_a_revision_set_after(self, mounts, second, models, shared, new, set_revision):
        second.update_weights(models.changed)
        assert_shares_nothing(second, mounts.second, new, shared)
        assert "set a new revision or weight version" in second.server.log.read_text()

        revision = new_salt()
        set_revision(revision)
        wait_until(
            lambda: revision in second.server.log.read_text(), "the plug-in to take the name"
        )
        assert_stores_and_hits(second, new, shared)

    def test_a_failed_update_takes_no_name(
        self, rig, mounts, second, models, old, new, set_revision
    ):
        set_revision(new_salt())
        with pytest.raises(HttpError):
            second.update_weights(rig.new_folder("no-weights"))
        assert_shares_nothing(second, mounts.second, old, new_salt())
        second.update_weights(models.changed)
        assert_stores_and_hits(second, new)

    def test_an_update_session(self, mounts, second, shared, old):
        """A trainer may write straight into the weights between these two calls."""
        second.command("/begin_weight_update")
        second.command("/end_weight_update")
        assert_shares_nothing(second, mounts.second, old, shared)
        second.command("/update_weight_version", new_version=new_salt())
        assert_stores_and_hits(second, old, shared)

    def test_nothing_is_stored_on_top_of_old_kv(self, mounts, second, models, new):
        salt = new_salt()
        second.ask(PROMPT[: len(PROMPT) * 2 // 3], salt)
        second.update_weights(models.changed, weight_version=new_salt(), flush_cache=False)
        second.ask(PROMPT, salt)
        assert_stores_and_hits(second, new, salt)

    def test_a_queued_write_misses_the_new_name(self, mounts, second, models, new):
        mount, salts = mounts.second, [new_salt(), new_salt()]
        folders = {page.parent for page in pages_in(mount)}
        server_pid = mount.server_pid
        with frozen(mount.process.pid), frozen(server_pid):
            for salt in salts:  # one page, which is too little for the server to look it up
                second.ask(PROMPT[: len(PROMPT) * 2 // 3], salt)
            with pytest.raises(HttpError, match="Weights were updated, but the cache was not"):
                second.update_weights(models.changed, weight_version=new_salt())
        second.flush()
        assert {page.parent for page in pages_in(mount)} <= folders | {Path(RELEASED_FOLDER)}
        assert_stores_and_hits(second, new, salts[-1])


@pytest.mark.parametrize("backend", ["file", "fast_file"], scope="class")
class TestFileBackends:
    @pytest.fixture(scope="class")
    @staticmethod
    def link(rig, backend):
        """These backends keep no state, so one server can move to another mount by a link."""
        return rig.new_folder(backend) / "kv"

    @pytest.fixture(scope="class")
    @staticmethod
    def mount(rig, backend, link):
        mount = cache_mount(rig, backend)
        link.symlink_to(mount.path)
        return mount

    @pytest.fixture(scope="class")
    @staticmethod
    def node(rig, models, backend, link, mount):
        folder = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(link)}
        node = Sglang(rig, models.original, *file_flags(backend), variables=folder)
        yield node
        rig.dismiss(node.server)

    @pytest.fixture(scope="class")
    @staticmethod
    def old(node):
        return recompute(node)

    def test_a_cold_mount_hits(self, rig, backend, link, mount, node, old):
        salt, cold = new_salt(), cache_mount(rig, backend)
        assert_computed(node.ask_afresh(PROMPT, salt), old)
        wait_until_shared(mount, cold)
        link.unlink()
        link.symlink_to(cold.path)
        try:
            assert_hit(node.ask_afresh(PROMPT, salt), old)
        finally:
            link.unlink()
            link.symlink_to(mount.path)

    def test_it_survives(self, rig, mount, node, disturbance, old):
        assert_survives(node, mount, disturbance, old)

    def test_the_plugin_takes_over_after_an_update(self, models, mount, node):
        """It comes last, since it leaves the server with other weights and another backend."""
        node.update_weights(models.changed)
        new = recompute(node)
        node.attach_plugin(mount.path)
        assert_shares_nothing(node, mount, new, new_salt())
        node.command("/update_weight_version", new_version="2")
        assert_stores_and_hits(node, new)


def test_the_previous_release(rig, models):
    writer, reader, salt = cache_mount(rig, "previous"), cache_mount(rig, "previous"), new_salt()
    node = Sglang(rig, models.original, *plugin_flags(writer.path), release=PREVIOUS)
    old = node.ask_afresh(PROMPT, salt)
    assert old.cached_tokens == 0
    wait_until_shared(writer, reader)
    node.attach_plugin(reader.path)
    assert_hit(node.ask_afresh(PROMPT, salt), old)

    node.update_weights(models.changed)
    new = recompute(node)
    assert new.text != old.text
    assert_shares_nothing(node, reader, new, salt)
    node.command("/update_weight_version", new_version="2")
    assert_stores_and_hits(node, new, salt)
    rig.dismiss(node.server)
