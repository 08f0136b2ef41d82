"""Checks that includes point one way. A module is a folder, and LAYERS gives their order."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Each layer's modules, lowest first. A module may include those before it.
LAYERS = {
    "util": ["util"],
    "backends": [
        "backends/memory",
        "backends/disk",
        "backends/curl",
        "backends/remote",
        "backends/dir",
        "backends/s3",
        "backends/cluster",
        "backends/peer",
        "backends",
    ],
    "cache": [
        "cache",
        "cache/core",
        "cache/policy",
        "cache/catalog",
        "cache/feed",
        "cache/node",
        "cache/traffic",
        "cache/space",
        "cache/data",
        "cache/loan",
        "cache/index",
        "cache/fleet",
        "cache/upload",
        "cache/namespace",
        "cache/admin",
        "cache/lifecycle",
    ],
    "fs": [
        "fs/options",
        "fs/keeper",
        "fs/fleet",
        "fs/fuse",
        "fs/metrics",
        "fs/service",
        "fs/socket",
        "fs",
    ],
    "client": ["client"],
    "tools": ["tools/tierctl"],
}

# What a layer may include of the others: one module, or with a slash, every module of a layer.
IMPORTS = {
    "util": [],
    "backends": ["util/"],
    "cache": ["backends/", "util/"],
    "fs": ["cache", "backends/", "util/"],
    "client": ["util/"],
    "tools": ["client/", "backends/", "util/"],
}


def why_refused(source: Path, header: Path) -> str | None:
    module, target = str(source.parent), str(header.parent)
    layer = source.parts[0]
    modules = LAYERS.get(layer, [])
    if module not in modules:
        return f"{module} is not listed in tools/check_includes.py"
    if target in (module, "."):
        return None
    if header.name == "private.h":
        return f"{header} is private to its folder"
    if target in modules[: modules.index(module)]:
        return None
    if target in IMPORTS[layer] or f"{header.parts[0]}/" in IMPORTS[layer]:
        return None
    return f"{module} may not include {header}"


def findings() -> Iterator[str]:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output([*listing, "*.[ch]", ":!tests"], cwd=ROOT, text=True)
    for source in map(Path, names.splitlines()):
        if not (ROOT / source).exists():
            continue
        for number, line in enumerate((ROOT / source).read_text().splitlines(), 1):
            include = re.match(r'#include "(.*)"', line)
            if include and (why := why_refused(source, Path(include[1]))):
                yield f"{source}:{number}: {why}"


if __name__ == "__main__":
    sys.exit("\n".join(findings()) or None)
