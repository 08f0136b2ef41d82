"""Modes, owners and mtimes, as s3fs, rclone and rsync see them."""

import os
import shutil
import stat
import subprocess
import sys

import pytest
from rig import Mount, run, wait_until
from rig.system import REGION, RigError

NEEDED = ("minio", "s3fs", "rclone", "rsync")
MTIME = 1_600_000_000_123_456_789

pytestmark = pytest.mark.skipif(
    os.environ.get("CI") != "true" and (os.geteuid() != 0 or not all(map(shutil.which, NEEDED))),
    reason=f"needs root, {', '.join(NEEDED)}",
)


class S3fs(Mount):
    def __init__(self, rig, prefix):
        super().__init__(rig.new_folder("s3fs"))
        self.minio, self.prefix = rig.minio, prefix
        self.minio.request("PUT", f"{prefix}/")  # s3fs refuses a prefix that does not exist

    def command(self):
        options = f"url={self.minio.endpoint},endpoint={REGION},use_path_request_style"
        return ["s3fs", f"{self.minio.bucket}:/{self.prefix}", self.path, "-f", "-o", options]


def attributes(path):
    found = path.lstat()
    return stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, found.st_mtime_ns


def give(path, mode):
    os.chown(path, 1234, 5678)
    path.chmod(mode)
    os.utime(path, ns=(MTIME, MTIME))


def fill(folder):
    """Makes a small tree, and returns the attributes of its paths."""
    modes = {"d/private": 0o600, "d/run.sh": 0o755, "d": 0o751}
    (folder / "d").mkdir()
    for name, mode in modes.items():
        if name != "d":
            (folder / name).write_text(name)
        give(folder / name, mode)
    return {name: (mode, 1234, 5678, MTIME) for name, mode in modes.items()}


def stranger_reads(mount, name):
    done = subprocess.run(
        ["cat", name], cwd=mount.path, user=4321, group=4321, capture_output=True, check=False
    )
    return done.returncode == 0


def test_s3fs_and_tierfs_see_each_others(rig):
    mount = rig.mount(remote=True, prefix="s3fs")
    (mount.path / "ours").mkdir()
    expected = fill(mount.path / "ours")
    mount.sync()
    s3fs = rig.start(S3fs(rig, "s3fs"))
    assert {name: attributes(s3fs.path / "ours" / name) for name in expected} == expected

    (s3fs.path / "theirs").mkdir()
    fill(s3fs.path / "theirs")
    mount.ctl("refresh", mount.path)
    assert {name: attributes(mount.path / "theirs" / name) for name in expected} == expected

    # An object's date has whole seconds, so the change has to fall into a later one.
    def chmod_arrives():
        (s3fs.path / "theirs/d/run.sh").chmod(0o700)
        mount.ctl("refresh", mount.path)
        return attributes(mount.path / "theirs/d/run.sh")[0] == 0o700

    wait_until(chmod_arrives, "the new mode")


def test_a_file_that_s3fs_has_changed_is_not_taken_for_damaged(rig):
    mount = rig.mount(remote=True, prefix="changed")
    for name in ("appended", "overwritten"):
        (mount.path / name).write_text("ours")
    mount.sync()
    s3fs = rig.start(S3fs(rig, "changed"))
    for name, mode in (("appended", "a"), ("overwritten", "r+")):
        with (s3fs.path / name).open(mode) as file:
            file.write("s3fs")
    cold = rig.mount(remote=True, prefix="changed")
    assert (cold.path / "appended").read_text() == "ourss3fs"
    assert (cold.path / "overwritten").read_text() == "s3fs"


def test_tierfs_sees_rclones(rig, tmp_path):
    expected = fill(tmp_path)
    del expected["d"]
    run(
        *("rclone", "copy", "--metadata", tmp_path, f":s3:{rig.minio.bucket}/rclone"),
        *("--s3-provider=Minio", "--s3-env-auth", "--s3-endpoint", rig.minio.endpoint),
        *("--config", os.devnull),
    )
    mount = rig.mount(remote=True, prefix="rclone")
    assert {name: attributes(mount.path / name) for name in expected} == expected


def test_rsync_from_a_cold_node_copies_nothing_and_the_kernel_follows_a_chmod(rig, tmp_path):
    tmp_path.chmod(0o755)
    fill(tmp_path)
    (tmp_path / "link").symlink_to("d/run.sh")
    os.lchown(tmp_path / "link", 1234, 5678)
    first = rig.mount(remote=True, prefix="rsync")
    run("rsync", "-a", f"{tmp_path}/", first.path / "tree")
    first.sync()
    cold = rig.mount(remote=True, prefix="rsync")
    assert not stranger_reads(cold, "tree/d/private")
    assert run("rsync", "-ai", f"{cold.path}/tree/", tmp_path) == ""

    assert stranger_reads(cold, "tree/d/run.sh")
    (first.path / "tree/d/run.sh").chmod(0o700)
    first.sync()
    wait_until(lambda: not stranger_reads(cold, "tree/d/run.sh"), "the new mode", timeout=8)


def change_all_over(tree):
    """What users do to a tree that has been uploaded, on a node that may not know it well."""
    (tree / "d").rename(tree / "moved")
    (tree / "empty").mkdir(0o700)
    (tree / "moved/run.sh").rename(tree / "moved/start.sh")
    with (tree / "moved/private").open("a") as file:
        file.write("more")
    (tree / "link").rename(tree / "moved/link")
    (tree / "deep/er/file").unlink()
    os.truncate(tree / "deep/cut", 1)


@pytest.mark.parametrize("kind", ["bucket", "folder"])
def test_every_node_shows_a_tree_as_the_last_to_change_it_does(rig, tmp_path, kind):
    share = rig.new_folder("share")

    def node():
        if kind == "bucket":
            return rig.mount(remote=True, prefix="tree")
        return rig.mount("--remote", f"file://{share}")

    def differences(a, b):
        return run("rsync", "-ain", "--delete", f"{a.path}/tree/", b.path / "tree")

    def has_followed(a, b):
        try:
            return differences(a, b) == ""
        except RigError as error:
            if "vanished" not in str(error):
                raise
            return False  # a change has arrived while rsync was walking the tree

    fill(tmp_path)
    (tmp_path / "link").symlink_to("d/run.sh")
    (tmp_path / "deep/er").mkdir(parents=True)
    for name in ("deep/er/file", "deep/cut", "deep/er", "deep", ""):
        if not (tmp_path / name).exists():
            (tmp_path / name).write_text(name)
        give(tmp_path / name, 0o750)
    first = node()
    run("rsync", "-a", f"{tmp_path}/", first.path / "tree")
    first.sync()
    second = node()
    change_all_over(second.path / "tree")
    second.sync()
    assert differences(node(), second) == ""
    wait_until(lambda: has_followed(first, second), "the first node to follow", timeout=20)
    assert attributes(first.path / "tree/moved/private")[:3] == (0o600, 1234, 5678)


GET_AS_STRANGER = """
import os, sys, tierfs
tierfs.Client(".").close()
os.setgroups([]), os.setgid(4321), os.setuid(4321)
with tierfs.Client(".") as client:
    for key in sys.argv[1:]:
        try:
            print(client.get([key])[0].decode())
        except PermissionError:
            print("denied")
"""


def test_a_private_file_is_private_through_the_library_of_a_cold_node(rig, root):
    rig.folder.chmod(0o755)
    first = rig.mount("--set", "kv class=cache", remote=True, prefix="library")
    fill(first.path)
    for name in ("closed", "kv/closed"):
        (first.path / name).mkdir(0o700)
        (first.path / name / "file").write_text("secret")
    first.sync()
    cold = rig.mount("--set", "kv class=cache", remote=True, prefix="library")
    cold.folder.chmod(0o755)
    keys = ("d/private", "closed/file", "kv/closed/file", "d/run.sh")
    words = [sys.executable, "-c", GET_AS_STRANGER, *keys]
    environment = {**os.environ, "PYTHONPATH": str(root / "client/python")}
    got = subprocess.check_output(words, cwd=cold.path, env=environment, text=True)
    assert got.split() == ["denied", "denied", "denied", "d/run.sh"]
