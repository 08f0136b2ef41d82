"""The library and the package as users get them, running the examples of docs/client.md."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).resolve().parents[2] / "docs/client.md").read_text()


def examples(language):
    found = re.findall(rf"```{language}\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)
    assert len(found) == PAGE.count(f"```{language}\n") > 0
    return found


def run(*command, **settings):
    environment = {**os.environ, **{name: str(value) for name, value in settings.items()}}
    done = subprocess.run(command, env=environment, text=True, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(root, tmp_path_factory):
    """A folder with the package in it, from a wheel built from a copy of the sources."""
    work = tmp_path_factory.mktemp("pip")
    for name in ("client", "util"):
        shutil.copytree(root / name, work / "source" / name)
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy(root / name, work / "source")
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    run(*pip, "wheel", "--no-index", "--no-build-isolation", "-w", work, work / "source")
    (wheel,) = work.glob("tierfs-*-py3-none-linux_*.whl")
    run(*pip, "install", "--no-index", "--target", work / "site", wheel)
    return work / "site"


def test_the_package_is_whole_and_needs_only_libc(site, root):
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", site / "tierfs/libtierfs.so"))
    assert needed and all(re.match(r"libc\.|libpthread\.|ld-linux", name) for name in needed)
    source = root / "client/python"
    for file in [*source.glob("tierfs/**/*.py"), source / "tierfs/py.typed"]:
        assert (site / file.relative_to(source)).exists()
    script = "import sys, tierfs; print({'numpy', 'torch'} & sys.modules.keys())"
    assert run(sys.executable, "-c", script, PYTHONPATH=site) == "set()\n"


@pytest.mark.parametrize(
    ("code", "output"), examples("python"), ids=["bytes", "asyncio", "values", "weights"]
)
def test_python_examples(site, folder, code, output):
    if "import torch" in code:
        pytest.importorskip("torch")
    assert run(sys.executable, "-c", code, folder, PYTHONPATH=site, TIERFS_LIBRARY="") == output


def test_the_c_example_builds_against_an_installed_library(root, build, folder, tmp_path):
    prefix, program = tmp_path / "prefix", tmp_path / "example"
    # Told that the library is up to date, make rebuilds nothing, whatever flags built it.
    make = ["make", "-C", root, f"BUILD={build}", f"PREFIX={prefix}", "-o", build / "libtierfs.so"]
    run(*make, "install-client", MAKEFLAGS="")
    flags = run(
        "pkg-config", "--cflags", "--libs", "tierfs", PKG_CONFIG_PATH=prefix / "lib/pkgconfig"
    )
    ((code, output),) = examples("c")
    (tmp_path / "example.c").write_text(code)
    run("cc", "-std=c99", "-Wall", "-Werror", "-o", program, f"{program}.c", *flags.split())
    assert run(program, folder, LD_LIBRARY_PATH=prefix / "lib") == output

    header = (prefix / "include/tierfs.h").read_text()
    declared = set(re.findall(r"^\w.*\b(tierfs_\w+)\(", header, re.MULTILINE))
    symbols = run("nm", "-D", "--defined-only", prefix / "lib/libtierfs.so.1")
    assert set(re.findall(r" T (\w+)@@TIERFS_1", symbols)) == declared
    assert symbols.count(" T ") == len(declared)
    assert all(f".Fn {name} " in (root / "man/libtierfs.3").read_text() for name in declared)

    run(*make, "uninstall-client", MAKEFLAGS="")
    assert not [path for path in prefix.rglob("*") if not path.is_dir()]
