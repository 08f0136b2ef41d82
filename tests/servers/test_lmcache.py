"""LMCache's own server behind vLLM, with the plug-in and with LMCache's `fs` adapter.

One vLLM serves all the tests, and registers anew with each LMCache server that takes the port.
"""

import os
import subprocess
import uuid
from pathlib import Path

import pytest
from harness import assert_same, files_in, long_prompt, python_of, wait_until_shared
from lmcache_server import CHUNK_TOKENS, RELEASES, Lmcache, fs, plugin
from rig import RigError, unused_port, wait_until
from rig.server import OFFLINE
from vllm_server import Vllm

LONG, LONG_CHUNKS = long_prompt("long", lines=66), 2
SHORT, SHORT_CHUNKS = long_prompt("short", lines=33), 1
# vLLM's scheduler and its worker each notice by themselves.
CONNECTIONS = 2
SLOWLY = {"timeout": 120, "pause": 0.2}


class Stack:
    """vLLM, and the LMCache server of the moment."""

    def __init__(self, rig, model):
        self.rig, self.model, self.port = rig, model, unused_port()
        self.python = python_of(f"lmcache-{RELEASES[-1]}")
        self.lmcache = self.vllm = None

    def _start_vllm(self):
        transfer = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": "tcp://127.0.0.1",
                "lmcache.mp.port": self.port,
                "lmcache.mp.heartbeat_interval": 5,
            },
        }
        return Vllm(self.rig, self.python, self.model, transfer)

    def _wait_for_lost_connections(self, count):
        def lost():
            log = self.vllm.server.log.read_text(errors="replace")
            return log.count("entering degraded mode") - log.count("resuming normal operation")

        wait_until(lambda: lost() == count, f"vLLM to lack {count} connections", **SLOWLY)

    def use(self, adapter):
        """Replaces the LMCache server."""
        if self.lmcache:
            self.rig.dismiss(self.lmcache.server)
            self._wait_for_lost_connections(CONNECTIONS)
        self.lmcache = Lmcache(self.rig, self.python, self.port, adapter)
        self.vllm = self.vllm or self._start_vllm()
        self._wait_for_lost_connections(0)

    def ask(self, prompt, salt=None):
        return self.vllm.ask(prompt, tokens=3, cache_salt=salt)

    def forget(self):
        """Empties vLLM's cache and L1. A chunk stays in L1 until its store has ended."""

        def emptied():
            reset = self.vllm.server.post("/reset_prefix_cache?reset_external=true")
            left = self.lmcache.status()["l1_manager"]["total_object_count"]
            return reset["success"] and left == 0

        wait_until(emptied, "vLLM and L1 to be empty", **SLOWLY)

    def update_weights(self, model, mount, folder, revision):
        """The steps of docs/lmcache.md, in its order."""
        self.vllm.server.post("/pause?mode=wait")
        self.forget()
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
        self.vllm.server.post("/collective_rpc", reload)
        mount.ctl("set", folder, f"revision={revision}")
        self.wait_for_revision(revision)
        self.vllm.server.post("/resume")

    def wait_for_revision(self, revision):
        def followed():
            return self.lmcache.status()["l2_adapters"][0]["revision"] == revision

        wait_until(followed, "the plug-in to follow", **SLOWLY)


@pytest.fixture(scope="module")
def stack(rig, models):
    return Stack(rig, models.original)


def new_salt():
    return uuid.uuid4().hex


def assert_answer(answer, recomputed, chunks):
    assert answer.cached_tokens == chunks * CHUNK_TOKENS
    assert_same(answer, recomputed)


@pytest.fixture(scope="class")
def recomputed(request, stack, mounts):
    """The answer to LONG, stored through the first mount. Leaves a new LMCache on the second."""
    adapter, name = request.cls.adapter, request.cls.folder
    first, second = (mount.path / name for mount in mounts)
    first.mkdir()
    mounts.first.ctl("set", first, "revision=original")
    stack.use(adapter(first))
    answer = stack.ask(LONG)
    assert answer.cached_tokens == 0
    stack.forget()
    assert len(files_in(first)) == LONG_CHUNKS
    wait_until_shared(mounts.first, mounts.second)
    stack.use(adapter(second))
    return answer


@pytest.mark.usefixtures("recomputed")
class EitherAdapter:
    def test_a_prompt_hits_on_a_second_cold_mount(self, stack, recomputed):
        assert_answer(stack.ask(LONG), recomputed, LONG_CHUNKS)

    def test_answers_stay_right(self, stack, mounts, recomputed, disturbance):
        """LONG has to come from the bucket, and SHORT has to be stored."""
        stack.forget()
        mounts.second.evict("remote", mounts.second.path / self.folder)
        salt = new_salt()
        with disturbance(mounts.second):
            assert_same(stack.ask(LONG), recomputed)
            short = stack.ask(SHORT, salt)
            assert short.cached_tokens == 0
            stack.forget()

        def hits():
            answer = stack.ask(SHORT, salt)
            assert_same(answer, short)
            stack.forget()
            return answer.cached_tokens == SHORT_CHUNKS * CHUNK_TOKENS

        wait_until(hits, "the cache to work again", timeout=300)


class TestFs(EitherAdapter):
    adapter, folder = staticmethod(fs), "fs"


class TestPlugin(EitherAdapter):
    adapter, folder = staticmethod(plugin), "plugin"

    def test_changed_weights_get_a_recompute(self, stack, mounts, models, recomputed):
        """The revision is set on the other node."""
        folder = mounts.first.path / self.folder
        try:
            stack.update_weights(models.changed, mounts.first, folder, "changed")
            changed = stack.ask(LONG, new_salt())
            assert changed.text != recomputed.text
            assert_answer(stack.ask(LONG), changed, 0)
            stack.forget()
            assert_answer(stack.ask(LONG), changed, LONG_CHUNKS)
        finally:
            stack.update_weights(models.original, mounts.first, folder, "original")
        assert_answer(stack.ask(LONG), recomputed, LONG_CHUNKS)


def test_the_older_server_takes_the_plugin(rig, mounts):
    adapter = plugin(mounts.first.path, revision="pinned")
    lmcache = Lmcache(rig, python_of(f"lmcache-{RELEASES[0]}"), unused_port(), adapter)
    assert lmcache.status()["l2_adapters"][0]["revision"] == "pinned"
    rig.dismiss(lmcache.server)


def test_a_wrong_option_stops_the_server(rig, mounts):
    adapter = plugin(mounts.first.path, revison="misspelt")
    with pytest.raises(RigError, match=r"(?s)the server ended.*give path"):
        Lmcache(rig, python_of(f"lmcache-{RELEASES[-1]}"), unused_port(), adapter)


@pytest.mark.parametrize("release", RELEASES)
def test_the_adapter_alone(release):
    cases = Path(__file__).with_name("lmcache_cases.py")
    command = [python_of(f"lmcache-{release}"), "-m", "pytest", "--quiet", cases]
    assert subprocess.run(command, env=os.environ | OFFLINE, check=False).returncode == 0
