"""What the SGLang and vLLM plug-ins promise beyond the engines' own file backends."""

from contextlib import closing

import drive_sglang
import drive_vllm
import pytest
import torch
from blocks import BLOCK_SIZE, block, hits
from drive_sglang import PAGE_TOKENS, page_bytes, page_keys, slots
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

CHAIN = range(4)
both_plugins = pytest.mark.parametrize(
    "plugin", [drive_sglang.Plugin, drive_vllm.Plugin], ids=["sglang", "vllm"]
)


def block_files(mount):
    return list(mount.path.glob("*/*.kv"))


@pytest.mark.parametrize(
    ("plugin", "difference"),
    [
        (drive_sglang.Plugin, {"model_name": "org-model"}),
        (drive_sglang.Plugin, {"extra": {"revision": "2"}}),
        (drive_sglang.Plugin, {"dtype": torch.float16}),
        (drive_sglang.Plugin, {"layout": "layer_first"}),
        (drive_sglang.Plugin, {"tp_rank": 1, "tp_size": 2}),
        (drive_sglang.Plugin, {"pp_rank": 1, "pp_size": 2}),
        (drive_vllm.Plugin, {"model": "org-model"}),
        (drive_vllm.Plugin, {"extra": {"revision": "2"}}),
        (drive_vllm.Plugin, {"dtype": "float16"}),
        (drive_vllm.Plugin, {"layout": "LBHNC"}),
    ],
)
def test_servers_that_differ_share_nothing(mount, plugin, difference):
    with closing(plugin(mount.path)) as first:
        first.store(CHAIN)
    with closing(plugin(mount.path, **difference)) as other:
        assert hits(CHAIN, other.load(CHAIN)) == 0
    with closing(plugin(mount.path)) as same:
        assert hits(CHAIN, same.load(CHAIN)) == len(CHAIN)


@both_plugins
@pytest.mark.parametrize("size", [BLOCK_SIZE - 1, BLOCK_SIZE + 1])
def test_a_file_of_the_wrong_size_misses_and_is_written_again(mount, plugin, size):
    with closing(plugin(mount.path)) as engine:
        engine.store(CHAIN)
        block_files(mount)[0].write_bytes(bytes(size))
        assert hits(CHAIN, engine.load(CHAIN)) == len(CHAIN) - 1
        engine.store(CHAIN)
        assert hits(CHAIN, engine.load(CHAIN)) == len(CHAIN)


@both_plugins
def test_a_dead_daemon_is_a_miss_until_it_is_back(mount, plugin, caplog):
    with closing(plugin(mount.path)) as engine:
        engine.store(CHAIN)
        assert mount.stop() == 0
        assert hits(CHAIN, engine.load(CHAIN)) == 0
        assert "not cached" in caplog.text
        mount.start()
        assert hits(CHAIN, engine.load(CHAIN)) == len(CHAIN)


@both_plugins
def test_a_path_outside_a_mount_stops_the_start(tmp_path, plugin):
    with pytest.raises(OSError, match="tierfs"):
        plugin(tmp_path)


def test_vllm_ends_a_store_that_fails(mount):
    with closing(drive_vllm.Plugin(mount.path)) as engine:
        mount.kill()
        engine.store(CHAIN)
        assert not engine.manager.has_pending_work()


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct", "layer_first"])
@pytest.mark.parametrize("zero_copy", [1, 0])
def test_sglang_layouts(mount, layout, zero_copy):
    extra = {"interface_v1": zero_copy}
    with closing(drive_sglang.Plugin(mount.path, extra, layout=layout)) as engine:
        engine.store(CHAIN)
        assert hits(range(6), engine.load(range(6))) == len(CHAIN)


def test_sglang_copying_calls(mount):
    with closing(drive_sglang.Plugin(mount.path, {"interface_v1": 0})) as engine:
        storage, page = engine.storage, torch.arange(100.0)
        assert storage.set("../odd key", page)
        assert storage.exists("../odd key")
        assert storage.batch_exists(["../odd key", "absent"]) == 1
        assert storage.get("../odd key", torch.empty(100)).equal(page)
        assert storage.get("absent", torch.empty(100)) is None


@pytest.mark.parametrize("nest", ["tierfs", "extra_config"])
def test_sglang_takes_nested_options(mount, nest):
    extra = drive_sglang.PLUGIN | {nest: {"path": str(mount.path)}}
    with closing(drive_sglang.Backend("dynamic", extra)) as engine:
        engine.store(CHAIN)
    assert len(block_files(mount)) == len(CHAIN)


def test_sglang_ranks_share_mla_pages(mount):
    def rank(number):
        return closing(
            drive_sglang.Plugin(mount.path, is_mla_model=True, tp_rank=number, tp_size=2)
        )

    with rank(0) as writer, rank(1) as reader:
        writer.store(CHAIN)
        assert hits(CHAIN, reader.load(CHAIN)) == len(CHAIN)


def test_sglang_never_raises(mount):
    with closing(drive_sglang.Plugin(mount.path)) as engine:
        storage = engine.storage
        assert storage.batch_get_v1(["a", "b"], slots(1)) == [False, False]
        assert storage.batch_set_v1(["a" * 5000], slots(1)) == [False]
        assert storage.batch_get(["a"]) == [None]
        assert not storage.batch_set(["a"])
        assert storage.batch_set_v2([PoolTransfer("unknown", keys=["a"])]) == {"unknown": [False]}
        mount.kill()
        assert storage.batch_set_v1(["a"], slots(1)) == [False]
        storage.clear()


def test_sglang_clears_only_its_own_pages(mount):
    with (
        closing(drive_sglang.Plugin(mount.path)) as engine,
        closing(drive_sglang.Plugin(mount.path, model_name="other")) as other,
    ):
        engine.store(CHAIN)
        other.store(CHAIN)
        engine.storage.clear()
        assert hits(CHAIN, engine.load(CHAIN)) == 0
        assert hits(CHAIN, other.load(CHAIN)) == len(CHAIN)


def test_sglang_side_pools_limit_the_prefix(mount):
    keys = page_keys(range(6))
    window = drive_sglang.host_pool(4, "page_first", torch.bfloat16)
    with closing(drive_sglang.Plugin(mount.path)) as engine:
        storage = engine.storage
        storage.register_mem_host_pool_v2(window, PoolName.SWA)
        engine.store(range(6))
        drive_sglang.fill(window, [102, 103])
        tail = PoolTransfer(PoolName.SWA, slots(2), keys=keys[2:4])
        assert storage.batch_set_v2([tail]) == {"swa": [True, True]}

        assert storage.batch_exists_v2(keys, [tail]).kv_hit_pages == 0
        tail.hit_policy = PoolHitPolicy.TRAILING_PAGES
        found = storage.batch_exists_v2(keys, [tail])
        assert (found.kv_hit_pages, found.restorable_prefix_pages) == (4, [4])

        tail.host_indices = slots(2) + 2 * PAGE_TOKENS
        assert storage.batch_get_v2([tail]) == {"swa": [True, True]}
        assert [page_bytes(window, at) for at in (2, 3)] == [block(102), block(103)]
