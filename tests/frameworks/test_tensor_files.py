"""Weights and checkpoints larger than the memory tier, in the default class."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from rig import MIB


def weights(seed):
    """96 MiB, which is past the size that open() fetches whole."""
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{n}": torch.randn(2048, 2048, generator=generator).bfloat16() for n in range(12)}


def load_distributed(path):
    state = {name: torch.empty_like(tensor) for name, tensor in weights(0).items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


FORMATS = {
    "torch": (torch.save, torch.load),
    "torch-mmap": (torch.save, lambda path: torch.load(path, mmap=True)),
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    "distributed": (
        lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
        load_distributed,
    ),
}
every_format = pytest.mark.parametrize(("save", "load"), FORMATS.values(), ids=FORMATS)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


def keep_mount(rig, *options):
    return rig.mount(*options, memory=32 * MIB, disk=512 * MIB, remote=True)


def same(state, seed):
    wanted = weights(seed)
    return state.keys() == wanted.keys() and all(state[k].equal(wanted[k]) for k in wanted)


@every_format
def test_loads_from_every_tier_and_from_a_cold_mount(rig, save, load):
    mount = keep_mount(rig)
    save(weights(1), mount.path / "model")
    assert same(load(mount.path / "model"), 1)
    for tier in ("disk", "remote"):
        mount.evict(tier)
        assert same(load(mount.path / "model"), 1)
    assert mount.figure("downloaded_bytes") >= 96 * MIB
    assert same(load(keep_mount(rig).path / "model"), 1)


@every_format
def test_a_save_during_an_outage_arrives_afterwards(rig, save, load):
    mount = keep_mount(rig)
    save(weights(1), mount.path / "latest")
    mount.sync()
    with rig.minio.down():
        save(weights(2), mount.path / "latest")
        assert same(load(mount.path / "latest"), 2)
    mount.sync()
    assert same(load(keep_mount(rig).path / "latest"), 2)


def test_with_fsync_remote_the_shards_are_in_the_bucket_when_save_returns(rig):
    mount = keep_mount(rig, "--set", "runs fsync=remote")
    dcp.save(weights(3), checkpoint_id=mount.path / "runs/1", no_dist=True)
    mount.kill()
    shards = list((keep_mount(rig).path / "runs/1").glob("*.distcp"))
    assert sum(shard.stat().st_size for shard in shards) >= 96 * MIB
