import asyncio
import contextlib
import os
import signal

import pytest

from covey.protocol import Conflict, InvalidName, key_token
from covey.runtime import Store
from covey.runtime.bus import jetstream
from covey.runtime.launcher.server import private_server
from covey.runtime.storage.entries import NewerFormat
from covey.runtime.testing import FleetStarter
from tests.support import node_behind


@pytest.fixture
async def fleet(start_fleet):
    async with start_fleet() as fleet:
        yield fleet


async def values(entries):
    return [entry.value async for entry in entries]


async def stored_bytes(fleet, store):
    info = await jetstream.api(node_behind(fleet).connection, f"STREAM.INFO.{store.stream}")
    return info["state"]["bytes"]


async def test_one_of_many_racing_writers_wins(fleet):
    store = await fleet.store("s")
    puts = (store.put("key", b"%d" % n, expect=0) for n in range(20))
    outcomes = await asyncio.gather(*puts, return_exceptions=True)
    assert sum(isinstance(outcome, Conflict) for outcome in outcomes) == 19
    assert await store.get("other") is None


async def test_a_killed_server_brings_back_nothing_that_was_purged(tmp_path):
    async with private_server(tmp_path) as server, FleetStarter(server.access)() as fleet:
        store = await fleet.store("s", history=True)
        for key in "abab":
            await store.put(key, key.encode())
        await store.purge("a")
        server.child.signal(signal.SIGKILL)
        await server.child.wait()
        await server.restart()
        assert await values(store.scan()) == [b"b", b"b"]


async def test_concurrent_updates_lose_nothing(fleet):
    store = await fleet.store("s")
    append = lambda entry: (entry.value if entry else b"") + b"x"  # noqa: E731
    await asyncio.gather(*(store.update("key", append) for _ in range(15)))
    assert (await store.get("key")).value == b"x" * 15


async def test_a_log_is_read_in_order_from_any_revision(fleet):
    log = await fleet.store("log", history=True)
    revisions = await asyncio.gather(*(log.put(f"k.{n % 2}", b"%d" % n) for n in range(5000)))
    assert await values(log.scan("k.1")) == [b"%d" % n for n in range(1, 5000, 2)]
    assert await values(log.scan("k.*", after=revisions[-3])) == [b"4998", b"4999"]
    async with contextlib.aclosing(log.follow("k.0", after=revisions[-1])) as following:
        coming = asyncio.ensure_future(anext(following))
        await log.put("k.0", b"new")
        assert (await coming).value == b"new"


async def test_large_values_are_whole_and_leave_nothing_behind(fleet):
    store, log = await fleet.store("s"), await fleet.store("log", history=True)
    large, empty = [os.urandom(5_000_000) for _ in range(3)], await stored_bytes(fleet, store)
    for value in large:
        await store.update("key", lambda _, value=value: value)
        last = await log.put("key", value)
    assert (await store.get("key")).value == large[-1]
    assert await values(log.scan()) == large
    await log.purge("key", before=last)
    assert await values(log.scan()) == large[-1:]
    assert await stored_bytes(fleet, store) < 5_100_000 > await stored_bytes(fleet, log)
    await store.purge("key")
    assert await stored_bytes(fleet, store) == empty


async def test_free_text_cannot_reach_a_subject(fleet):
    store = await fleet.store("s")
    for text in ("a b", ">", "a..b", "é", "x" * 5000):
        with pytest.raises(InvalidName):
            await store.put(text, b"")
        await store.put(key_token(text), text.encode())
    assert len(await values(store.scan("*"))) == 5


async def test_data_from_a_later_version_is_refused_by_name(fleet):
    await (await fleet.store("s", format=2)).put("key", b"")
    older = Store(
        node_behind(fleet).connection, node_behind(fleet).subjects, "s", format=1, history=False
    )
    with pytest.raises(NewerFormat, match="Upgrade covey"):
        await older.get("key")


async def test_a_scan_misses_no_key_that_is_being_overwritten(fleet):
    store = await fleet.store("notes")

    async def write(keys):
        for key in keys:
            await store.put(key, b"")

    async def scan():
        return {entry.key async for entry in store.scan()}

    await write("abc")
    for _ in range(100):
        *found, _ = await asyncio.gather(scan(), scan(), scan(), write("ab"))
        assert found == [set("abc")] * 3
