"""The addresses of Python's buffers."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Union


class Address(NamedTuple):
    """Raw host memory. The caller keeps it alive for as long as a call or a job uses it."""

    pointer: int
    length: int


#: Anything contiguous with the buffer protocol, a contiguous CPU tensor, or an `Address`.
Buffer = Any
#: One buffer, or a list of them that stand for one run of bytes.
Buffers = Union[Buffer, Sequence[Buffer]]


class _PyBuffer(ctypes.Structure):
    _fields_ = (
        ("buf", ctypes.c_void_p),
        ("obj", ctypes.c_void_p),
        ("len", ctypes.c_ssize_t),
        ("rest", ctypes.c_void_p * 8),
    )


_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))
_NO_BYTES = ctypes.c_char * 0


def is_tensor(value: object) -> bool:
    """Never imports torch: whoever has a tensor has done so."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _tensor_address(tensor: Any) -> tuple[int, int]:
    if tensor.device.type != "cpu":
        raise ValueError(f"a buffer must be in host memory, not on {tensor.device}: use a Store")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise ValueError("a tensor must be contiguous to serve as a buffer: call contiguous()")
    return tensor.data_ptr(), tensor.numel() * tensor.element_size()


def address_of(buffer: Buffer, writable: bool, keep: list[object]) -> tuple[int, int]:
    """The pointer and the length, which hold for as long as `keep` is not emptied."""
    if isinstance(buffer, Address):
        return buffer
    if is_tensor(buffer):
        keep.append(buffer.untyped_storage())
        return _tensor_address(buffer)
    view = memoryview(buffer)  # while it lives, the buffer can be neither resized nor closed
    if not view.c_contiguous:
        raise ValueError("a buffer must be contiguous, in C order: copy it first")
    keep.append(view)
    if not view.readonly:
        return ctypes.addressof(_NO_BYTES.from_buffer(view)), view.nbytes
    if writable:
        raise TypeError(f"cannot read into a read-only {type(buffer).__name__}: use a bytearray")
    exported = _PyBuffer()
    _get_buffer(view, ctypes.addressof(exported), 0)
    pointer = exported.buf or 0
    _release_buffer(ctypes.addressof(exported))
    return pointer, view.nbytes
