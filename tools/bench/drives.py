"""Drives of a known speed: loop devices, throttled for the processes of a cgroup of their own."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rig import Rig, Tierfs, run, wait_until

from .tables import Skip

CGROUPS = Path("/sys/fs/cgroup")


def parent_cgroup() -> Path:
    """Where a new cgroup can throttle I/O with no change to the machine's own."""
    if (CGROUPS / "blkio/blkio.throttle.read_bps_device").exists():
        return CGROUPS / "blkio"
    controllers = CGROUPS / "cgroup.subtree_control"
    if controllers.exists() and "io" in controllers.read_text().split():
        return CGROUPS
    raise Skip("neither the blkio nor the io controller of cgroups is on")


class Throttle:
    """A cgroup whose processes read and write each drive at no more than `rate` bytes a second."""

    def __init__(self, rig: Rig, rate: int) -> None:
        self.rig, self.rate = rig, rate
        self.cgroup = parent_cgroup() / rig.folder.name
        self.cleanup = ExitStack()

    def add_drive(self, size: int) -> Path:
        """Returns where its empty ext4 is mounted."""
        folder = self.rig.new_folder("drive")
        image = folder.with_suffix(".image")
        run("fallocate", "--length", size, image)
        run("mkfs.ext4", "-q", "-b", 4096, "-E", "nodiscard,lazy_itable_init=0", image)
        self.cleanup.callback(image.unlink)
        # A device that mount(8) sets up goes away with its last user.
        run("mount", "-o", "loop", image, folder)
        self.cleanup.callback(run, "umount", "--lazy", folder)
        number = folder.stat().st_dev
        device = f"{os.major(number)}:{os.minor(number)}"
        if (self.cgroup / "io.max").exists():
            (self.cgroup / "io.max").write_text(f"{device} rbps={self.rate} wbps={self.rate}")
        else:
            for direction in ("read", "write"):
                limit = self.cgroup / f"blkio.throttle.{direction}_bps_device"
                limit.write_text(f"{device} {self.rate}")
        return folder


class ThrottledTierfs(Tierfs):
    """The first drive has the catalog too."""

    def __init__(self, throttle: Throttle, drives: Sequence[Path], *options: object) -> None:
        extra = [word for drive in drives[1:] for word in ("--extra-disk", drive / "data")]
        super().__init__(throttle.rig.new_folder("tierfs"), [*options, *extra])
        self.state, self.cgroup = drives[0] / "data", throttle.cgroup
        for drive in drives:
            (drive / "data").mkdir()

    def command(self) -> list[object]:
        join = 'echo $$ >"$0" && exec "$@"'
        return ["sh", "-c", join, self.cgroup / "cgroup.procs", *super().command()]


@contextmanager
def throttled_mount(
    rig: Rig, count: int, size: int, rate: int, *options: object
) -> Iterator[Tierfs]:
    """tierfs on `count` new drives of `size` bytes."""
    throttle = Throttle(rig, rate)
    members = throttle.cgroup / "cgroup.procs"
    with throttle.cleanup as cleanup:
        throttle.cgroup.mkdir()
        cleanup.callback(throttle.cgroup.rmdir)
        cleanup.callback(wait_until, lambda: not members.read_text(), "the cgroup to empty")
        drives = [throttle.add_drive(size) for _ in range(count)]
        mount = rig.start(ThrottledTierfs(throttle, drives, *options))
        cleanup.callback(rig.discard, mount)
        yield mount
