"""What a store promises when its server is killed."""

import asyncio
import contextlib
import signal

import pytest
from msgspec.structs import replace

from covey.runtime import connect
from covey.runtime.bus import jetstream
from covey.runtime.durable import keyed_storage
from covey.runtime.durable.keyed_records import Address
from covey.runtime.launcher.server import private_server
from covey.runtime.storage import discards, purges
from covey.runtime.testing import FleetStarter
from tests.support import eventually, node_behind


@pytest.fixture
async def killable(tmp_path):
    async with private_server(tmp_path) as server, FleetStarter(server.access)() as fleet:

        async def kill():
            server.child.signal(signal.SIGKILL)
            await server.child.wait()
            await server.restart()

        yield fleet, kill


async def keys(store):
    return [entry.key async for entry in store.scan()]


async def test_nothing_that_a_user_erased_comes_back(killable):
    fleet, kill = killable
    stores = [await fleet.store(name) for name in ("kept", "emptied")]
    stores.append(await fleet.store("log", history=True))
    await stores[0].put("oldest", b"")
    for store in stores:
        for key in "ababcc":
            await store.put(key, b"")
        await store.purge("a")
        await store.purge("c")
    stores[0].discard("b")
    await stores[1].purge("b")
    before = [await keys(store) for store in stores]
    assert before == [["oldest"], [], ["b", "b"]]
    assert (await stores[1].ensure())["state"]["messages"] == 0
    await kill()
    assert [await keys(store) for store in stores] == before


@pytest.mark.parametrize("by_newcomer", [False, True])
async def test_a_purge_that_empties_one_of_the_servers_files_holds(
    killable, by_newcomer, monkeypatch
):
    monkeypatch.setattr(purges, "NEEDED_FOR", 0)
    fleet, kill = killable
    log = await fleet.store("log", history=True)

    async def fill(key, megabytes):
        for _ in range(2 * megabytes):
            await log.put(key, b"x" * 500_000)

    # The second file is kept for its record of this purge, even once the next has emptied it.
    await log.put("kept", b"")
    await log.put("first", b"")
    await fill("kept", 8)
    await fill("second", 3)
    await log.purge("first")
    await fill("second", 10)
    for _ in range(3):  # These drop the note that would keep the file from being empty.
        await log.put("other", b"")
        await log.purge("other")
    await log.purge("second")
    await log.put("second", b"later")
    if by_newcomer:
        log._purges._repeated_on = None  # so that this process leaves it to another
    await kill()
    expected = {"kept": 17, "second": 1}
    if by_newcomer:
        async with connect(node_behind(fleet).connection.access, fleet=fleet.name) as other:
            assert await (await other.store("log", history=True)).counts() == expected

    async def is_as_before():
        return await log.counts() == expected

    await eventually(is_as_before)


async def test_purges_that_held_through_a_crash_are_not_repeated(killable, monkeypatch):
    fleet, kill = killable
    log, repeated = await fleet.store("log", history=True), []
    for number in range(50):
        old = await log.put(f"key{number}", b"old")
        await log.put(f"key{number}", b"new")
        await log.purge(f"key{number}", before=old + 1)

    async def note(connection, stream, subject, before):
        repeated.append(subject)

    monkeypatch.setattr(purges.jetstream, "purge", note)
    await kill()
    await log.ensure()
    assert (await log.count(), repeated) == (50, [])


async def test_the_notes_of_purges_do_not_pile_up(killable, monkeypatch):
    monkeypatch.setattr(purges, "NEEDED_FOR", 0)
    log = await killable[0].store("log", history=True)
    for _ in range(10):
        await log.put("key", b"")
        await log.purge("key")
    assert (await log.ensure())["state"]["messages"] <= 2


async def test_index_entries_that_a_crash_brings_back_are_erased_for_good(killable, monkeypatch):
    monkeypatch.setattr(discards, "_LIFETIME", 1)
    monkeypatch.setattr(keyed_storage, "_ABANDON_AFTER", 0)
    (fleet, kill), states = killable, ("paused", "failed", "done")
    keyed, everything = fleet.tasks.storage.keyed, {"subjects_filter": ">"}

    async def entries():
        info = await jetstream.api(
            fleet.connection, f"STREAM.INFO.{keyed.store.stream}", everything
        )
        return sum(".index." in subject for subject in info["state"]["subjects"])

    async def tombstones_have_expired():
        return await entries() == 1

    await fleet.work.open()
    await keyed.tidy()
    for state in states:
        await fleet.work.note(Address("runs", "thread", ""), state, None)
    await keyed.store.count("index.>")  # This waits for the tombstones to be written.
    await eventually(tombstones_have_expired)
    await kill()
    assert await entries() == len(states)
    await keyed.tidy()
    assert await entries() == 1
    await kill()
    assert await entries() == 1 and await fleet.work.tally("runs", "done") == 1


async def test_a_record_that_a_crash_brings_back_has_its_alarm_again(killable, monkeypatch):
    monkeypatch.setattr(keyed_storage, "_ABANDON_AFTER", 0)
    (fleet, kill), address = killable, Address("runs", "thread", "")

    async def due():
        return [found.key async for found in fleet.work.due("runs")]

    await fleet.work.open()
    await fleet.tasks.storage.keyed.tidy()
    await fleet.work.note(Address("runs", "older", ""), "done", None)
    await fleet.work.note(address, "done", fleet.work.now() + 0.05)
    await eventually(due)
    await fleet.tasks.storage.keyed.update(address.id, lambda old: replace(old, state="erased"))
    await kill()
    await fleet.tasks.storage.keyed.tidy()
    assert await eventually(due) == ["thread"]


async def test_an_event_during_an_outage_is_stored_after_it(tmp_path):
    async with private_server(tmp_path) as server, FleetStarter(server.access)() as fleet:
        server.child.signal(signal.SIGKILL)
        await server.child.wait()
        await eventually(lambda: not fleet.connection.connected)
        fleet.emit("deployed")
        await server.restart()

        async def is_stored():
            return "deployed" in [event.kind async for event in fleet.events()]

        await eventually(is_stored)


async def test_writes_under_way_are_stored_once_and_followed_in_order(killable):
    fleet, kill = killable
    log, acknowledged, busy = await fleet.store("log", history=True), {}, asyncio.Event()

    async def write(key, conditional):
        revision = 0
        for number in range(30):
            revision = await log.put(key, b"%d" % number, expect=revision if conditional else None)
            acknowledged[revision] = key, b"%d" % number
            if number == 10:
                busy.set()

    async def follow():
        followed = {}
        async with contextlib.aclosing(log.follow()) as entries:
            while len(followed) < 100 * 30:
                entry = await anext(entries)
                assert entry.revision > next(reversed(followed), 0)
                followed[entry.revision] = entry.key, entry.value
        return followed

    working = asyncio.gather(follow(), *(write(f"k{n}", n % 2) for n in range(100)))
    await busy.wait()
    await kill()
    followed, *_ = await asyncio.wait_for(working, 60)
    assert followed == acknowledged == {e.revision: (e.key, e.value) async for e in log.scan()}
