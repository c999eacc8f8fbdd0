"""Calls to agents that are full: deadlocks, recursion and backpressure."""

import asyncio
import contextlib

import pytest

from covey.protocol import CallTimeout, Deadlock, RemoteError
from covey.runtime import Context, connect
from covey.runtime.worker import responder
from tests.probe import Work, probe
from tests.runtime.handlers import agent_with
from tests.support import node_behind, probes


async def test_a_call_back_into_a_full_agent_names_the_cycle(start_fleet):
    async def hop(route: list[str], ctx: Context):
        return route and await ctx.fleet.call(route[0], "hop", route[1:])

    roles = [agent_with(role, hop=hop) for role in "ab"]
    async with start_fleet(*roles, concurrency=1) as fleet:
        with pytest.raises(RemoteError, match=r"Deadlock.*a-0 -> b-0 -> a-0"):
            await fleet.call("a", "hop", ["b", "a"])
        assert await fleet.call("a", "hop", ["b"]) == []


async def test_two_calls_that_cross_deadlock_and_say_so(start_fleet):
    both = asyncio.Barrier(2)

    async def cross(other: str, ctx: Context):
        await both.wait()
        try:
            return await ctx.fleet.call(other, "fine")
        except Deadlock as error:
            return str(error)

    roles = [agent_with(role, cross=cross, fine=lambda: "fine") for role in "ab"]
    async with start_fleet(*roles, concurrency=1) as fleet:
        outcomes = await asyncio.gather(
            fleet.call("a", "cross", "b"), fleet.call("b", "cross", "a")
        )
    assert any("a-0 -> b-0" in outcome for outcome in outcomes)


async def test_waiting_on_a_slow_agent_is_no_deadlock(start_fleet, journal):
    async def ask(ctx: Context):
        return await ctx.fleet.call("probe", "work", Work(journal.path, 0.6))

    async def ask_twice(ctx: Context):
        return await asyncio.gather(ctx.fleet.call("b", "ask"), ctx.fleet.call("b", "ask"))

    roles = agent_with("a", twice=ask_twice), agent_with("b", ask=ask), probe
    async with start_fleet(*roles, concurrency=1) as fleet:
        assert len(await fleet.call("a", "twice")) == 2


async def test_endless_recursion_stops_at_the_depth_limit(start_fleet):
    async def again(ctx: Context):
        return await ctx.fleet.call("a", "again")

    async with start_fleet(agent_with(again=again), concurrency=100) as fleet:
        with pytest.raises(RemoteError, match="depth of nested calls is 65; the limit is 64"):
            await fleet.call("a", "again")


async def test_overload_waits_at_the_callers_and_nothing_is_lost(start_fleet, monkeypatch):
    monkeypatch.setattr(responder, "MOST_QUEUED", 2)
    gate, runs, loads = asyncio.Event(), [], []

    async def gated(number: int, ctx: Context):
        await gate.wait()
        runs.append(number)
        return number

    async with start_fleet(agent_with(gated=gated), concurrency=4) as fleet:
        async with contextlib.AsyncExitStack() as exits:
            opening = (connect(fleet.url, fleet=fleet.name) for _ in range(4))
            clients = [await exits.enter_async_context(client) for client in opening]
            calls = asyncio.gather(*(clients[n % 4].call("a", "gated", n) for n in range(200)))
            await asyncio.sleep(0.2)
            waits = await fleet.command("a-0", "waits", timeout=10)
            loads += [len(waits["running"]), len(waits["queued"])]
            gate.set()
            assert await calls == list(range(200))
    assert loads[0] <= 4 and loads[1] <= 2 and sorted(runs) == list(range(200))


async def test_calls_that_were_given_up_do_not_pile_up_before_a_blocked_agent(
    start_fleet, journal, monkeypatch
):
    monkeypatch.setattr("covey.runtime.calls.balance.MOST_BYTES", 10_000)
    async with start_fleet(probes(1)) as fleet:
        blocked = asyncio.ensure_future(fleet.call("probe", "block_loop", Work(journal.path, 1)))
        await journal.wait("start")
        sent = []
        node_behind(fleet).links.on_traffic(
            lambda source, target, envelopes: sent.extend(
                envelope
                for envelope in envelopes
                if envelope.method == "echo" and not blocked.done()
            )
        )
        for _ in range(20):
            with contextlib.suppress(CallTimeout):
                await fleet.call("probe", "echo", "x" * 4000, timeout=0.005)
        assert len(sent) <= 3
        await blocked
        assert await fleet.call("probe", "echo", 1, timeout=30) == 1
