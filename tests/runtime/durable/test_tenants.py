"""Priorities, tenants and their caps, and rescheduling."""

import asyncio
import time
from typing import TypedDict

import pytest

from covey.protocol import ConfigError
from covey.runtime import Agent, Context, RoleConfig
from covey.runtime.bus import jetstream
from covey.runtime.durable.fairness import AGING
from covey.runtime.launcher.config import FleetConfig, TenantRate
from covey.workflows import START, Runs, StateGraph
from tests.runtime.durable.clerk import Clerk
from tests.support import eventually, node_behind

timed = Agent("timed")


@timed.handler
async def span(seconds: float, ctx: Context):
    began = time.monotonic()
    await asyncio.sleep(seconds)
    return began, time.monotonic()


async def results(batch):
    return [result async for result in batch.results()]


async def test_higher_priority_goes_first_without_starving_the_rest(start_fleet):
    async with start_fleet(clerk := Clerk(), concurrency=1) as fleet:
        await fleet.submit("clerk", "hold", priority=5)
        await eventually(lambda: clerk.runs)
        batches = [
            await fleet.submit_many("clerk", "echo", range(40), prefix=name, priority=priority)
            for name, priority in [("low", -1), ("plain", 0), ("high", 5)]
        ]
        clerk.gate.set()
        for batch in batches:
            assert await results(batch) == list(range(40))
    order = [id.partition("-")[0] for id in clerk.runs][1:]
    assert order[: AGING - 2] == ["high"] * (AGING - 2)
    assert sorted(order[: 2 * AGING + 4]) == ["high"] * (2 * AGING + 2) + ["low", "plain"]
    assert set(clerk.runs.values()) == {1}


@pytest.mark.parametrize(("backlog", "other"), [("big", "sm.all *"), ("", "small"), ("big", "")])
async def test_a_backlog_does_not_delay_another_tenant(start_fleet, backlog, other):
    agent, began, gate = Agent("clerk"), [], asyncio.Semaphore(0)

    @agent.handler
    async def step(name):
        began.append(name)
        await gate.acquire()

    async with start_fleet(agent, concurrency=1) as fleet:
        await fleet.submit_many("clerk", "step", ["backlog"] * 500, tenant=backlog)
        await eventually(lambda: began)
        task = await fleet.submit("clerk", "step", "other", tenant=other)
        assert [t.id async for t in fleet.tasks.list(state="queued", tenant=other)] == [task.id]
        assert len([t async for t in fleet.tasks.list(state="running")]) == 1
        assert (await fleet.tasks.queues())[0].tenants == bool(backlog) + bool(other)
        gate.release()
        await eventually(lambda: len(began) == 2)
        assert began == ["backlog", "other"]
        await fleet.tasks.cancel(role="clerk")


async def test_many_tenants_leave_no_consumer_or_ticket(start_fleet):
    async with start_fleet(clerk := Clerk(), replicas=2, concurrency=8) as fleet:
        submits = (fleet.submit("clerk", "flaky", 1, tenant=f"t{n}", backoff=0) for n in range(60))
        for task in await asyncio.gather(*submits):
            await task.result()
        node, stream = node_behind(fleet), fleet.tasks.storage.queue.stream

        async def emptied():
            state = (await jetstream.api(node.connection, f"STREAM.INFO.{stream}"))["state"]
            return not state["messages"] and state["consumer_count"] == 2

        await eventually(emptied)
        assert not clerk.cancelled


class Named(TypedDict):
    name: str


async def test_runs_have_priorities_and_tenants(start_fleet):
    began, gate = [], asyncio.Event()

    async def note(state):
        began.append(state["name"])
        await gate.wait()

    graph = StateGraph(Named).add_node("note", note).add_edge(START, "note").compile()
    async with start_fleet(graph.as_agent("desk"), concurrency=1) as fleet:
        runs = Runs(fleet)
        started = [await runs.start("desk", {"name": "big"}, tenant="big") for _ in range(4)]
        await eventually(lambda: began)
        started.append(await runs.start("desk", {"name": "small"}, tenant="small"))
        started.append(await runs.start("desk", {"name": "urgent"}, priority=1))
        assert (await fleet.tasks.queues())[0].queued == 5
        gate.set()
        await asyncio.gather(*map(runs.wait, started))
    assert began == ["big", "urgent", "small", "big", "big", "big"]


async def test_caps_hold_across_replicas_for_each_tenant(start_fleet):
    role = RoleConfig(
        run=f"{__name__}:timed", replicas=2, tenant_concurrency=2, tenant_rate=TenantRate(4, 0.4)
    )
    async with start_fleet(FleetConfig(agents={"timed": role}, metrics=False)) as fleet:
        batches = [await fleet.submit_many("timed", "span", [0.03] * 10, tenant=t) for t in "ab"]
        for batch in batches:
            spans = sorted(await results(batch))
            assert max(sum(b <= at < e for b, e in spans) for at, _ in spans) <= 2
            assert all(
                later[0] - first[0] >= 0.4 for first, later in zip(spans, spans[4:], strict=False)
            )


async def test_a_delayed_task_is_rescheduled_and_a_handle_says_who_made_it(start_fleet):
    async with start_fleet(clerk := Clerk()) as fleet:
        made = await fleet.submit("clerk", "echo", 1, id="a-1", delay=3600, tenant="t")
        found = await fleet.submit("clerk", "echo", 1, id="a-1")
        assert (made.created, found.created) == (True, False)
        batch = await fleet.submit_many("clerk", "echo", range(3), prefix="a")
        assert [task.created for task in batch] == [True, False, True]
        before = (await made.status()).due
        assert await made.reschedule(7200)
        assert (await made.status()).due > before + 3599
        assert await made.reschedule(0)
        assert await made.result() == 1
        assert not await made.reschedule(0)
        assert clerk.runs["a-1"] == 1
        for wrong in ({"priority": 1001}, {"priority": "high"}, {"tenant": 7}):
            with pytest.raises(ConfigError, match="priority"):
                await fleet.submit("clerk", "echo", 1, **wrong)
