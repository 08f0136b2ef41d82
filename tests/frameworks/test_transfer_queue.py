"""TransferQueue's storage manager on the plug-in. The controller, a Ray actor, is left out."""

import asyncio
from unittest.mock import AsyncMock, patch

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from tierfs.plugins.transfer_queue import TierfsStorageManager
from transfer_queue.metadata import BatchMeta, extract_field_schema
from transfer_queue.storage.clients.base import StorageClientFactory
from transfer_queue.storage.managers.base import StorageManagerFactory

KEY = ["0@tokens"]


def client(mount, **options):
    return StorageClientFactory.create("TierfsStorageClient", {"path": str(mount.path)} | options)


def test_a_batch_goes_through_the_manager(rig):
    mount = rig.mount()
    fields = {
        "logits": torch.randn(3, 50).bfloat16(),
        "reward": torch.tensor([0.5, 1.0, 0.0]),
        "prompt": NonTensorStack("one", {"turns": 2}, None),
    }
    data = TensorDict(fields, batch_size=3)
    meta = BatchMeta([7, 8, 9], ["train"] * 3, extract_field_schema(data))
    with (
        patch.object(TierfsStorageManager, "_connect_to_controller"),
        patch.object(TierfsStorageManager, "notify_data_update", AsyncMock()),
    ):
        config = {"path": str(mount.path), "allow_pickle": True}
        writer, reader = (StorageManagerFactory.create("Tierfs", None, config) for _ in range(2))
        asyncio.run(writer.put_data(data, meta))
        mount.evict("disk")
        got = asyncio.run(reader.get_data(meta))
        assert torch.stack(got["logits"].unbind()).equal(data["logits"])
        assert got["reward"].equal(data["reward"])
        assert list(got["prompt"]) == ["one", {"turns": 2}, None]
        asyncio.run(reader.clear_data(meta))
        writer.close()
        reader.close()
    assert not list(mount.path.iterdir())


def test_another_node_never_reads_the_former_value_of_a_key(rig):
    writer, reader = (client(rig.mount(remote=True)) for _ in range(2))
    for value in range(3):
        version = writer.put(KEY, [torch.tensor(value)])
        assert reader.get(KEY, custom_backend_meta=version)[0].item() == value


def test_a_replaced_value_is_an_error_and_takes_no_space(rig):
    mount = rig.mount()
    queue = client(mount, timeout=0)
    old = queue.put(KEY, [b"old"])
    queue.put(KEY, [b"new"])
    with pytest.raises(FileNotFoundError, match="0@tokens"):
        queue.get(KEY, custom_backend_meta=old)
    with pytest.raises(ValueError, match="custom_backend_meta"):
        queue.get(KEY)
    assert len(list(mount.path.iterdir())) == 1


def test_a_late_clear_spares_the_next_use_of_the_key(rig):
    queue = client(rig.mount())
    old = queue.put(KEY, [b"old"])
    new = queue.put(KEY, [b"new"])
    queue.clear(KEY, old)
    assert queue.get(KEY, custom_backend_meta=new) == [b"new"]


def test_objects_need_the_pickle_option(rig):
    mount = rig.mount()
    with pytest.raises(TypeError, match="allow_pickle"):
        client(mount).put(["0@a", "0@b"], [b"fine", object()])
    assert not list(mount.path.iterdir())
