"""llama-server saves and restores its slot on a mount. The caller chooses the files' names."""

from contextlib import suppress

import pytest
from harness import (
    TOLERANCE,
    Answer,
    assert_same,
    long_prompt,
    members,
    wait_until_announced,
    wait_until_shared,
)
from rig import HttpError, wait_until
from rig.llama import Llama
from tierfs import Client

# Flash attention rounds to 16 bits, so a hit would differ from a recompute by about the tolerance.
OPTIONS = (
    *("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"),
    *("--ctx-size", 512, "--threads", 1),
)
PROMPT = long_prompt(lines=15)


def ask(llama):
    reply = llama.complete(PROMPT, tokens=8)
    logprob = reply["completion_probabilities"][0]["logprob"]
    return Answer(reply["content"], logprob, reply["timings"]["cache_n"])


def recompute(llama):
    llama.erase()
    answer = ask(llama)
    assert answer.cached_tokens == 0
    return answer


def ask_from(llama, name):
    llama.erase()
    llama.restore(name)
    return ask(llama)


def assert_hit(answer, recomputed):
    assert answer.cached_tokens > 100
    assert_same(answer, recomputed)


@pytest.fixture(scope="module")
def writer(rig, models, mounts):
    return Llama(rig, models.original, mounts.first.path, *OPTIONS)


@pytest.fixture(scope="module")
def recomputed(writer):
    return recompute(writer)


@pytest.fixture
def saved(request, writer, recomputed):
    """The name of a file that holds the prompt."""
    ask(writer)
    name = f"{request.node.name}.bin"
    writer.save(name)
    return name


def test_a_prompt_hits_on_a_cold_mount(rig, models, mounts, recomputed, saved):
    wait_until_shared(mounts.first, mounts.second)
    reader = Llama(rig, models.original, mounts.second.path, *OPTIONS)
    assert_hit(ask_from(reader, saved), recomputed)
    assert mounts.second.figure("downloaded_bytes") >= (mounts.first.path / saved).stat().st_size


def test_a_prompt_hits_on_a_peer(rig, models, recomputed):
    first, second = members(rig)
    saver = Llama(rig, models.original, first.path, *OPTIONS)
    ask(saver)
    saver.save("prompt.bin")
    wait_until_announced(first, second)
    reader = Llama(rig, models.original, second.path, *OPTIONS)
    assert_hit(ask_from(reader, "prompt.bin"), recomputed)
    assert second.figure("peer_hits") == 1


def test_answers_stay_right(mounts, writer, recomputed, saved, disturbance):
    mounts.first.sync()
    with disturbance(mounts.first):
        assert_same(ask_from(writer, saved), recomputed)
        with suppress(HttpError):
            writer.save(f"during-{saved}")
        assert_same(ask_from(writer, f"during-{saved}"), recomputed)
    assert_hit(ask_from(writer, saved), recomputed)
    writer.save(f"after-{saved}")
    assert_hit(ask_from(writer, f"after-{saved}"), recomputed)


def test_a_file_beyond_reach_is_recomputed(rig, mounts, writer, recomputed, saved):
    mounts.first.sync()
    mounts.first.evict("remote", mounts.first.path / saved)
    with rig.minio.down():
        answer = ask_from(writer, saved)
    assert answer.cached_tokens == 0
    assert_same(answer, recomputed)


def test_a_revision_in_the_name_keeps_changed_weights_apart(
    rig, models, mounts, writer, recomputed
):
    """llama-server restores any file of the right shape, and changes weights only by a restart."""

    def name_on(mount):
        with Client(mount.path) as client:
            return f"prompt-{client.revision()}.bin"

    first, second = mounts
    old = name_on(first)
    ask(writer)
    writer.save(old)
    first.ctl("set", first.path, "revision=changed")
    wait_until_shared(first, second)
    wait_until(lambda: name_on(second) != old, "the new revision")

    updated = Llama(rig, models.changed, second.path, *OPTIONS)
    right = ask_from(updated, name_on(second))
    assert right.cached_tokens == 0
    assert right.text != recomputed.text
    updated.save(name_on(second))
    assert_hit(ask_from(updated, name_on(second)), right)
    assert_hit(ask_from(writer, old), recomputed)

    stale = ask_from(updated, old)
    assert stale.cached_tokens > 0
    assert stale.first_logprob != pytest.approx(right.first_logprob, abs=TOLERANCE)
