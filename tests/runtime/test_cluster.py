"""A fleet on a real three-node cluster. An election takes NATS 4 to 9 s."""

import asyncio
import shutil
import tempfile

import pytest
from msgspec.structs import replace

from covey.bench.cluster import scratch_cluster
from covey.runtime import Agent, connect
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.testing import FleetStarter
from tests.support import eventually, node_behind, probes

echo = Agent("echo")


@echo.handler
async def say(text):
    return text


@pytest.fixture
async def cluster():
    async with scratch_cluster(sync=False) as cluster:
        yield cluster


async def copies(fleet):
    streams = await jetstream.api(
        node_behind(fleet).connection, "STREAM.LIST", {"subject": f"covey.{fleet.name}.>"}
    )
    return {stream["config"]["num_replicas"] for stream in streams["streams"]}


def node_of(cluster, connection):
    return [s.access.url for s in cluster.servers].index(f"nats://{connection.server}")


async def test_streams_have_three_copies_or_as_many_as_their_fleet_was_given(cluster):
    async with FleetStarter(cluster.access)(echo) as fleet:
        assert await fleet.call("echo", "say", "hello") == "hello"
        assert await copies(fleet) == {3}
    async with FleetStarter(replace(cluster.access, stream_replicas=1))(echo) as lean:
        async with connect(cluster.access, fleet=lean.name) as client:
            await client.store("later")
            assert await copies(client) == {1}
        async with FleetStarter(cluster.access)(probes(0, stream_replicas=3), name=lean.name):
            assert await copies(lean) == {3}


async def test_fleets_that_measure_a_clusters_room_at_once_agree(cluster):
    start = FleetStarter(cluster.access)
    async with start(echo, name="one") as one, start(echo, name="other") as other:
        logs = [node_behind(fleet).events for fleet in (one, other)]
        rooms = {await logs[0].measure_room()}
        for _ in range(5):
            rooms.update(await asyncio.gather(*(log.measure_room() for log in logs)))
        [room] = rooms
        assert room <= shutil.disk_usage(tempfile.gettempdir()).total


async def test_a_new_stream_can_be_used_at_once_though_the_clusters_leader_lags(
    cluster, monkeypatch
):
    """The lag is simulated, since a real one is rare: the leader misses three requests."""
    api, lag = jetstream.api, 0

    async def lagging(connection, verb, *args, **options):
        nonlocal lag
        if lag and verb.startswith(("STREAM.NAMES", "STREAM.MSG.GET")):
            lag -= 1
            if verb == "STREAM.NAMES":
                return {"streams": None, "total": 0}
            raise jetstream.Refused(jetstream.NO_STREAM, "stream not found")
        return await api(connection, verb, *args, **options)

    monkeypatch.setattr(jetstream, "api", lagging)
    async with Connection.opened(cluster.access, "test") as connection:
        for _ in ("made", "found"):
            lag = 3
            await jetstream.ensure_stream(connection, "new", num_replicas=1)
            assert await jetstream.get_message(connection, "new", last_by_subj="new") is None
        for _ in ("deleted", "gone already"):
            await jetstream.delete_stream(connection, "new")
        assert await jetstream.stream_names(connection, "new") == []


@pytest.mark.long
async def test_a_scan_is_whole_even_if_it_is_served_by_a_copy_that_lags(cluster):
    async with FleetStarter(cluster.access)(echo) as fleet:
        store = await fleet.store("notes")
        for count in range(1, 100):
            await asyncio.gather(*(store.put(f"{count}.{n}", b"x" * 20_000) for n in range(8)))
            assert len([entry async for entry in store.scan(f"{count}.*")]) == 8


@pytest.mark.long
async def test_batches_reads_and_erasures_agree_from_every_server(cluster):
    async with FleetStarter(cluster.access)(echo) as fleet:
        log, keys = await fleet.store("log", history=True), [f"k{n}" for n in range(50)]
        for server in cluster.servers:
            async with connect(
                replace(cluster.access, url=server.access.url), fleet=fleet.name
            ) as client:
                theirs = await client.store("log", history=True)
                for _ in range(10):
                    written = await asyncio.gather(*(log.put(key, b"", expect=0) for key in keys))
                    entries = await asyncio.gather(*map(theirs.get, keys))
                    assert [entry.revision for entry in entries] == written
                    assert await theirs.newest(limit=20) == entries[:29:-1]
                    assert await theirs.count() == 50
                    await log.purge(">")
                    assert [entry async for entry in theirs.scan()] == []


@pytest.mark.long
async def test_a_task_whose_ticket_the_cluster_lost_still_runs(cluster):
    async with FleetStarter(cluster.access)(echo) as fleet:
        await fleet.tasks.pause("echo")
        task = await fleet.submit("echo", "say", "found")
        queue = node_behind(fleet).subjects.stream("queue")
        assert (await jetstream.api(node_behind(fleet).connection, f"STREAM.PURGE.{queue}"))[
            "purged"
        ]
        await fleet.tasks.resume("echo")
        assert await task.result(timeout=60) == "found"


@pytest.mark.long
async def test_a_write_and_a_call_outlive_the_streams_leader(cluster):
    async with FleetStarter(cluster.access)(echo, replicas=2) as fleet:
        store = await fleet.store("notes")
        revision = await store.put("key", b"before")
        await cluster.kill(await cluster.leader(store.stream))
        await store.put("key", b"after", expect=revision)
        assert await fleet.call("echo", "say", 1) == 1


@pytest.mark.long
async def test_processes_leave_a_server_that_is_cut_off_from_its_cluster(cluster):
    async with FleetStarter(cluster.access)(echo, replicas=3) as fleet:
        store = await fleet.store("notes")
        cut_off = node_of(cluster, node_behind(fleet).connection)
        cluster.isolate(cut_off)
        await store.put("key", b"written")
        assert node_of(cluster, node_behind(fleet).connection) != cut_off

        async def all_answer():
            await asyncio.sleep(0.5)
            return len((await fleet.gather("echo", "say", 1, timeout=2)).answers) == 3

        await eventually(all_answer, within=60)
