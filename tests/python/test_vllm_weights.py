"""What the vLLM plug-in does without vLLM: the release check and the choice of revision."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from tierfs.plugins._revision import UNKNOWN
from tierfs.plugins._vllm_weights import Pinned, Weights


class World:
    """What Weights sees of the directory's setting and of the engine."""

    def __init__(self, revision):
        self.revision, self.version, self.running = revision, 0, False

    def current(self):
        return self.revision

    refresh = current

    def weight_version(self):
        return self.version

    def holds_blocks(self):
        return self.running


def value_of(text):
    return {"?": UNKNOWN, "none": None}.get(text, text)


def play(weights, world, steps):
    """`set=X` changes the setting, and `use=X` is a request whose blocks must be named X."""
    for number, step in enumerate(steps.split()):
        verb, _, text = step.partition("=")
        if verb == "set":
            world.revision = value_of(text)
        elif verb == "version":
            world.version += 1
        elif verb == "use":
            assert weights.revision() == value_of(text), f"step {number}"
        else:
            world.running = {"reset": False, "failed-reset": True}[verb]
            weights.caches_reset()


HISTORIES = {
    "old weights keep their name": "a use=a set=b use=a set=? use=a",
    "a late first answer": "? use=? set=a use=a",
    "no revision at the start": "none use=none reset use=? set=a use=a",
    "an update before any request": "a reset use=?",
    "named last": "a use=a reset version reset use=? set=b use=b",
    "named while paused": "a use=a reset version set=b use=b",
    "named first": "a use=a set=b use=a reset version reset use=b reset use=?",
    "named first, twice, while idle": "a set=b reset version set=c reset version use=c",
    "named last, twice, while idle": "a use=a reset set=b reset use=? set=c use=c",
    "two versions under one name": "a set=b reset version reset version use=?",
    "a rollback": "a reset set=b use=b reset set=a use=a",
    "unsetting names nothing": "a reset set=none use=? set=a use=?",
    "an unreadable setting names nothing": "a reset set=? use=? set=a use=?",
    "a name that may predate the reset": "a set=? reset set=b use=? use=? set=c use=c",
    "a reset before the first answer": "? reset set=a use=? use=?",
    "a version without a reset": "a use=a version use=? set=b use=? reset set=c use=c",
    "a version, then its reset": "a use=a set=b version reset use=b",
    "the GPU keeps old blocks": "a set=b failed-reset use=? set=c use=? reset set=d use=d",
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_which_revision_names_the_blocks(history):
    first, steps = history.split(maxsplit=1)
    world = World(value_of(first))
    play(Weights(world, world, fixed=False), world, steps)


def test_fixed_weights_keep_their_name_until_the_version_says_otherwise(caplog):
    world = World("a")
    steps = "use=a reset use=a set=b reset use=a reset version use=? set=c reset use=?"
    play(Weights(world, world, fixed=True), world, steps)
    assert "without fixed_weights" in caplog.text


def test_a_pinned_revision_ends_at_a_reset(caplog):
    world = World("a")
    with closing(Weights(Pinned("p"), world, fixed=False)) as weights:
        play(weights, world, "use=p reset use=? set=b use=?")
    assert "Restart the server" in caplog.text


@pytest.mark.parametrize("version", ["0.34.0", "0.37.0"])
def test_another_release_is_refused_by_name(tmp_path, root, version):
    package = tmp_path / f"vllm-{version}.dist-info"
    package.mkdir()
    (package / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    ended = subprocess.run(
        [sys.executable, "-c", "import tierfs.plugins.vllm"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{root}/client/python"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert ended.returncode
    assert f"supports vllm 0.35 and 0.36, not {version}" in ended.stderr
