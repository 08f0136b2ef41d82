"""libtierfs through ctypes, which releases the GIL for each call. Mirrors tierfs.h."""

from __future__ import annotations

import ctypes
import enum
import functools
import math
import os
from pathlib import Path

FOREVER = -1
REVISION_SIZE = 129
_LONGEST_MS = 1 << 42


class Op(enum.IntEnum):
    EXISTS = 0
    LOCATE = 1
    GET = 2
    READ = 3
    PUT = 4
    REMOVE = 5
    ALLOCATE = 6
    WRITE = 7
    FLUSH = 8
    WARM = 9
    PIN = 10
    UNPIN = 11
    EVICT = 12
    SYNC = 13
    REFRESH = 14


class Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_uint32),
        ("copy_threads", ctypes.c_uint32),
        ("timeout_ms", ctypes.c_int64),
        ("reconnect_ms", ctypes.c_int64),
    )


_POINTER, _SIZE, _INT, _MS = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
_SIGNATURES = {
    "connect": (_INT, (ctypes.c_char_p, _POINTER, _POINTER)),
    "disconnect": (None, (_POINTER,)),
    "get_limits": (_INT, (_POINTER, _POINTER, _SIZE)),
    "get_revision": (_INT, (_POINTER, _POINTER, _POINTER, _SIZE)),
    "error": (ctypes.c_char_p, ()),
    "run": (_INT, (_POINTER, _INT, _POINTER, _SIZE, _MS)),
    "submit": (_INT, (_POINTER, _INT, _POINTER, _SIZE, _MS, _POINTER)),
    "poll": (_INT, (_POINTER, _MS)),
    "wait": (_INT, (_POINTER, _MS)),
    "view": (_INT, (_POINTER, _POINTER, _SIZE)),
    "reserve": (_INT, (_POINTER, _POINTER, _SIZE)),
    "commit": (_INT, (_POINTER, _POINTER, _SIZE)),
    "path": (ctypes.c_char_p, (_POINTER,)),
    "release": (None, (_POINTER, _POINTER, _SIZE)),
}


@functools.cache
def library() -> ctypes.CDLL:
    """The library that TIERFS_LIBRARY names, or the package's own, or the system's."""
    bundled = Path(__file__).with_name("libtierfs.so")
    name = os.environ.get("TIERFS_LIBRARY") or (bundled if bundled.exists() else "libtierfs.so.1")
    try:
        loaded = ctypes.CDLL(str(name))
        for function, (result, arguments) in _SIGNATURES.items():
            symbol = getattr(loaded, f"tierfs_{function}")
            symbol.restype, symbol.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"cannot load libtierfs ({error}): install this package with pip, "
            "or set TIERFS_LIBRARY to the path of this release's libtierfs.so"
        ) from None
    return loaded


def milliseconds(seconds: float | None) -> int:
    if seconds is None:
        return FOREVER
    if not seconds >= 0:
        raise ValueError(f"a timeout is a number of seconds from 0 up, or None, not {seconds!r}")
    return math.ceil(min(seconds * 1000, _LONGEST_MS))


def last_error() -> str:
    message: bytes = library().tierfs_error()
    return message.decode(errors="replace")


def check(result: int) -> None:
    if result < 0:
        raise OSError(-result, last_error() or os.strerror(-result))


class Connection:
    """Owns a `struct tierfs`. Calls and jobs hold a reference, so none can outlive it."""

    def __init__(self, path: bytes, options: Options) -> None:
        self.pointer = ctypes.c_void_p()
        self.library = library()
        check(self.library.tierfs_connect(path, ctypes.byref(options), ctypes.byref(self.pointer)))

    def __del__(self) -> None:
        if self.pointer:
            self.library.tierfs_disconnect(self.pointer)
