"""The check that a plug-in makes of its engine, before it imports anything from it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib import metadata


class UnsupportedEngine(RuntimeError):
    """Not an ImportError, which engines take for a plug-in that is not installed."""


def require(package: str, supported: Sequence[str]) -> str:
    """The one of `supported` that is installed, or else raises UnsupportedEngine.

    "0.35" stands for every 0.35.x. Local builds and post-releases count as their release.
    """
    releases = f"tierfs supports {package} {' and '.join(supported)}"
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise UnsupportedEngine(f"{releases}, and {package} is not installed") from None
    for release in supported:
        if re.match(rf"{re.escape(release)}(?!\d)", installed):
            return release
    raise UnsupportedEngine(f"{releases}, not {installed}: install a supported release")
