"""The last release, built from the repository's history as a baseline."""

import os
import shutil
from pathlib import Path

from rig import RigError, Tierfs, program, run
from rig.system import ROOT

from .tables import Skip

REVISION = "6b1fd44"


def build_release() -> Path:
    """Returns the daemon, which stays in the build folder and has the environment's CFLAGS."""
    source = program(f"release-{REVISION}")
    if not source.exists():
        unpacking, archive = source.with_suffix(".new"), source.with_suffix(".tar")
        try:
            run("git", "-C", ROOT, "archive", "--output", archive, REVISION)
        except (RigError, FileNotFoundError) as error:
            raise Skip(f"it needs git, and a clone that has the commit {REVISION}") from error
        shutil.unpack_archive(archive, unpacking)
        archive.unlink()
        unpacking.rename(source)
    # The make that runs the benchmark passes its own variables and jobs on in MAKEFLAGS.
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    run("env", "MAKEFLAGS=", "make", jobs, "-C", source, "BUILD=build", "build/tierfs", timeout=900)
    return source / "build/tierfs"


class ReleasedTierfs(Tierfs):
    def __init__(self, daemon: Path, folder: Path, *options: object) -> None:
        super().__init__(folder, options)
        self.daemon = daemon

    def command(self) -> list[object]:
        return [self.daemon, *super().command()[1:]]
