"""A backup of any stream that a fleet may have, whatever its messages mean."""

import asyncio
import contextlib
import itertools
import random
import time
import tracemalloc
from base64 import b64decode

import pytest

from covey.bench.harness import scratch_server
from covey.runtime import connect
from covey.runtime.backup import backup, loading, restore, snapshot
from covey.runtime.backup.copying import StreamCopy
from covey.runtime.backup.records import SavedMessage
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from tests.support import node_behind


async def make(fleet, store, **config):
    subjects = node_behind(fleet).subjects
    name, prefix = subjects.stream(store), subjects.stored(store, "")
    await jetstream.ensure_stream(
        node_behind(fleet).connection, name, subjects=[prefix + ">"], **config
    )
    return name, prefix


async def dump(connection, stream):
    """The last sequence and every message, exactly as the server holds them."""
    found = [{"seq": 0}]
    while message := await jetstream.get_message(
        connection, stream, next_by_subj=">", seq=found[-1]["seq"] + 1
    ):
        found.append(message)
    state = (await jetstream.api(connection, f"STREAM.INFO.{stream}"))["state"]
    return state["last_seq"], state["messages"], state["bytes"], found[1:]


@contextlib.asynccontextmanager
async def restored(fleet, folder):
    await backup(folder / "fleet.zip", fleet.url, fleet=fleet.name)
    async with scratch_server(sync=False) as server:
        await restore(folder / "fleet.zip", server.access)
        await server.child.stop(within=10)
        await server.restart()
        async with Connection.opened(server.access, "test") as connection:
            yield connection


async def test_messages_keep_their_sequences_times_and_headers_across_any_gaps(
    start_fleet, tmp_path
):
    rng, streams = random.Random(1), {}
    erased = {"middle": [1, 2, 9, 10], "end": [69, 70], "all": range(1, 71), "none": []}
    async with start_fleet() as fleet:
        connection = node_behind(fleet).connection
        for store, sequences in erased.items():
            name, prefix = await make(fleet, store)
            for size in range(70):  # every length that a checksum's last packet can have
                headers = rng.choice([None, {"Note": f"é: {size}", "Other": "1"}])
                await jetstream.persist(connection, prefix + "key", rng.randbytes(size), headers)
            for sequence in sequences:
                await jetstream.delete_message(connection, name, sequence)
            streams[name] = prefix
        streams.update([await make(fleet, "unused")])
        async with restored(fleet, tmp_path) as copy:
            for name, prefix in streams.items():
                before = await dump(connection, name)
                assert await dump(copy, name) == before
                assert (await jetstream.persist(copy, prefix + "key"))["seq"] == before[0] + 1


async def test_a_vast_gap_costs_nothing():
    messages = [SavedMessage("gap.key", 10**power, 10**18 + power, {}, b"x") for power in range(13)]
    config = {"name": "gap", "subjects": ["gap.>"], "storage": "file"}
    pieces = snapshot.encode(config, messages, last_sequence=10**13)
    async with scratch_server() as server, Connection.opened(server.access, "test") as connection:
        await loading.upload(connection, config, {"messages": 13, "last_seq": 10**13}, pieces)
        last, _, _, found = await dump(connection, "gap")
    assert (last, [one["seq"] for one in found]) == (10**13, [one.sequence for one in messages])


async def test_a_restore_outlasts_a_block_that_is_slow_to_encode():
    def messages():
        time.sleep(6)  # The server waits for five seconds.
        yield SavedMessage("slow.key", 1, 10**18, {}, b"x")

    config = {"name": "slow", "subjects": ["slow.>"], "storage": "file"}
    pieces, state = snapshot.encode(config, messages(), last_sequence=1), {"messages": 1}
    async with scratch_server() as server, Connection.opened(server.access, "test") as connection:
        await loading.upload(connection, config, state | {"last_seq": 1}, pieces, snapshot.FILLER)
        assert [one["seq"] for one in (await dump(connection, "slow"))[3]] == [1]


async def test_a_message_expires_when_it_would_have(start_fleet, tmp_path):
    async def keys(connection):
        return [one["subject"].removeprefix(prefix) for one in (await dump(connection, name))[3]]

    async with start_fleet() as fleet:
        connection = node_behind(fleet).connection
        name, prefix = await make(fleet, "timed", allow_msg_ttl=True, allow_atomic=True)
        batch = {"Nats-Batch-Id": "one", "Nats-Batch-Sequence": "1", "Nats-TTL": "1h"}
        connection.publish(prefix + "long", headers=batch)
        commit = {"Nats-Batch-Id": "one", "Nats-Batch-Sequence": "2", "Nats-Batch-Commit": "1"}
        await jetstream.persist(connection, prefix + "kept", headers=commit)
        await jetstream.persist(connection, prefix + "brief", headers={"Nats-TTL": "3s"})
        before = await dump(connection, name)
        async with restored(fleet, tmp_path) as copy, asyncio.timeout(30):
            while await keys(copy) != ["long", "kept"]:
                await asyncio.sleep(0.05)
            last, _, _, found = await dump(copy, name)
            assert (last, found) == (3, before[3][:2])
            config = (await jetstream.api(copy, f"STREAM.INFO.{name}"))["config"]
            assert config["allow_atomic"] and config["allow_msg_ttl"]


async def test_a_log_that_grows_meanwhile_keeps_its_length_for_each_subject(
    start_fleet, tmp_path, monkeypatch
):
    async def describe(copy, stream):
        if stream == name:
            await jetstream.persist(connection, prefix + "a")
            await copy.refresh(name, ">")
        return await original(copy, stream)

    original = StreamCopy.describe
    monkeypatch.setattr(StreamCopy, "describe", describe)
    async with start_fleet() as fleet:
        connection = node_behind(fleet).connection
        name, prefix = await make(fleet, "log", max_msgs_per_subject=2)
        for key in "abab":
            await jetstream.persist(connection, prefix + key)
        async with restored(fleet, tmp_path) as copy:
            assert [one["seq"] for one in (await dump(copy, name))[3]] == [2, 3, 4, 5]


async def test_no_key_is_missed_for_being_overwritten_meanwhile(start_fleet, tmp_path):
    async def overwrite():
        for turn in itertools.count(1):
            await asyncio.gather(*(store.put(key, b"%d" % turn) for key in keys))

    keys = [f"key{number}" for number in range(30)]
    async with start_fleet() as fleet:
        store = await fleet.store("notes")
        await asyncio.gather(*(store.put(key, b"0") for key in keys))
        writing = asyncio.create_task(overwrite())
        try:
            async with restored(fleet, tmp_path) as copy:
                found = (await dump(copy, store.stream))[3]
        finally:
            writing.cancel()
    assert sorted(one["subject"].rpartition(".")[2] for one in found) == sorted(keys)
    turns = [int(b64decode(one["data"])) for one in found]
    assert max(turns) - min(turns) <= 1


@pytest.mark.long
async def test_a_store_is_never_held_in_memory(start_fleet, tmp_path):
    value = random.Random(1).randbytes(20_000)
    async with start_fleet() as fleet, scratch_server(sync=False) as server:
        store = await fleet.store("log", history=True)
        for _ in range(100):
            await asyncio.gather(*(store.put("key", value) for _ in range(75)))
        tracemalloc.start()
        try:
            await backup(tmp_path / "fleet.zip", fleet.url, fleet=fleet.name)
            await restore(tmp_path / "fleet.zip", server.access)
            assert tracemalloc.get_traced_memory()[1] < 75_000_000  # half of the store
        finally:
            tracemalloc.stop()
        async with connect(server.access) as copy:
            entries = (await copy.store("log", history=True)).scan()
            assert sum([entry.value == value async for entry in entries]) == 7500
