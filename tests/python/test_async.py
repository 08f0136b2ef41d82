import asyncio
import errno
import inspect

import pytest
import tierfs
from rig import frozen
from tierfs import AsyncClient, Tier


def test_every_call_has_a_coroutine_with_its_arguments():
    for name, method in inspect.getmembers(tierfs.Client, inspect.isfunction):
        if not name.startswith(("_", "submit_")):
            twin = getattr(AsyncClient, name)
            assert inspect.iscoroutinefunction(twin)
            assert inspect.signature(twin) == inspect.signature(method), name


def test_every_call_does_its_work(rig):
    mount = rig.mount("--set", "/ revision=one", remote=True, prefix="async")

    async def main():
        async with AsyncClient(mount.path) as client:
            assert (await client.limits()).memory_size > 0
            assert await client.revision() == "one"
            assert (await client.put(["kv/a", "kv/b"], [b"keys", b"values"])).all_ok
            assert (await client.remove(["kv/b"])).all_ok
            assert (await client.exists(["kv/a", "kv/b"])).ok == [True, False]
            assert await client.get(["kv/a", "kv/b"]) == [b"keys", None]
            room = bytearray(4)
            assert (await client.get_into(["kv/a"], [room])).all_ok and room == b"keys"

            await client.allocate("pool", 8192)
            assert (await client.write("pool", [4096], [b"page"])).all_ok
            await client.flush("pool")
            assert (await client.read("pool", [4096], [room])).all_ok and room == b"page"
            reservation = await client.reserve("zero", 4)
            reservation.data[:] = b"copy"
            await client.commit(reservation)
            assert (await client.view(["zero"]))[0].data == b"copy"
            assert await client.list(recursive=False) == ["kv/", "pool", "zero"]

            await client.sync()
            assert (await client.refresh()).all_ok
            assert (await client.evict(["zero"], Tier.REMOTE)).all_ok
            assert (await client.warm(["zero"])).all_ok and mount.figure("downloaded_bytes") > 0
            assert (await client.locate(["zero"]))[0].tier == Tier.MEMORY
            assert (await client.pin(["pool"])).all_ok
            assert (await client.unpin(["pool"])).all_ok
        with pytest.raises(ValueError, match="closed"):
            await client.exists(["zero"])

    asyncio.run(main())


def test_many_writes_at_once_keep_their_order(client):
    async def main():
        async with AsyncClient(client) as shared:
            puts = await asyncio.gather(*(shared.put(["key"], [b"%d" % n]) for n in range(500)))
        assert all(results.all_ok for results in puts)

    asyncio.run(main())
    assert client.get(["key"]) == [b"499"]


def test_the_loop_runs_on_and_a_cancelled_call_lets_go_of_its_buffer(mount, client):
    client.put(["key"], [b"data"]).check()
    rooms = [bytearray(4) for _ in range(100)]

    async def main():
        async with AsyncClient(client) as shared:
            with frozen(mount.server_pid):
                calls = [asyncio.ensure_future(shared.get_into(["key"], [room])) for room in rooms]
                done, _ = await asyncio.wait(calls, timeout=0.1)
                assert not done
                for call in calls:
                    call.cancel()
                await asyncio.wait(calls)
                assert all(call.cancelled() for call in calls)
                for room in rooms:
                    room.clear()  # BufferError while a job holds it

    asyncio.run(main())


def test_the_clients_timeout_holds(mount, folder):
    async def main():
        with tierfs.Client(folder, timeout=0.5) as client, frozen(mount.server_pid):
            async with AsyncClient(client) as shared:
                assert (await shared.exists(["key"]))[0].error == errno.ETIMEDOUT

    asyncio.run(main())
