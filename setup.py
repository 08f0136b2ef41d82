"""Builds libtierfs into the Python package. It takes a C compiler, and needs only libc."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

VERSION = re.findall(r"^VERSION := (\S+)", Path("Makefile").read_text(), re.MULTILINE)[0]
UTILITIES = ("clock", "locate", "problem", "text", "thread", "wire")


class BuildLibrary(build_ext):
    """ctypes loads it, so it is a plain library and not an extension module."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


LIBRARY = Extension(
    "tierfs.libtierfs",
    sources=[*sorted(glob.glob("client/*.c")), *(f"util/{name}.c" for name in UTILITIES)],
    depends=[*glob.glob("client/*.h"), *glob.glob("util/*.h"), "client/libtierfs.map", "Makefile"],
    include_dirs=["."],
    define_macros=[
        ("_GNU_SOURCE", None),
        ("_FILE_OFFSET_BITS", "64"),
        ("TIERFS_VERSION", f'"{VERSION}"'),
    ],
    extra_compile_args=["-std=c17", "-O2", "-pthread", "-fstack-protector-strong"],
    extra_link_args=["-pthread", "-Wl,--version-script,client/libtierfs.map,-z,defs,-z,nodelete"],
)

setup(
    version=VERSION,
    ext_modules=[LIBRARY],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
)
