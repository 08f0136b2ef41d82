"""How a `Store` writes values. docs/client.md describes the format, which never changes meaning.

Bytes are stored as they are. Anything else, and bytes that begin like a tag, follows a tag.
"""

from __future__ import annotations

import ast
import contextlib
import ctypes
import importlib
import json
import math
import pickle
import struct
import sys
from collections.abc import Iterable
from typing import Any

from tierfs import _staging
from tierfs._buffers import Buffer, address_of, is_tensor

MAGIC = b"\x93TIERFS\n"
VERSION = 1
_PREFIX = struct.Struct("<8sII")  # magic, version, length of the description
_ALIGNMENT = 64
_MAX_DESCRIPTION = 1 << 20
_PICKLE_PROTOCOL = 5


def tag(kind: str, **details: object) -> bytes:
    text = json.dumps({"kind": kind, **details}).encode()
    text += b" " * (-(_PREFIX.size + len(text)) % _ALIGNMENT)
    if len(text) > _MAX_DESCRIPTION:
        raise ValueError("the value's dtype takes over 1 MiB to describe: store its fields apart")
    return _PREFIX.pack(MAGIC, VERSION, len(text)) + text


def is_tagged(data: memoryview) -> bool:
    return data[: len(MAGIC)] == MAGIC


def move(target: Buffer, source: Buffer) -> None:
    """Copies between buffers of one length, without the GIL."""
    keep: list[object] = []
    to, length = address_of(target, True, keep)
    origin, available = address_of(source, False, keep)
    if length != available:
        raise ValueError(f"{available} bytes where {length} were expected")
    ctypes.memmove(to, origin, length)


def array_bytes(array: Any) -> Any:
    """A contiguous array as a flat one of bytes, which every dtype can export."""
    return array.reshape(-1).view("uint8") if array.nbytes else bytearray()


def _is_plain_tensor(value: Any) -> bool:
    if not is_tensor(value):
        return False
    strided = value.layout == sys.modules["torch"].strided
    return strided and not (value.is_quantized or value.is_nested or value.is_meta)


def _encode_array(numpy: Any, array: Any) -> tuple[bytes, Buffer] | None:
    if type(array) not in (numpy.ndarray, numpy.memmap) or array.dtype.hasobject:
        return None
    description = numpy.lib.format.dtype_to_descr(array.dtype)
    with contextlib.suppress(TypeError):  # the dtypes of other packages cannot be described
        if numpy.lib.format.descr_to_dtype(description) == array.dtype:
            header = tag("array", dtype=repr(description), shape=array.shape)
            return header, array_bytes(numpy.ascontiguousarray(array))
    return None


def _encode_buffer(value: Any) -> tuple[bytes, Buffer] | None:
    try:
        view = memoryview(value)
    except TypeError:
        return None
    flat = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
    return tag("bytes") if is_tagged(flat) else b"", flat


def encode(value: Any, allow_pickle: bool) -> tuple[bytes, Buffer]:
    """The tag, which may be empty, and the payload, which may be a tensor on a device."""
    numpy = sys.modules.get("numpy")
    if _is_plain_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        dense = value.detach().resolve_conj().resolve_neg().contiguous()
        return tag("tensor", dtype=dtype, shape=list(value.shape)), dense
    if numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic)):
        encoded = _encode_array(numpy, value)
    else:
        encoded = _encode_buffer(value)
    if encoded is not None:
        return encoded
    if not allow_pickle:
        raise TypeError(
            f"cannot store this {type(value).__name__}: give bytes, a plain array or a dense "
            "tensor, or pass allow_pickle=True"
        )
    return tag("pickle"), pickle.dumps(value, _PICKLE_PROTOCOL)


def checked_shape(shape: Iterable[Any], item_size: int, length: int) -> tuple[int, ...]:
    """Refuses a shape that does not match the bytes, before anything is allocated for it."""
    sizes = tuple(shape)
    if len(sizes) > 64 or not all(type(size) is int and 0 <= size < 1 << 63 for size in sizes):
        raise ValueError("its shape is not a list of sizes")
    if math.prod(sizes) * item_size != length:
        raise ValueError(f"its shape {list(sizes)} does not match its {length} bytes")
    return sizes


def _decode_array(details: Any, payload: memoryview) -> Any:
    numpy = importlib.import_module("numpy")
    dtype = numpy.lib.format.descr_to_dtype(ast.literal_eval(details["dtype"]))
    if dtype.hasobject:
        raise ValueError("its dtype holds pointers")
    array = numpy.empty(checked_shape(details["shape"], dtype.itemsize, len(payload)), dtype)
    move(array_bytes(array), payload)
    return array


class Decoder:
    """Turns files into values. Tensors on a device are complete once it has been closed."""

    def __init__(self, allow_pickle: bool, device: Any = None) -> None:
        self._allow_pickle, self._device = allow_pickle, device
        self._borrowed = contextlib.ExitStack()
        self._staging: _staging.Staging | None = None

    def close(self) -> None:
        self._borrowed.close()

    def _decode_tensor(self, details: Any, payload: memoryview) -> Any:
        torch = importlib.import_module("torch")
        dtype = vars(torch).get(details["dtype"])
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"this torch has no dtype {details['dtype']!r}")
        shape = checked_shape(details["shape"], dtype.itemsize, len(payload))
        tensor = torch.empty(shape, dtype=dtype, device=self._device or "cpu")
        if not _staging.is_on_device(tensor):
            move(tensor, payload)
            return tensor
        if self._staging is None:
            self._staging = self._borrowed.enter_context(_staging.borrow(tensor.device))
        self._staging.to_device(tensor, lambda at, host: move(host, payload[at : at + len(host)]))
        return tensor

    def _decode_tagged(self, data: memoryview) -> Any:
        _, version, length = _PREFIX.unpack_from(data)
        if version != VERSION:
            raise ValueError(f"it has format {version}: upgrade the tierfs package")
        if length > min(_MAX_DESCRIPTION, len(data) - _PREFIX.size):
            raise ValueError("its tag is cut short")
        details = json.loads(bytes(data[_PREFIX.size : _PREFIX.size + length]))
        kind, payload = details["kind"], data[_PREFIX.size + length :]
        if kind == "bytes":
            return bytes(payload)
        if kind == "array":
            return _decode_array(details, payload)
        if kind == "tensor":
            return self._decode_tensor(details, payload)
        if kind != "pickle":
            raise ValueError(f"it is of the kind {kind!r}: upgrade the tierfs package")
        if not self._allow_pickle:
            raise ValueError("it is a pickle: if you trust its writer, pass allow_pickle=True")
        return pickle.loads(payload)

    def decode(self, key: object, data: memoryview) -> Any:
        if not is_tagged(data):
            return bytes(data)
        try:
            return self._decode_tagged(data)
        except (ValueError, pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"cannot read {key!r}: {error}") from error
        except (struct.error, LookupError, TypeError, SyntaxError, RecursionError) as error:
            raise ValueError(f"cannot read {key!r}: it is damaged ({error!r})") from error
