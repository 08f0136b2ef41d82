"""The names that SGLang's weights take. tests/servers/ has the real updates."""

import pytest
from tierfs.plugins._revision import UNKNOWN
from tierfs.plugins._sglang_weights import NotSharing, Weights


class Engine:
    """Makes the calls that the hooks would. It starts with revision a, version 1, and some KV."""

    def __init__(self):
        self.version = "1"
        self.weights = Weights(lambda: self.version)
        self.weights.offer("a")
        self.weights.computing()

    def update(self, version=None, flush=True, succeeded=True):
        self.weights.begin_update()
        self.version = version or self.version
        if flush:
            self.weights.flushed()
        self.weights.end_update(succeeded)

    def assert_refuses(self, reason):
        with pytest.raises(NotSharing, match=reason):
            self.weights.name()


@pytest.fixture
def engine():
    return Engine()


def test_weights_keep_their_name_through_flushes_and_outages(engine):
    for revision in ("b", UNKNOWN):
        engine.weights.offer(revision)
        engine.weights.flushed()
        assert engine.weights.name() == ("a", "1")


def test_an_idle_server_takes_the_first_new_revision(engine):
    engine.update()
    engine.weights.offer("b")
    engine.weights.offer("c")
    assert engine.weights.name() == ("b", "1")


def test_a_name_serves_one_update(engine):
    engine.update("2", flush=False)
    engine.update()
    engine.assert_refuses("set a new revision")


def test_a_flush_just_before_an_update_is_enough(engine):
    engine.weights.flushed()
    engine.update("2", flush=False)
    assert engine.weights.name() == ("a", "2")


@pytest.mark.parametrize("use", [Weights.computing, Weights.name], ids=["computed", "loaded"])
def test_kv_between_a_flush_and_an_update_is_stale(engine, use):
    engine.weights.flushed()
    use(engine.weights)
    engine.update("2", flush=False)
    engine.assert_refuses("flush_cache")


def test_the_parts_of_a_session_are_one_update(engine):
    engine.weights.begin_update()
    engine.update("2")
    engine.assert_refuses("being updated")
    engine.update("2")
    engine.weights.end_update(succeeded=True)
    assert engine.weights.name() == ("a", "2")


def test_kv_from_the_middle_of_a_session_is_stale(engine):
    engine.weights.begin_update()
    engine.update("2")
    engine.weights.computing()
    engine.weights.end_update(succeeded=True)
    engine.assert_refuses("flush_cache")


def test_a_session_with_a_failed_part_has_failed(engine):
    engine.weights.begin_update()
    engine.update(succeeded=False)
    engine.update("2")
    engine.weights.end_update(succeeded=True)
    engine.assert_refuses("failed")
    engine.update("2")
    assert engine.weights.name() == ("a", "2")


def test_a_new_version_alone_needs_a_flush(engine):
    engine.version = "2"
    engine.assert_refuses("flush_cache")
    engine.weights.flushed()
    assert engine.weights.name() == ("a", "2")


def test_a_revision_that_was_unknown_during_two_updates_names_neither(engine):
    engine.weights.offer(UNKNOWN)
    engine.update()
    engine.update()
    engine.assert_refuses("unknown")
    engine.weights.offer("b")
    engine.assert_refuses("set a new revision")


def test_a_session_that_began_before_the_hooks_is_an_update_too(engine):
    engine.weights.end_update(succeeded=True)
    engine.assert_refuses("set a new revision")
    engine.weights.offer("b")
    engine.assert_refuses("flush_cache")
    engine.weights.flushed()
    assert engine.weights.name() == ("b", "1")


def test_an_unset_revision_is_no_new_name(engine):
    engine.weights.offer(None)
    engine.update()
    engine.assert_refuses("set a new revision")
    engine.version = "2"
    assert engine.weights.name() == (None, "2")
