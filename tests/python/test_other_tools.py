"""Modes, owners and mtimes, as s3fs, rclone and rsync see them."""

import os
import shutil
import stat
import subprocess

import pytest
from rig import Mount, run, wait_until
from rig.system import REGION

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
