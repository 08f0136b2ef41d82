"""Lets the engines load without a GPU, and keeps them from reporting home."""

import importlib.abc
import importlib.machinery
import os
import sys
from contextlib import contextmanager
from unittest.mock import MagicMock

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LMCACHE_TRACK_USAGE="false",
    NIXL_TELEMETRY_ENABLE="n",
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_NO_USAGE_STATS="1",
)


class Hollow(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def covers(self, module):
        return module.partition(".")[0] in self.packages

    def find_spec(self, name, path, target=None):
        if self.covers(name):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="0.0.0")

    def exec_module(self, module):
        pass


@contextmanager
def stubbed(*packages):
    """Stands in for packages that an engine imports but its storage code never calls.

    The stubs go away afterwards, or torch and transformers would take them for the real thing.
    """
    finder = Hollow(packages)
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in list(filter(finder.covers, sys.modules)):
            del sys.modules[name]
