"""A server is slow to start, so the tests of a module share one rig, its mounts and its servers."""

import pytest
from rig import Rig, installs

pytest.register_assert_rewrite("harness")

from harness import DISTURBANCES, Mounts, cache_mount  # noqa: E402


@pytest.fixture(scope="session")
def models():
    """`.original` and `.changed`, the folders of SmolLM2-135M-Instruct."""
    return installs.models()


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def mounts(rig):
    return Mounts(cache_mount(rig), cache_mount(rig))


@pytest.fixture(params=DISTURBANCES, ids=lambda disturbance: disturbance.__name__)
def disturbance(request, rig):
    """Runs the test once for each: `with disturbance(mount): ...`."""
    return lambda mount: request.param(rig, mount)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds the logs of the servers and the mounts to a failure."""
    report = yield
    rig = getattr(item, "funcargs", {}).get("rig")
    if report.failed and rig:
        for server in rig.servers:
            report.sections.append((f"the server on port {server.port}", server.log_tail()))
        for mount in rig.mounts:
            report.sections.append((str(mount.path), mount.log.read_text(errors="replace")[-2000:]))
    return report
