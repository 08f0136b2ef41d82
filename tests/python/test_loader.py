import json
import os
import threading

import numpy
import pytest
import tierfs
from tierfs import loader


def write_shard(path, header, payload):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + payload)


def floats(begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": [(end - begin) // 4], "data_offsets": [begin, end]}


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(loader, "_STRETCH", 50_000)


def test_chunks_go_to_their_destinations(folder, mount):
    content = os.urandom(1 << 20)
    (folder / "file").write_bytes(content)
    mount.evict("disk", folder)
    small, large = bytearray(5), numpy.zeros(700_000, "u1")
    load = tierfs.load_chunks(folder / "file", [(900_000, 4, small), (3, 700_000, large)])

    assert load.wait() == {} and load.done()
    assert small == content[900_000:900_004] + b"\0"
    assert large.tobytes() == content[3:700_003]


@pytest.mark.parametrize("chunk", [(8, 3), (-1, 1), (2, -1), (0, 5)])
def test_a_chunk_that_does_not_fit_stops_all(folder, chunk):
    (folder / "file").write_bytes(b"0123456789")
    good = bytearray(1)
    with pytest.raises(ValueError, match="bytes"):
        tierfs.load_chunks(folder / "file", [(0, 1, good), (*chunk, bytearray(4))])
    assert good == b"\0"


def test_a_folder_loads_by_its_index_and_through_links(folder):
    values = numpy.arange(40_000, dtype="<f4")
    header = {"__metadata__": {}, "b": floats(8, 160_000), "a": floats(0, 8), "e": floats(8, 8)}
    write_shard(folder / "blob", header, values.tobytes())
    (folder / "one.safetensors").symlink_to("blob")
    write_shard(folder / "two.safetensors", {"c": floats(0, 4, "I32")}, b"\5\0\0\0")
    write_shard(folder / "unused.safetensors", {"a": floats(0, 4)}, bytes(4))
    with pytest.raises(ValueError, match="'a' is in two files"):
        tierfs.load_model(folder, framework="numpy").wait()

    index = {"weight_map": {"a": "one.safetensors", "c": "two.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    load = tierfs.load_model(folder, framework="numpy")
    tensors = load.wait()
    assert {name: array.tolist() for name, array in tensors.items()} == {
        "a": [0, 1],
        "b": values[2:].tolist(),
        "c": [5],
        "e": [],
    }
    load.unload()
    assert not tensors
    with pytest.raises(ValueError, match="unloaded"):
        load.wait()


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": floats(0, 12)},
        {"a": floats(-4, 4)},
        {"a": floats(0, 8), "b": floats(4, 8)},
        {"a": floats(0, 8, "F128")},
        {"a": {**floats(0, 8), "shape": [1 << 50]}},
    ],
)
def test_a_damaged_shard_is_named(folder, header):
    write_shard(folder / "bad.safetensors", header, bytes(8))
    with pytest.raises(ValueError, match=r"bad\.safetensors is not a whole"):
        tierfs.load_model(folder, framework="numpy").wait()


def test_a_folder_without_shards_is_refused(folder):
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors"):
        tierfs.load_model(folder, framework="numpy")


def test_a_file_that_is_replaced_meanwhile_fails_the_load(folder, client, monkeypatch):
    go, read = threading.Event(), loader._Source.read
    monkeypatch.setattr(loader._Source, "read", lambda *arguments: (go.wait(), read(*arguments)))
    client.put(["file"], [b"old"]).check()
    load = tierfs.load_chunks(folder / "file", [(0, 3, bytearray(3))])
    try:
        with pytest.raises(TimeoutError):
            load.wait(0)
        client.put(["file"], [b"new"]).check()
    finally:
        go.set()
    with pytest.raises(OSError, match="changed while"):
        load.wait()


def test_what_safetensors_saved_loads_as_tensors(folder, torch):
    saved = {
        "bf16": torch.randn(300, 300).bfloat16(),
        "flags": torch.tensor([True, False]),
        "scalar": torch.tensor(3),
    }
    pytest.importorskip("safetensors.torch").save_file(saved, folder / "model.safetensors")
    loaded = tierfs.load_model(folder).wait()

    assert loaded.keys() == saved.keys()
    for name, tensor in saved.items():
        assert loaded[name].dtype == tensor.dtype and torch.equal(loaded[name], tensor)
    with pytest.raises(ValueError, match="bfloat16"):
        tierfs.load_model(folder, framework="numpy").wait()
