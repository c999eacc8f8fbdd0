"""Sleeps, signals, time-outs and back-offs: in process, direct on a fleet, and served."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from covey.protocol import LimitExceeded
from covey.workflows import (
    START,
    Command,
    InMemorySaver,
    InvalidAnswer,
    InvalidGraph,
    InvalidValue,
    JetStreamSaver,
    PauseTimeout,
    RetryPolicy,
    RunCancelled,
    RunFailed,
    Runs,
    StateGraph,
    UnknownThread,
    interrupt,
    sleep,
    task,
    wait_for,
)
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Cancelled
from tests.workflows.graphs import Log, chain, side_by_side

DAY = 86_400
T = {"configurable": {"thread_id": "t"}}


def nap(duration):
    def node(state):
        sleep(duration)
        return {"log": ["slept"]}

    return node


def hear(name="paid", **options):
    def node(state):
        try:
            return {"log": [str(wait_for(name, **options))]}
        except PauseTimeout:
            return {"log": ["no signal"]}

    return node


def ask(timeout):
    def node(state):
        try:
            return {"log": [interrupt("Ship it?", timeout=timeout)]}
        except PauseTimeout:
            return {"log": ["no answer"]}

    return node


async def reaches(runs, status, thread="t"):
    async with asyncio.timeout(10):
        while (summary := await runs.summary(thread)).status != status:
            await asyncio.sleep(0.005)
    return summary


async def until_waiting(saver):
    journal = Journal(saver, "t")
    async with asyncio.timeout(10):
        while journal.thread.status != "waiting":
            await asyncio.sleep(0.005)
            await journal.refresh()


@pytest.mark.parametrize("checkpointer", [lambda: None, InMemorySaver])
def test_a_sleep_is_never_short_in_process(checkpointer):
    inner = chain(a=nap(timedelta(seconds=0.02)), b=nap(datetime.now(UTC))).compile()
    graph = chain(inner=inner, c=hear(timeout=0.02)).compile(checkpointer())
    began = time.monotonic()
    assert graph.invoke({}, T)["log"] == ["slept", "slept", "no signal"]
    assert time.monotonic() - began >= 0.04


@pytest.mark.parametrize("duration", [datetime(2030, 1, 1), "1h", float("nan"), 1e300, None, True])
def test_a_duration_that_is_none_is_refused(duration):
    with pytest.raises(InvalidValue, match=r"zone|Give seconds"):
        chain(a=nap(duration)).compile().invoke({})


def test_waiting_for_ever_with_no_thread_is_refused():
    with pytest.raises(InvalidGraph, match="checkpointer"):
        chain(a=hear()).compile().invoke({})


async def test_signals_are_buffered_and_each_used_once(saver):
    graph = chain(a=hear("go"), b=hear(), c=hear(), d=hear(timeout=0)).compile(saver)
    with pytest.raises(UnknownThread):
        await saver.asignal("t", "paid")
    run = asyncio.create_task(graph.ainvoke({}, T))
    await until_waiting(saver)
    sent = [await saver.asignal("t", "paid", n, idempotency_key=key) for n, key in enumerate("aab")]
    await saver.asignal("t", "go")
    assert sent == [True, False, True]
    assert (await run)["log"] == ["None", "0", "2", "no signal"]


def test_a_thread_buffers_a_thousand_signals():
    graph = chain(a=lambda state: None).compile(saver := InMemorySaver())
    graph.invoke({}, T)
    for _ in range(1000):
        saver.signal("t", "x")
    with pytest.raises(LimitExceeded, match="1,000"):
        saver.signal("t", "x")


async def test_a_late_answer_to_a_direct_run_finds_the_time_out(saver):
    graph = chain(a=ask(DAY), b=ask(0)).compile(saver)
    await graph.ainvoke({}, T)
    await graph.ainvoke(Command(resume="early"), T)
    assert (await graph.ainvoke(Command(resume="late"), T))["log"] == ["early", "no answer"]


async def test_a_direct_run_on_a_fleet_follows_a_skip(start_fleet):
    async with start_fleet() as fleet:
        graph = chain(a=nap(DAY)).compile(saver := JetStreamSaver(fleet))
        run = asyncio.create_task(graph.ainvoke({}, T))
        await until_waiting(saver)
        await fleet.skip(DAY)
        assert (await run)["log"] == ["slept"]


async def test_a_served_run_rests_while_it_waits(start_fleet):
    graph = chain(a=nap(3 * DAY), b=hear(timeout=DAY), c=hear(timeout=DAY)).compile()
    async with start_fleet(graph.as_agent("g", ttl=60), concurrency=1) as fleet:
        runs = Runs(fleet)
        run = await runs.start("g", {}, thread_id="t")
        await fleet.skip(2 * DAY)
        [summary] = await runs.threads(status="waiting")
        assert [(wait.kind, wait.node) for wait in summary.waits] == [("sleep", "a")]
        assert [(q.queued, q.running, q.waiting) for q in await fleet.tasks.queues()] == [(0, 0, 1)]
        await runs.signal("t", "paid", 5)
        await fleet.skip(DAY)
        async for event in runs.events("t", run.run_id, kinds=["waiting"]):
            if event.data[0]["node"] == "c":
                break
        await fleet.skip(DAY)
        assert (await runs.wait(run)).values["log"] == ["slept", "5", "no signal"]
        assert not [event async for event in runs.events("t", kinds=["adopted"])]


async def test_a_pause_times_out_ahead_of_the_input_that_waits_behind_it(start_fleet):
    async with start_fleet(chain(a=ask(DAY)).compile().as_agent("g")) as fleet:
        runs = Runs(fleet)
        first = await runs.wait(await runs.start("g", {}, thread_id="t"))
        behind = await runs.start("g", {"log": ["next"]}, thread_id="t")
        await fleet.skip(DAY)
        assert (await runs.wait(behind)).values["log"] == ["no answer", "next"]
        with pytest.raises(InvalidAnswer):
            await runs.resume("t", "late", pause=first.interrupts[0].id)
        # An answer that came in time counts, however late a replica gets to it.
        await fleet.tasks.pause("g")
        answered = await runs.resume("t", "yes")
        await fleet.skip(2 * DAY)
        await fleet.tasks.resume("g")
        assert (await runs.wait(answered)).values["log"][-1] == "yes"


async def test_a_signal_reaches_a_branch_beside_a_pause(start_fleet):
    graph = side_by_side(a=ask(None), b=hear(), c=nap(DAY)).compile()
    async with start_fleet(graph.as_agent("g")) as fleet:
        runs = Runs(fleet)
        assert (await runs.wait(await runs.start("g", {}, thread_id="t"))).status == "paused"
        await runs.signal("t", "paid", 5)
        run = await runs.resume("t", "yes")
        assert [wait.node for wait in (await reaches(runs, "waiting")).waits] == ["c"]
        await fleet.skip(DAY)
        assert (await runs.wait(run)).values["log"] == ["yes", "5", "slept"]


async def test_a_cancelled_wait_uses_no_signal(start_fleet):
    async with start_fleet(chain(a=hear()).compile().as_agent("g")) as fleet:
        runs = Runs(fleet)
        run = await runs.start("g", {}, thread_id="t")
        await reaches(runs, "waiting")
        await runs.cancel("t")
        with pytest.raises(RunCancelled):
            await runs.wait(run)
        await runs.signal("t", "paid", 1)
        assert (await runs.wait(await runs.start("g", {}, thread_id="t"))).values["log"] == ["1"]


async def test_a_run_ends_although_its_canceller_died_midway(start_fleet, monkeypatch):
    async with start_fleet(chain(a=hear()).compile().as_agent("g")) as fleet:
        runs, post = Runs(fleet), Journal.post
        run = await runs.start("g", {}, thread_id="t")
        await fleet.skip(0)

        async def post_and_die(journal, *records):
            await post(journal, *records)
            if isinstance(records[0], Cancelled):
                raise ConnectionAbortedError

        monkeypatch.setattr(Journal, "post", post_and_die)
        with pytest.raises(ConnectionAbortedError):
            await runs.cancel("t")
        await fleet.skip(60)
        with pytest.raises(RunCancelled):
            await runs.wait(run)


@pytest.mark.parametrize("in_a_task", [False, True])
async def test_a_long_back_off_rests_and_keeps_its_count(start_fleet, in_a_task):
    policy, tries = RetryPolicy(DAY, 1, DAY, max_attempts=3, jitter=False), []

    def flaky(state):
        tries.append(1)
        raise ConnectionError("down")

    durable = task(flaky, retry_policy=policy)
    builder = StateGraph(Log).add_edge(START, "a")
    if in_a_task:
        builder.add_node("a", lambda state: durable({}).result())
    else:
        builder.add_node("a", flaky, retry_policy=policy)
    async with start_fleet(builder.compile().as_agent("g")) as fleet:
        runs = Runs(fleet)
        run = await runs.start("g", {}, thread_id="t")
        events = runs.events("t", run.run_id, kinds=["waiting"])
        async for event in events:
            assert event.data[0]["kind"] == "retry"
            await fleet.skip(DAY)
        with pytest.raises(RunFailed, match="down"):
            await runs.wait(run)
    assert len(tries) == 3
