"""Snapshots, tails, stacks and the log of events."""

import asyncio
import contextlib
import os
import signal
import time

import pytest

from covey.protocol import ConfigError, CoveyError, RemoteError, UnknownTarget
from covey.runtime import FleetEvent, relay
from covey.runtime.bus.connection import NoResponders
from covey.runtime.observability import tail as taps
from covey.runtime.observability.inspection import inspect
from covey.runtime.observing.snapshot import Snapshots
from covey.topologies import Star
from tests.runtime.observability.agents import reader
from tests.support import eventually, member, node_behind


@contextlib.asynccontextmanager
async def tailing(fleet, **filters):
    """What a tail sees, from the moment that every member copies to it."""
    seen = []

    async def follow():
        async for sighting in taps.tail(node_behind(fleet), **filters):
            seen.append(sighting)

    following = asyncio.create_task(follow())
    for _ in range(3):  # commands to a member keep their order, and its taps are asked for by then
        await asyncio.gather(*(fleet.command(m.id, "ping") for m in fleet.members()))
    try:
        yield seen
    finally:
        following.cancel()


async def test_a_snapshot_has_each_members_work_and_each_edges_traffic(start_fleet):
    async with start_fleet(reader, relay, topology=Star(hub="relay")) as fleet:
        snapshots = Snapshots(fleet)
        await fleet.call("reader", "echo")
        first = await snapshots.take()
        for _ in range(9):
            await fleet.call("reader", "echo")
        second = await snapshots.take()
    assert (second.topology, second.hub, second.connected) == ("star", "relay-0", True)
    before, after = ({m.id: m.activity for m in taken.members} for taken in (first, second))
    assert (before["reader-0"].handled.total, before["reader-0"].handled.per_second) == (1, 0)
    assert after["reader-0"].handled.total == 10
    assert after["reader-0"].handled.per_second > 0
    assert after["relay-0"].relayed.total == 20
    assert {(edge.source, edge.target): edge.envelopes.total for edge in second.edges} == {
        ("client", "relay-0"): 10,
        ("relay-0", "reader-0"): 10,
        ("reader-0", "relay-0"): 10,
        ("relay-0", "client"): 10,
    }
    assert all(edge.bytes.per_second > edge.envelopes.per_second > 0 for edge in second.edges)


async def test_a_tail_follows_one_call_over_every_edge(start_fleet):
    async with start_fleet(reader, relay, topology=Star(hub="relay")) as fleet:
        wanted = "call-1"
        node_behind(fleet).ids = iter(["call-10", wanted])
        async with tailing(fleet, correlation_id=wanted) as seen:
            await fleet.call("reader", "echo", "other")
            await fleet.call("reader", "echo", "mine")
            await eventually(lambda: len(seen) == 4)
    assert [(s.source, s.target, s.type, s.hops) for s in sorted(seen, key=lambda s: s.time)] == [
        (fleet.id, "relay-0", "request", 0),
        ("relay-0", "reader-0", "request", 1),
        ("reader-0", "relay-0", "response", 0),
        ("relay-0", fleet.id, "response", 1),
    ]
    assert {(s.correlation_id, s.attempt, s.preview) for s in seen} == {(wanted, 1, '"mine"')}


async def test_a_tail_follows_a_task_through_its_attempts(start_fleet):
    async with start_fleet(reader) as fleet, tailing(fleet, correlation_id="job-*") as seen:
        await (await fleet.submit("reader", "echo", id="other")).result()
        await (await fleet.submit("reader", "echo", "mine", id="job-a")).result()
        await fleet.submit("reader", "fail", id="job-b", retries=1, backoff=0.01)
        await eventually(lambda: len(seen) == 6)
    assert [(s.source, s.kind, s.attempt) for s in seen] == [
        *[("tasks", "call", 1), ("reader-0", "ok", 1)],
        *[("tasks", "call", 1), ("reader-0", "error", 1)],
        *[("tasks", "call", 2), ("reader-0", "error", 2)],
    ]
    assert seen[1].preview == '"mine"' and "no such page" in seen[-1].preview


async def test_a_tail_of_one_member_says_what_it_could_not_show(start_fleet, monkeypatch):
    monkeypatch.setattr(taps, "MOST_A_SECOND", 5)
    async with start_fleet(reader, replicas=2) as fleet:
        with pytest.raises(UnknownTarget, match="Did you mean 'reader'"):
            await anext(taps.tail(node_behind(fleet), target="raeder"))
        async with tailing(fleet, target="reader-1") as seen:
            await fleet.call("reader-0", "echo")
            assert [n async for n in fleet.map("reader-1", "echo", range(50))] == [*range(50)]
            shown = len(seen)
            await asyncio.sleep(1)  # the allowance is by the second
            await fleet.call("reader-1", "echo")
            await eventually(lambda: len(seen) + sum(s.missed for s in seen) >= 102)
        assert shown < 100
        assert all("reader-1" in (s.source, s.target) for s in seen)


async def test_a_tail_does_not_hide_that_a_receiver_is_gone(start_fleet):
    async with start_fleet(reader) as fleet, tailing(fleet):
        with pytest.raises(NoResponders):
            await node_behind(fleet).connection.request(
                node_behind(fleet).subjects.hop("gone", "me"), timeout=10
            )


async def test_a_tap_ends_when_its_watcher_stops_asking(start_fleet, monkeypatch):
    monkeypatch.setattr(taps, "_LEASE", 0)
    async with start_fleet(reader) as fleet, tailing(fleet) as seen:
        await fleet.call("reader", "echo")
        await fleet.command("reader-0", "ping")
        assert seen == []


async def test_inspection_shows_where_each_piece_of_work_stands(start_fleet):
    async with start_fleet(reader, replicas=2, concurrency=4) as fleet:
        chunks = fleet.stream("reader-0", "trickle")
        await anext(chunks)
        calls = [
            asyncio.create_task(fleet.call("reader-0", method, payload))
            for method, payload in [
                ("hang", None),
                ("hang_in_thread", None),
                ("pass_on", ["reader-1", "hang", None]),
            ]
        ]
        echo = fleet.call("reader-1", "pass_on", ["reader-0", "echo", None])
        calls.append(asyncio.create_task(echo))

        async def settled():
            found = await inspect(fleet.view, fleet.command, "reader-0")
            deep = all("agents.py" in "".join(work.stack) for work in found.work[:4])
            return found.queued and deep and found.work[3].awaits and found

        found = await eventually(settled)
        work = {work.method: work for work in found.work}
        assert (found.running, found.queued) == (4, 1)
        assert "in hang: await deep_inside()" in work["hang"].stack[0]
        assert "in deep_inside" in work["trickle"].stack[1]
        assert "in hang_in_thread" in work["hang_in_thread"].stack[0]
        assert work["pass_on"].awaits == ["reader-1"]
        assert (work["echo"].age_seconds, work["echo"].sender) == (None, "reader-1")
        assert work["trickle"].age_seconds > work["hang"].age_seconds > 0
        with pytest.raises(ConfigError, match="reader-1"):
            await inspect(fleet.view, fleet.command, "reader")
        for call in calls:
            call.cancel()
        await chunks.aclose()


async def test_a_blocked_member_is_inspected_and_its_death_explained(launched, journal):
    async with launched() as (_, fleet):
        work = {"journal": journal.path, "seconds": 60}
        call = asyncio.create_task(fleet.call("reader", "block_loop", work))
        (start,) = await journal.wait("start")
        found = await inspect(fleet.view, fleet.command, "reader-0")
        assert found.blocked_by == start["key"]
        assert "in block_loop" in found.work[0].stack[0]

        pid = member(fleet, "reader-0").pid
        os.kill(pid, signal.SIGSTOP)
        await eventually(lambda: fleet.view.dead)
        with pytest.raises(CoveyError, match="reader-0 is dead: its heartbeats stopped"):
            await inspect(fleet.view, fleet.command, "reader-0")
        call.cancel()
        os.kill(pid, signal.SIGKILL)

        async def story():
            told = {event.kind: str(event) async for event in fleet.events()}
            return "recovered" in told and told

        told = await eventually(story)
        assert told["suspect"] == "reader-0 has gone silent"
        assert told["dead"] == "reader-0 died: its heartbeats stopped"
        assert told["reassigned"] == "work on reader-0 moved to other replicas (calls=1)"
        assert told["recovered"].startswith("reader-0 is ready again")


async def test_a_flood_of_failures_is_stored_as_the_first_and_a_sum(start_fleet):
    async with start_fleet(name=(name := f"flood-{time.time_ns()}")) as watcher:
        async with start_fleet(reader, name=name) as fleet:
            for _ in range(200):
                with pytest.raises(RemoteError):
                    await fleet.call("reader", "fail")
        events = [event async for event in watcher.events() if event.kind == "failed"]
        assert events[0].details["count"] == 1
        assert str(events[0]).startswith("fail failed on reader-0: ValueError: no such page (")
        assert sum(event.details["count"] for event in events) == 200
        assert len(events) < 10


async def test_events_since_a_time_are_found_without_reading_those_before(start_fleet):
    async with start_fleet() as fleet:
        log = node_behind(fleet).events
        for number in range(40):
            fleet.emit("kept" if number % 4 else "erased")
        while await log.latest() < 40:
            await asyncio.sleep(0.01)
        await log._store.purge("erased")
        events, scan, starts = [event async for event in log.read()], log._store.scan, []
        log._store.scan = lambda after: starts.append(after) or scan(after=after)
        for since in (1, *(event.time for event in events[::7]), events[-1].time + 1):
            later = [event for event in events if event.time >= since]
            assert [event async for event in log.read(since=since)] == later
            unskipped = [event for event in events if event.revision > starts[-1]]
            assert all(event.time > since - 2e-5 for event in unskipped)


def test_an_event_of_any_shape_can_be_told():
    assert str(FleetEvent("deployed", "me", {"version": "{x}"})) == "deployed (version={x})"
    assert str(FleetEvent("dead", "me", {"member": "a-0"})) == "dead (member=a-0)"
