"""The way to and from a device, with host tensors standing in for the device's."""

import threading

import pytest
import tierfs
from tierfs import _staging


class SlowDevice:
    """Copies only when it is waited for, so a buffer that is reused too soon gives wrong bytes."""

    def __init__(self):
        self.running = self.most_running = 0
        self.buffers = set()

    def start_copy(self, target, source, device):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        for side in (target, source):
            if side.untyped_storage().nbytes() == _staging.BUFFER_SIZE:
                self.buffers.add(side.data_ptr())

        def wait():
            target.copy_(source)
            self.running -= 1

        return wait


@pytest.fixture
def device(monkeypatch, torch):
    device = SlowDevice()
    monkeypatch.setattr(_staging, "is_on_device", lambda tensor: True)
    monkeypatch.setattr(_staging, "start_copy", device.start_copy)
    monkeypatch.setattr(_staging, "BUFFER_SIZE", 1001)
    monkeypatch.setattr(_staging, "_spare", {True: [], False: []})
    yield device
    assert (device.running, device.most_running, len(device.buffers)) == (0, 2, 2)


def test_the_store_overlaps_copies_in_two_reused_buffers(client, device, torch):
    store = tierfs.Store(client)
    tensors = [torch.randn(70, 100).bfloat16(), torch.tensor(1.5), torch.empty(0), torch.randn(999)]
    store.put_many(list("abcd"), tensors)
    assert all(map(torch.equal, store.get_many(list("abcd"), device="cpu"), tensors))


def test_the_loader_does_too(folder, device, torch):
    content = torch.randint(256, (9000,), dtype=torch.uint8)
    (folder / "file").write_bytes(content.numpy().tobytes())
    first, second = torch.zeros(2000, dtype=torch.int16), torch.zeros(3000, dtype=torch.uint8)
    tierfs.load_chunks(folder / "file", [(5000, 4000, first), (7, 2999, second)]).wait()

    assert torch.equal(first.view(torch.uint8), content[5000:])
    assert torch.equal(second[:-1], content[7:3006]) and second[-1] == 0


@pytest.mark.parametrize("mode", ["inference", "default device"])
def test_the_buffers_do_not_keep_the_first_callers_mode(client, device, torch, mode):
    store, tensor = tierfs.Store(client), torch.randn(999)
    with torch.inference_mode() if mode == "inference" else torch.device("meta"):
        store.put("first", tensor)
    store.put("second", tensor)
    assert all(torch.equal(got, tensor) for got in store.get_many(["first", "second"], "cpu"))


def test_a_load_comes_after_the_work_that_its_caller_has_queued(folder, device, torch, monkeypatch):
    (folder / "file").write_bytes(b"\7" * 3000)
    destination = torch.ones(3000, dtype=torch.uint8)
    caller, queued = threading.current_thread(), [destination.zero_]

    def drain():
        while queued:
            queued.pop()()

    def mark_stream(device):
        return drain if threading.current_thread() is caller else lambda: None

    monkeypatch.setattr(_staging, "mark_stream", mark_stream, raising=False)
    tierfs.load_chunks(folder / "file", [(0, 3000, destination)]).wait()
    drain()
    assert destination.tolist() == [7] * 3000
