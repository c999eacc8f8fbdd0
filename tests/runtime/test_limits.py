"""Servers and accounts with limits, as managed NATS has them."""

import asyncio
import contextlib
import json

import pytest

from covey.protocol import BusError, StorageFull
from covey.runtime import Agent, connect
from covey.runtime.backup import backup, restore
from covey.runtime.bus import jetstream
from covey.runtime.bus.access import Access
from covey.runtime.launcher.server import private_server
from covey.runtime.observing import limits
from covey.runtime.testing import FleetStarter
from tests.support import node_behind

echo = Agent("echo")


@echo.handler
async def say(text):
    return text


@contextlib.asynccontextmanager
async def limited_server(folder, account=None, **server):
    settings = {"jetstream": {"store_dir": str(folder / ".covey"), **server}}
    if account:
        accounts = {"A": {"jetstream": account, "users": [{"user": "u", "password": "p"}]}}
        settings |= {"authorization": {}, "accounts": accounts, "no_auth_user": "u"}
    async with private_server(folder, settings=settings) as running:
        yield Access(url=running.access.url) if account else running.access


@contextlib.asynccontextmanager
async def limited(folder, account=None, **server):
    async with (
        limited_server(folder, account, **server) as access,
        FleetStarter(access)(echo, concurrency=64) as fleet,
    ):
        yield fleet


async def complaints(fleet):
    found = await limits.of_account(node_behind(fleet).connection) + await limits.of_fleet(
        node_behind(fleet)
    )
    return [(one.verdict, one.remedy) for one in found if one.verdict != "ok"]


async def add_consumers(fleet, store, count):
    config = {"ack_policy": "none", "mem_storage": True, "inactive_threshold": 60 * 10**9}
    for _ in range(count):
        await jetstream.create_consumer(node_behind(fleet).connection, store.stream, config)


@pytest.mark.parametrize("made_by_0_1", [False, True])
async def test_a_store_takes_more_than_a_thousand_readers(tmp_path, made_by_0_1):
    async with limited(tmp_path) as fleet:
        if made_by_0_1:
            subjects = node_behind(fleet).subjects
            name = subjects.stream("notes")
            config = {"name": name, "subjects": [subjects.stored("notes", ">")]}
            await jetstream.api(node_behind(fleet).connection, f"STREAM.CREATE.{name}", config)
        store = await fleet.store("notes")
        await store.put("key", b"value")
        await add_consumers(fleet, store, 1001)
        assert [entry.value async for entry in store.scan()] == [b"value"]
        assert await complaints(fleet) == []


async def test_writes_wait_for_a_stream_that_is_behind(tmp_path):
    async with limited(tmp_path, max_buffered_msgs=4, sync_interval="always") as fleet:
        store, connection = await fleet.store("log", history=True), node_behind(fleet).connection
        subject = node_behind(fleet).subjects.stored("log", "flood")
        flood = [jetstream.persist(connection, subject, patience=0) for _ in range(500)]
        answers = await asyncio.gather(*flood, return_exceptions=True)
        refusals = [answer for answer in answers if isinstance(answer, Exception)]
        assert refusals and all("max_buffered_msgs" in str(error) for error in refusals)
        await asyncio.gather(*(store.put("key", b"%d" % number) for number in range(60)))
        assert sorted([int(entry.value) async for entry in store.scan()]) == list(range(60))


async def test_scans_and_workers_ask_for_no_more_than_max_request_batch(tmp_path):
    async with limited(tmp_path, limits={"max_request_batch": 2}) as fleet:
        store = await fleet.store("notes")
        for number in range(9):
            await store.put(f"key{number}", b"")
        assert len([entry async for entry in store.scan()]) == 9

        pulls = []
        await node_behind(fleet).connection.subscribe("$JS.API.CONSUMER.MSG.NEXT.>", pulls.append)
        await fleet.tasks.pause("echo")
        tasks = [await fleet.submit("echo", "say", number) for number in range(20)]
        await fleet.tasks.resume("echo")
        assert [await task.result(30) for task in tasks] == list(range(20))
        assert max(json.loads(pull.data)["batch"] for pull in pulls) == 2
        assert await complaints(fleet) == [("warning", "Raise `max_request_batch` to 100 or more.")]


async def test_where_max_bytes_is_required_a_full_store_refuses_and_drops_nothing(tmp_path):
    account = {"max_bytes_required": True, "max_file": 64 << 20, "disk_max_stream_bytes": 1 << 20}
    async with limited(tmp_path, account) as fleet:
        assert await (await fleet.submit("echo", "say", "hello")).result(30) == "hello"
        store, written = await fleet.store("notes"), []
        with pytest.raises(StorageFull, match=r"nats stream edit .*notes.* --max-bytes"):
            for number in range(20):
                written.append(await store.put(f"key{number}", bytes(100_000)))
        assert [entry.revision async for entry in store.scan()] == written
        assert any("--max-bytes" in remedy for _, remedy in await complaints(fleet))


async def test_an_account_that_caps_streams_is_told_so(tmp_path):
    async with limited(tmp_path, {"max_streams": 7}) as fleet:
        assert [verdict for verdict, _ in await complaints(fleet)] == ["warning"]
        with pytest.raises(BusError, match="max_streams") as refusal:
            for number in range(7):
                await fleet.store(f"notes{number}")
        assert not isinstance(refusal.value, StorageFull)
        [(verdict, remedy)] = await complaints(fleet)
        assert verdict == "failure" and "max_streams" in remedy


async def test_scans_need_no_consumer_where_consumers_are_capped(tmp_path):
    async def scan():
        return [entry.value async for entry in store.scan()]

    async with limited(tmp_path, {"max_consumers": 3}) as fleet:
        store = await fleet.store("notes")
        await store.put("key", b"value")
        await add_consumers(fleet, store, 3)
        assert await asyncio.gather(*(scan() for _ in range(8))) == [[b"value"]] * 8
        [(verdict, remedy)] = await complaints(fleet)
        assert verdict == "failure" and "max_consumers" in remedy


async def test_a_backup_takes_on_the_limits_of_each_account_that_it_moves_to(tmp_path):
    async def max_bytes(access):
        await restore(path, access)
        await backup(path, access)
        async with connect(access) as fleet:
            store = await fleet.store("notes")
            assert (await store.get("key")).value == bytes(2_000_000)
            return (await store.ensure())["config"]["max_bytes"]

    path = tmp_path / "fleet.zip"
    account = {"max_bytes_required": True, "max_file": 16 << 20, "max_consumers": 5}
    for name in "abcd":
        (tmp_path / name).mkdir()
    async with limited(tmp_path / "a") as fleet:
        await (await fleet.store("notes")).put("key", bytes(2_000_000))
        await backup(path, fleet.url)
    async with limited_server(tmp_path / "b", {"max_streams": 2}) as access:
        for _ in range(2):  # so the first left nothing behind
            with pytest.raises(BusError, match="max_streams"):
                await restore(path, access)
    async with limited_server(tmp_path / "c", account, limits={"max_request_batch": 2}) as access:
        assert await max_bytes(access) > 2_000_000
    async with limited_server(tmp_path / "d") as access:
        assert await max_bytes(access) == -1


async def test_tasks_run_within_a_set_limit_where_only_max_bytes_is_required(tmp_path):
    async with limited(tmp_path, {"max_bytes_required": True}) as fleet:
        await fleet.tasks.configure(max_bytes=1 << 20)
        assert await (await fleet.submit("echo", "say", "hello")).result(30) == "hello"
        assert await complaints(fleet) == []
