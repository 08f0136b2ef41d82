import array
import os

import numpy
import pytest
import tierfs
from tierfs import _values

ARRAYS = [
    numpy.arange(24, dtype=">i4").reshape(2, 3, 4),
    numpy.asfortranarray(numpy.arange(6.0).reshape(2, 3)),
    numpy.arange(10)[::-3],
    numpy.array(2.5, "float16"),
    numpy.empty((0, 3), "complex64"),
    numpy.array(["2020-01-01"], "datetime64[D]"),
    numpy.array(["é", "text"]),
    numpy.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "f8", (2,))]),
]


@pytest.fixture
def store(client):
    return tierfs.Store(client)


def test_bytes_are_plain_files(store, folder):
    (folder / "written").write_bytes(b"by hand")
    store.put_many(["a", "b", "c"], [bytearray(b"plain"), array.array("H", [257]), b""])

    assert (folder / "a").read_bytes() == b"plain"
    assert store.get_many(["written", "b", "c", "absent"]) == [b"by hand", b"\1\1", b"", None]
    store.remove(["a", "absent"])
    assert "a" not in store and "b" in store


def test_bytes_that_look_like_a_value_stay_bytes(store, folder):
    store.put("array", numpy.arange(3))
    disguised = (folder / "array").read_bytes()
    store.put("bytes", disguised)
    assert store.get("bytes") == disguised


@pytest.mark.parametrize("value", ARRAYS, ids=lambda value: str(value.dtype))
def test_arrays_keep_dtype_and_shape(store, value):
    store.put("a", value)
    got = store.get("a")
    assert (got.dtype, got.shape, got.tobytes()) == (value.dtype, value.shape, value.tobytes())
    assert got.flags.writeable


def test_the_format_is_pinned(store, folder):
    text = b'{"kind": "array", "dtype": "\'<u2\'", "shape": [2]}'.ljust(112)
    stored = b"\x93TIERFS\n\1\0\0\0\x70\0\0\0" + text + b"\1\0\2\0"
    store.put("a", numpy.array([1, 2], "<u2"))
    assert (folder / "a").read_bytes() == stored


@pytest.mark.parametrize(
    "value", [{"a": 1}, "text", numpy.float32(1), numpy.array([None]), numpy.ma.array([1])]
)
def test_pickle_takes_consent_on_both_sides(store, client, value):
    trusting = tierfs.Store(client, allow_pickle=True)
    with pytest.raises(TypeError, match="allow_pickle"):
        store.put_many(["first", "value"], [b"", value])
    assert "first" not in store

    trusting.put("value", value)
    assert type(trusting.get("value")) is type(value) and trusting.get("value") == value
    with pytest.raises(ValueError, match="allow_pickle"):
        store.get("value")


@pytest.mark.parametrize(
    "stored",
    [
        _values.MAGIC,
        _values.MAGIC + b"\2\0\0\0\0\0\0\0",
        _values.tag("bytes")[:-1],
        _values.tag("novel"),
        _values.tag("array"),
        _values.tag("array", dtype="'|O'", shape=[1]) + bytes(8),
        _values.tag("array", dtype="'<f8'", shape=[1 << 40]) + bytes(8),
        _values.tag("array", dtype="'<f8'", shape=[-1, -1]) + bytes(8),
        _values.tag("array", dtype="open('x')", shape=[]),
        _values.tag("array", dtype="()", shape=[]),
    ],
    ids=range(10),
)
def test_a_damaged_value_is_named(store, folder, stored):
    (folder / "bad").write_bytes(stored)
    with pytest.raises(ValueError, match="cannot read 'bad'"):
        store.get("bad")


def test_many_values(store):
    values = [os.urandom(size) for size in range(300)]
    keys = [f"k{size}" for size in range(300)]
    store.put_many(keys, values)
    assert store.get_many(keys) == values


def test_tensors_keep_dtype_and_shape(store, torch):
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = [
        grid.bfloat16(),
        grid.to(torch.float8_e4m3fn),
        grid.T,
        grid[1:, 2:3],
        grid > 5,
        torch.complex(grid, grid).conj(),
        torch.nn.Parameter(grid),
        torch.tensor(7),
        torch.empty(0, 2),
    ]
    keys = [str(index) for index in range(len(tensors))]
    store.put_many(keys, tensors)
    for got, tensor in zip(store.get_many(keys), tensors):
        assert (got.dtype, got.shape, got.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())
    with pytest.raises(TypeError, match="allow_pickle"):
        store.put("sparse", grid.to_sparse())
