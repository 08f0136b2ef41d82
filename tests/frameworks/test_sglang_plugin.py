"""The SGLang plug-in outside a server: its revision, and the checks that it makes at the start."""

import runpy
from contextlib import closing
from importlib import metadata

import drive_sglang
import pytest
from blocks import hits
from tierfs.plugins import sglang
from tierfs.plugins._versions import UnsupportedEngine

CHAIN = range(4)


def test_without_a_server_the_revision_is_followed_at_once(mount):
    with closing(drive_sglang.Plugin(mount.path)) as backend:
        backend.store(CHAIN)
        mount.ctl("set", mount.path, "revision=2")
        assert hits(CHAIN, backend.load(CHAIN)) == 0
        backend.store(CHAIN[:2])
        mount.ctl("set", mount.path, "revision=none")
        assert hits(CHAIN, backend.load(CHAIN)) == len(CHAIN)
    mount.ctl("set", mount.path, "revision=3")
    with closing(drive_sglang.Plugin(mount.path, {"revision": "2"})) as pinned:
        assert hits(CHAIN, pinned.load(CHAIN)) == 2


@pytest.mark.parametrize("release", ["0.5.22", "1.0.2"])
def test_another_release_is_refused_by_name(monkeypatch, release):
    monkeypatch.setattr(metadata, "version", lambda _: release)
    with pytest.raises(UnsupportedEngine, match=f"sglang 1.0.1 and 0.5.23, not {release}"):
        runpy.run_path(sglang.__file__)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_kv_events": "no"}, "true or false"),
        ({"enable_kv_events": True, "interface_v1": 0}, "interface_v1"),
    ],
)
def test_events_that_cannot_work_stop_the_start(mount, options, cause):
    with pytest.raises(ValueError, match=cause):
        drive_sglang.Plugin(mount.path, options)
