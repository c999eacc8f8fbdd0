import asyncio
import contextlib
import gc
import os

import pytest

from covey.protocol import BusError, ConfigError, Conflict, InvalidName, key_token
from covey.runtime import Store
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Unanswered
from covey.runtime.storage.entries import NewerFormat
from covey.runtime.storage.parts import DamagedValue
from covey.runtime.storage.watches import MOST_SUBSCRIPTIONS
from covey.runtime.storage.writes import Write
from tests.support import doubt_updates, node_behind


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


async def test_a_refused_write_is_freed_without_a_collection(fleet):
    store = await fleet.store("s")
    gc.disable()
    try:
        with contextlib.suppress(Conflict):
            await store.put("key", b"refused", expect=7)
        assert await store.get("key") is None
        assert not [w for w in gc.get_objects() if type(w) is Write and w.data == b"refused"]
    finally:
        gc.enable()


async def test_concurrent_updates_lose_nothing(fleet):
    store = await fleet.store("s")
    append = lambda entry: (entry.value if entry else b"") + b"x"  # noqa: E731
    await asyncio.gather(*(store.update("key", append) for _ in range(15)))
    assert (await store.get("key")).value == b"x" * 15


async def test_an_update_in_doubt_is_repeated_only_if_it_is_idempotent(fleet, monkeypatch):
    store = await fleet.store("s")
    append = lambda entry: (entry.value if entry else b"") + b"x"  # noqa: E731
    with monkeypatch.context() as patch:
        doubt_updates(patch, stored=True)
        with pytest.raises(BusError):
            await store.update("once", append)
        await store.update("twice", append, idempotent=True)
    assert [(await store.get(key)).value for key in ("once", "twice")] == [b"x", b"xx"]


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


async def test_writes_of_one_moment_share_a_batch_and_each_has_its_own_outcome(fleet):
    store, commits = await fleet.stores.open("s"), []
    connection = node_behind(fleet).connection
    await connection.subscribe(node_behind(fleet).subjects.stored(store.name, ">"), commits.append)
    revisions = await asyncio.gather(*(store.put(f"k{n}", b"%d" % n, expect=0) for n in range(50)))
    await connection.round_trip()
    assert sum(bool(message.reply) for message in commits) == 1
    entries = await asyncio.gather(*(store.get(f"k{n}") for n in range(51)))
    assert [(e.revision, int(e.value)) for e in entries[:50]] == list(
        zip(revisions, range(50), strict=True)
    )
    assert entries[50] is None
    puts = (store.put(f"k{n}", b"again", expect=0) for n in range(49, 80))
    refused, *stored = await asyncio.gather(*puts, return_exceptions=True)
    assert isinstance(refused, Conflict)
    assert [entry.revision async for entry in store.scan(after=revisions[-1])] == stored


def lose_replies(fleet, monkeypatch, meanwhile=None):
    """The next requests are carried out, but their replies do not come."""
    connection = node_behind(fleet).connection
    request = connection.request

    async def lost(reply):
        await reply
        monkeypatch.undo()
        if meanwhile:
            await meanwhile()
        raise Unanswered("No reply came.")

    def losing(subject, *rest, **options):
        reply = request(subject, *rest, **options)
        return asyncio.ensure_future(lost(reply)) if ".value." in subject else reply

    monkeypatch.setattr(connection, "request", losing)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize("history", [False, True])
async def test_a_write_whose_reply_is_lost_happens_once(
    fleet, monkeypatch, history, conditional, count
):
    store, keys = await fleet.store("s", history=history), [f"k{n}" for n in range(count)]
    first = {key: await store.put(key, b"first") for key in keys}

    async def overwrite():
        for _ in range(2):
            await store.put("k0", b"later")

    lose_replies(fleet, monkeypatch, overwrite)
    puts = (store.put(key, b"once", expect=first[key] if conditional else None) for key in keys)
    assert await asyncio.gather(*puts) == list(range(count + 1, 2 * count + 1))
    assert (await store.get("k0")).value == b"later"
    assert (await store.get(">")).revision == 2 * count + 2


async def test_a_refusal_that_is_lost_is_still_a_conflict(fleet, monkeypatch):
    store = await fleet.store("s")
    stale, *_ = [await store.put("key", b"theirs") for _ in range(3)]
    lose_replies(fleet, monkeypatch)
    with pytest.raises(Conflict):
        await store.put("key", b"ours", expect=stale)
    assert (await store.get("key")).value == b"theirs"


async def test_shared_gets_miss_no_key_that_is_being_overwritten(fleet):
    store, keys = await fleet.store("s"), "abcdefgh"
    revisions = [await store.put(key, b"") for key in keys]
    for _ in range(50):
        writing = asyncio.gather(*(store.put(key, b"") for key in keys))
        entries = await asyncio.gather(*map(store.get, keys))
        assert all(e.revision >= known for e, known in zip(entries, revisions, strict=True))
        revisions = await writing


async def test_newest_pages_back_through_sparse_and_dense_keys(fleet):
    log = await fleet.store("log", history=True)
    keys = ["rare" if n % 211 == 0 else f"common.{n % 3}" for n in range(1500)]
    await asyncio.gather(*(log.put(key, b"") for key in keys))
    for pattern, limit in ("rare", 3), ("common.1", 70), (">", 400), ("none", 5):
        found = []
        while page := await log.newest(
            pattern, before=found[-1].revision if found else 0, limit=limit
        ):
            found += page
        assert found[::-1] == [entry async for entry in log.scan(pattern)]
        assert await log.count(pattern) == len(found)
    middle = await log.first(after=700)
    at = await log.revision_at(middle.time - 1e-6)
    assert at <= middle.revision and (await log.first(after=at - 1)).time >= middle.time - 1e-5
    assert (await log.revision_at(0), await log.revision_at(middle.time + 3600)) == (1, 1501)


@pytest.mark.parametrize("own", [False, True])
async def test_a_discarded_key_is_gone_at_once_and_can_be_made_again(fleet, own):
    store = await (fleet.stores.open if own else fleet.store)("s")
    for key in "abc":
        await store.put(key, key.encode())
    store.discard("c")
    store.discard("a", expect=99)
    assert await store.get("c") is None
    assert (await store.get("*")).key == "b"
    assert await values(store.scan()) == [b"a", b"b"]
    assert [entry.key for entry in await store.newest(limit=5)] == ["b", "a"]
    assert await store.count() == 2
    store.discard("b")
    await store.put("b", b"new", expect=0)
    assert await values(store.scan()) == [b"a", b"new"]


async def until(condition):
    async with asyncio.timeout(10):
        while not await condition():
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("count", [3, 2 * MOST_SUBSCRIPTIONS])
async def test_watches_hear_of_writes_erasures_and_lost_notices(fleet, monkeypatch, count):
    store, connection = await fleet.stores.open("s"), node_behind(fleet).connection
    subscribe, subjects, deaf = connection.subscribe, [], False

    async def lossy(subject, callback):
        subjects.append(subject)
        return await subscribe(subject, lambda message: deaf or callback(message))

    monkeypatch.setattr(connection, "subscribe", lossy)
    heard = {f"k{n}": asyncio.Event() for n in range(count)}
    unwatch = {key: store.watch(key, event.set) for key, event in heard.items()}

    async def hear(key, action):
        heard[key].clear()
        await action
        await asyncio.wait_for(heard[key].wait(), 10)

    await heard["k2"].wait()
    assert len(subjects) <= 4
    await hear("k0", store.put("k0", b""))
    await hear("k0", store.purge("k0"))
    unwatch["k0"]()
    heard["k0"].clear()
    deaf = True
    await hear("k1", asyncio.gather(store.put("k0", b""), store.put("k1", b"")))
    assert not heard["k0"].is_set()


async def test_a_small_value_frees_the_large_one_that_it_replaces(fleet):
    store = await fleet.store("s")
    await store.put("key", bytes(3_000_000))
    await store.put("key", b"small")

    async def is_freed():
        return await stored_bytes(fleet, store) < 1000

    await until(is_freed)


async def test_racing_large_writes_leave_one_whole_value(fleet):
    store, large = await fleet.store("s"), [bytes([n]) * 2_000_000 for n in range(3)]
    await asyncio.gather(*(store.put("key", value) for value in large))
    assert (await store.get("key")).value in large
    assert await stored_bytes(fleet, store) < 2_100_000


async def test_a_value_with_a_lost_part_is_refused_by_name_and_can_be_replaced(fleet):
    store = await fleet.store("s")
    revision = await store.put("key", bytes(2_000_000))
    await store.purge("key.>")
    assert len((await store.get("key")).value) == 2_000_000
    await jetstream.delete_message(node_behind(fleet).connection, store.stream, revision - 1)
    with pytest.raises(DamagedValue, match="1 of its 2 parts"):
        await store.get("key")
    await store.put("key", b"new")
    assert await values(store.scan()) == [b"new"]


async def test_a_users_store_is_never_one_of_coveys(fleet):
    for name in ("threads", "view", "keyed", "graph-memory"):
        assert (await fleet.store(name)).stream != fleet.stores.get(name).stream
    with pytest.raises(InvalidName):
        await fleet.store(fleet.stores.get("keyed").name)
    with pytest.raises(ConfigError, match="without history"):
        await fleet.store("threads", history=True)


async def test_a_users_store_from_the_first_release_opens_with_todays_settings(fleet):
    connection, subjects = node_behind(fleet).connection, node_behind(fleet).subjects
    config = {"subjects": [subjects.stored("index", ">")], "max_msgs_per_subject": 1}
    await jetstream.ensure_stream(connection, subjects.stream("index"), **config)
    await jetstream.persist(connection, subjects.stored("index", "value.key"), b"old")
    store = await fleet.store("index")
    assert await values(store.scan()) == [b"old"]
    info = await jetstream.api(connection, f"STREAM.INFO.{store.stream}")
    assert all(info["config"][name] for name in ("allow_direct", "allow_atomic", "republish"))
    assert info["state"]["consumer_count"] == 0


async def test_a_value_that_is_not_bytes_is_refused_with_a_remedy(fleet):
    store = await fleet.store("s")
    for value in ("text", {"a": 1}, 3):
        with pytest.raises(TypeError, match=f"bytes, not {type(value).__name__}. Encode"):
            await store.put("key", value)
    assert await store.get("key") is None
