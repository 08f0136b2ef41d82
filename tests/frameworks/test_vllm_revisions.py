"""The vLLM plug-in across a weight update, at moments that a real server cannot be held at."""

import threading
from contextlib import closing

import pytest
from blocks import hits
from drive_vllm import Plugin, offload_keys
from rig import wait_until

OLD, NEW = range(4), range(4, 8)


def hits_of_a_new_server(mount, numbers, **options):
    with closing(Plugin(mount.path, options)) as engine:
        return hits(numbers, engine.load(numbers))


@pytest.mark.parametrize(
    ("revision", "folder"),
    [(None, "org-model-5265ac32a4ec6c2afbefab5d"), ("2", "org-model-b7a56b2b3c73b287f4280455")],
)
def test_blocks_have_the_names_that_earlier_releases_gave_them(mount, revision, folder):
    with closing(Plugin(mount.path, {"revision": revision})) as engine:
        engine.store(OLD)
    names = {f"{key.hex()}.kv" for key in offload_keys(OLD)}
    assert {path.name for path in (mount.path / folder).iterdir()} == names


def test_a_write_queued_before_an_update_keeps_the_old_name(mount, monkeypatch):
    mount.ctl("set", mount.path, "revision=old")
    with closing(Plugin(mount.path, resets=False)) as engine:
        go, store = threading.Event(), engine.tier._cache.store
        monkeypatch.setattr(engine.tier._cache, "store", lambda it: go.wait(60) and store(it))
        request = engine.begin_store(OLD)
        mount.ctl("set", mount.path, "revision=new")
        engine.manager.on_request_finished(request)
        go.set()
        engine.reset()
        assert hits(OLD, engine.load(OLD)) == 0
        engine.store(NEW)
    assert hits_of_a_new_server(mount, OLD) == 0
    assert hits_of_a_new_server(mount, NEW) == len(NEW)
    assert hits_of_a_new_server(mount, OLD, revision="old") == len(OLD)
    assert hits_of_a_new_server(mount, NEW, revision="old") == 0


def test_a_lookup_from_before_a_reset_is_not_believed(mount):
    with closing(Plugin(mount.path)) as writer:
        writer.store(OLD)
    with closing(Plugin(mount.path, resets=False)) as engine:
        request, key = engine.begin(), offload_keys(OLD)[0]

        def verdict_is(name):
            engine.step()
            return engine.tier.lookup(key, request).name == name

        wait_until(lambda: verdict_is("HIT"), "the hit")
        mount.ctl("set", mount.path, "revision=new")
        engine.reset()
        wait_until(lambda: verdict_is("MISS"), "the miss")


def test_a_reset_withdraws_blocks_and_their_next_use_announces_them(mount):
    options = {"enable_kv_events": True, "fixed_weights": True}
    with closing(Plugin(mount.path, options, resets=False, events=True)) as engine:

        def events():
            return [(event.removed, set(event.keys)) for event in engine.tier.take_events()]

        keys = set(offload_keys(OLD))
        engine.store(OLD)
        assert events() == [(False, keys)]
        engine.reset()
        assert hits(OLD, engine.load(OLD)) == len(OLD)
        assert events() == [(True, keys), (False, keys)]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"enable_kv_events": True}, "--kv-events-config"), ({"fixed_weights": "false"}, "quotes")],
)
def test_a_bad_option_stops_the_start(mount, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Plugin(mount.path, options)
