import os
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TIERFS_BUILD", ROOT / "build")).resolve()
os.environ["TIERFS_LIBRARY"] = str(BUILD / "libtierfs.so")
sys.path[:0] = [str(ROOT / "client/python"), str(ROOT / "tools")]

import tierfs  # noqa: E402
from rig import Rig  # noqa: E402


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="session")
def mount(rig):
    return rig.mount(memory=128 << 20)


@pytest.fixture
def folder(mount):
    return Path(tempfile.mkdtemp(dir=mount.path))


@pytest.fixture
def client(folder):
    with tierfs.Client(folder) as client:
        yield client


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
