import drive_nixl  # noqa: F401 - NIXL's wheel crashes if it is loaded after this build of torch
import pytest
from rig import Rig


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture
def mount(rig):
    return rig.mount("--class", "cache", memory=256 << 20)
