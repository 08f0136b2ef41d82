"""Inference servers and a model, each installed into build-tools/ when it is first asked for."""

import filecmp
import functools
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from .system import ROOT, RigError

TOOLS, SETUP = ROOT / "build-tools", ROOT / "tools/setup"


class Models(NamedTuple):
    """Folders in Hugging Face's layout. `folder.with_suffix(".gguf")` is llama.cpp's form."""

    original: Path
    changed: Path  # other K and V weights


def _install(*words: object) -> None:
    """Keeps the caller's proxies, unlike run(), since it downloads."""
    command = [str(word) for word in words]
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if subprocess.run(command, env=quiet, stdin=subprocess.DEVNULL, check=False).returncode:
        raise RigError(f"{' '.join(command)} failed")


@functools.cache
def python_with(packages: Path, name: str) -> Path:
    """The interpreter of build-tools/servers/NAME, which has the packages of a pinned list."""
    folder = TOOLS / "servers" / name
    _install(SETUP / "python-environment", TOOLS, folder, packages)
    return folder / "bin/python"


def models() -> Models:
    folder, recipe = TOOLS / "models", SETUP / "model.py"
    made_by = folder / "made-by"
    if not (made_by.exists() and filecmp.cmp(made_by, recipe, shallow=False)):
        _install(python_with(SETUP / "requirements-model.txt", "model"), recipe, folder)
        shutil.copy(recipe, made_by)
    return Models(folder / "original", folder / "changed")


def llama_server() -> Path:
    _install(SETUP / "conda-install", TOOLS / "llama", "llama.cpp=9222=cpu*")
    return TOOLS / "llama/bin/llama-server"
