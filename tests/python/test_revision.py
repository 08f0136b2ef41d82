"""The `revision` setting, from tierctl to the plug-ins' follower."""

import json
import shutil
from contextlib import closing

import pytest
import tierfs
from rig import RigError, frozen, wait_until
from tierfs.plugins._revision import UNKNOWN, RevisionFollower


def settings(mount, folder):
    return json.loads(mount.ctl("set", "--json", folder))["settings"]


def test_it_is_inherited_and_overridden(mount, folder, client):
    (folder / "sub").mkdir()
    assert client.revision() is None
    mount.ctl("set", folder, "revision=Step-7")
    assert (client.revision(), client.revision("sub")) == ("Step-7", "Step-7")
    mount.ctl("set", folder / "sub", "revision=none")
    assert (client.revision(), client.revision("sub")) == ("Step-7", None)
    assert settings(mount, folder / "sub")["revision"] == "none"
    mount.ctl("set", folder / "sub", "revision=inherit")
    assert client.revision("sub") == "Step-7"


@pytest.mark.parametrize(
    "text", ["a/../b", "%s%n\\x41", "\"'<&>", "class=local", "é" * 64], ids=range(5)
)
def test_text_stays_text(mount, folder, client, text):
    longest = ("upload=reused", "fsync=remote", "ttl=3000000000001ms", "consistency=close-to-open")
    mount.ctl("set", folder, "order=safe", *longest, f"revision={text}")
    mount.ctl("set", folder, "class=cache")
    assert client.revision() == settings(mount, folder)["revision"] == text
    assert f"revision={text} " in mount.ctl("set", folder)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "cannot be empty"),
        ("x" * 129, "at most 128 bytes"),
        ("x" * 500, "at most 128 bytes"),
        ("two words", "white space"),
        ("x class=local", "white space"),
        ("\x1b[2J", "control characters"),
        ("\udcff", "UTF-8"),
    ],
    ids=range(7),
)
def test_a_bad_one_changes_nothing(mount, folder, text, complaint):
    mount.ctl("set", folder, "revision=good")
    before = settings(mount, folder)
    with pytest.raises(RigError, match=complaint):
        mount.ctl("set", folder, "ttl=1h", f"revision={text}")
    assert settings(mount, folder) == before


def test_only_a_directory_has_one(client):
    client.put(["file"], [b"x"]).check()
    with pytest.raises(NotADirectoryError):
        client.revision("file")
    with pytest.raises(FileNotFoundError):
        client.revision("absent")


def test_another_node_follows_it(rig):
    first, second = (rig.mount(remote=True, prefix="followed") for _ in range(2))
    with closing(RevisionFollower(str(second.path))) as follower:
        assert follower.current() is None
        for revision in ("one", "two"):
            first.ctl("set", first.path, f"revision={revision}")
            wait_until(lambda wanted=revision: follower.current() == wanted, "the new revision")
        second.ctl("restart", second.path)
        wait_until(lambda: follower.refresh() == "two", "the next server's answer")


def test_a_node_that_has_not_seen_the_bucket_does_not_guess(rig):
    first = rig.mount(remote=True, prefix="unseen")
    first.ctl("set", first.path, "revision=one")
    first.sync()
    with rig.minio.down():
        cold = rig.mount("--remote", "s3://rig/unseen", "--endpoint", rig.minio.endpoint)
        with tierfs.Client(cold.path) as client, pytest.raises(BlockingIOError, match="bucket"):
            client.revision()
        follower = RevisionFollower(str(cold.path))
        assert follower.current() is UNKNOWN
    with closing(follower):
        wait_until(lambda: follower.current() is not UNKNOWN, "an answer", timeout=90)
        assert follower.current() == "one"


def test_it_is_unknown_while_the_daemon_is_silent(rig):
    mount = rig.mount("--set", "/ revision=one")
    with closing(RevisionFollower(str(mount.path))) as follower:
        assert follower.current() == "one"
        with frozen(mount.server_pid):
            wait_until(lambda: follower.current() is UNKNOWN, "the answer to grow old")
        wait_until(lambda: follower.current() == "one", "a new answer")


@pytest.mark.parametrize(("revision", "afterwards"), [("none", None), ("one", UNKNOWN)])
def test_a_removed_directory_takes_its_revision_along(mount, folder, revision, afterwards):
    mount.ctl("set", folder, f"revision={revision}")
    with closing(RevisionFollower(str(folder))) as follower:
        shutil.rmtree(folder)
        assert follower.refresh() is afterwards


def test_a_server_that_starts_during_an_outage_has_the_last_ones_revision(rig):
    mount = rig.mount(remote=True, prefix="remembered")
    mount.ctl("set", mount.path, "revision=one")
    with rig.minio.down():
        mount.ctl("restart", mount.path)
        with closing(RevisionFollower(str(mount.path))) as follower:
            wait_until(lambda: follower.current() == "one", "the revision")
