"""What a folder of safetensors files holds, and where."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from tierfs._values import checked_shape

_INDEX_SUFFIX = ".safetensors.index.json"
_MAX_HEADER = 100_000_000  # the format's own limit
# The name that torch and numpy give each dtype, and its size.
_DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "U16": ("uint16", 2),
    "I16": ("int16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "U32": ("uint32", 4),
    "I32": ("int32", 4),
    "F32": ("float32", 4),
    "U64": ("uint64", 8),
    "I64": ("int64", 8),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
}


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file
    size: int


def find_shards(folder: Path) -> list[Path]:
    """Those that the folder's index names, if it has one, or else all. A file is its own shard."""
    if folder.is_file():
        return [folder]
    files = sorted(folder.iterdir())
    indexes = [file for file in files if file.name.endswith(_INDEX_SUFFIX)]
    if len(indexes) == 1:
        try:
            names = set(json.loads(indexes[0].read_bytes())["weight_map"].values())
            shards = [folder / name for name in sorted(names)]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{indexes[0]} is not an index of shards: {error!r}") from None
    else:
        shards = [file for file in files if file.suffix == ".safetensors"]
    if not shards:
        raise FileNotFoundError(f"{folder} holds no .safetensors file")
    return shards


def _entry(name: str, details: Any, start: int) -> Entry:
    if details["dtype"] not in _DTYPES:
        raise ValueError(f"{name!r} has the unknown dtype {details['dtype']!r}")
    dtype, item_size = _DTYPES[details["dtype"]]
    begin, end = details["data_offsets"]
    if type(begin) is not int or type(end) is not int:
        raise ValueError(f"the offsets of {name!r} are not whole numbers")
    shape = checked_shape(details["shape"], item_size, end - begin)
    return Entry(name, dtype, shape, start + begin, end - begin)


def _parse(header: bytes, start: int, file_size: int) -> list[Entry]:
    described = json.loads(header).items()
    entries = [_entry(name, what, start) for name, what in described if name != "__metadata__"]
    entries.sort(key=lambda entry: (entry.offset, entry.size))
    # Overlaps would let a small file ask for any amount of memory.
    for entry in entries:
        if entry.offset < start or entry.offset + entry.size > file_size:
            raise ValueError(f"{entry.name!r} overlaps another tensor or passes the file's end")
        start = entry.offset + entry.size
    return entries


def read_entries(path: Path) -> list[Entry]:
    """The file's tensors, in the order in which it holds them."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(_MAX_HEADER, file_size - 8):
            raise ValueError(f"{path} is not a whole safetensors file: its header does not fit")
        header = file.read(length)
    try:
        return _parse(header, 8 + length, file_size)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
