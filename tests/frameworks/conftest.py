import threading

import drive_nixl  # noqa: F401 - NIXL's wheel crashes if it is loaded after this build of torch
import pytest
from rig import MIB, Rig

WATCHDOG_SECONDS = 300


@pytest.fixture
def rig():
    def free_hung_calls():
        for mount in rig.mounts:
            mount.process.kill()

    with Rig() as rig:
        watchdog = threading.Timer(WATCHDOG_SECONDS, free_hung_calls)
        watchdog.start()
        yield rig
        hung = watchdog.finished.is_set()
        watchdog.cancel()
    assert not hung, "the test hung until its daemons were killed"


@pytest.fixture
def mount(rig):
    return rig.mount("--class", "cache", memory=256 * MIB)
