"""Threads: reruns, changed graphs, queued input and expiry. Most tests run on both savers."""

import asyncio
from collections import Counter
from dataclasses import make_dataclass
from datetime import UTC, datetime

import pytest

from covey.workflows import (
    END,
    START,
    Command,
    GraphMismatch,
    InMemorySaver,
    InvalidAnswer,
    RunCancelled,
    Send,
    StateGraph,
    Superseded,
    interrupt,
    task,
)
from covey.workflows.log import retention
from tests.workflows.graphs import POINT, Log, Point, ask, chain, note, side_by_side, thread


async def test_a_stored_result_is_not_rerun_and_a_failed_node_keeps_its_key(saver):
    keys = []

    def succeed(state, runtime):
        keys.append(("good", runtime.idempotency_key))
        return {"log": ["good"]}

    def fail_once(state, runtime):
        keys.append(("bad", runtime.idempotency_key))
        if keys.count(keys[-1]) == 1:
            raise OSError("once")

    graph = side_by_side(good=succeed, bad=fail_once).compile(saver)
    with pytest.raises(OSError, match="once"):
        await graph.ainvoke({}, thread())
    assert await graph.ainvoke(None, thread()) == {"log": ["good"]}
    assert sorted((name, n) for (name, _), n in Counter(keys).items()) == [("bad", 2), ("good", 1)]
    assert len({key for _, key in keys}) == 2


async def test_a_wide_step_that_fails_reruns_only_the_failed_task(saver):
    calls = []

    async def work(number):
        calls.append(number)
        if calls == list(range(100)):
            raise OSError("once")
        return {"log": [str(number)]}

    builder = StateGraph(Log).add_node(work)
    builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(101)])
    with pytest.raises(OSError, match="once"):
        await builder.compile(saver).ainvoke({}, thread())
    assert (await builder.compile(saver).ainvoke(None, thread()))["log"] == list(
        map(str, range(101))
    )
    assert calls == [*range(101), 99]


async def test_durable_calls_are_made_once_however_often_their_node_reruns(saver):
    calls = []

    @task
    def charge(x: int) -> Point:
        calls.append(x)
        return Point(x, POINT.at)

    @task(key=str)
    async def confirm(x: int) -> str:
        calls.append(x)
        return interrupt(x) if x == 4 else "fine"

    def plain(state):
        points = [future.result() for future in [charge(1), charge(2)]]
        return {"log": [interrupt("?"), *(str(point.x) for point in points)]}

    async def waiting(state):
        order = (3, 4) if 3 not in calls else (4, 3)
        return {"log": sorted(await asyncio.gather(*map(confirm, order)))}

    graph = chain(plain=plain, waiting=waiting).compile(saver)
    await graph.ainvoke({}, thread())
    await graph.ainvoke(Command(resume="a"), thread())
    assert await graph.ainvoke(Command(resume="b"), thread()) == {"log": [*"a12b", "fine"]}
    assert Counter(calls) == {1: 1, 2: 1, 3: 1, 4: 2}


def test_a_durable_call_that_nobody_waits_for_still_fails_its_node():
    with pytest.raises(ZeroDivisionError):
        chain(a=lambda _: task(lambda: 1 / 0)() and None).compile().invoke({})


def test_a_durable_call_that_nobody_waits_for_still_fails_its_router():
    def router(state):
        task(lambda: 1 / 0)()
        return END

    with pytest.raises(ZeroDivisionError):
        chain(a=note("a")).add_conditional_edges("a", router).compile().invoke({})


async def test_a_cancel_reaches_the_durable_calls_that_a_node_left_running():
    began, ended = asyncio.Event(), asyncio.Event()

    @task
    async def endless():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def leave(state):
        endless()

    run = asyncio.create_task(chain(a=leave).compile().ainvoke({}))
    await began.wait()
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    await asyncio.wait_for(ended.wait(), 5)


def test_durable_calls_and_subgraphs_work_from_blocking_code():
    calls = []
    record = task(lambda text: calls.append(text) or text)
    inner = chain(first=lambda _: {"log": [record("inner").result()]}, ask=ask("?")).compile()
    graph = chain(outer=lambda _: inner.invoke({"log": [record("outer").result()]}))
    graph = graph.compile(InMemorySaver())
    graph.invoke({}, thread())
    assert graph.invoke(Command(resume="yes"), thread()) == {"log": ["outer", "inner", "yes"]}
    assert calls == ["outer", "inner"]


def fields(*more):
    return make_dataclass("State", [("count", int), *more])


def test_a_changed_graph_may_add_nodes_and_defaulted_fields():
    saver = InMemorySaver()
    chain(state=fields(), a=lambda _: interrupt("?")).compile(saver).invoke({"count": 1}, thread())
    grown = chain(
        state=fields(("step", int, 10)),
        a=lambda _: interrupt("?") and None,
        added=lambda state: {"count": state.count + state.step},
    )
    assert grown.compile(saver).invoke(Command(resume=True), thread()) == {"count": 11}


@pytest.mark.parametrize(
    ("state", "node", "problem"),
    [
        (fields(), "renamed", "the node 'a', which is gone"),
        (fields(("new", int)), "a", "'new' is new and has no default"),
        (Log, "a", "the field 'count', which the state no longer has"),
        (make_dataclass("State", [("count", str)]), "a", "'count' does not fit"),
    ],
)
def test_any_other_change_is_named_and_leaves_the_thread_intact(state, node, problem):
    saver = InMemorySaver()
    original = chain(state=fields(), a=lambda _: {"count": interrupt("?")}).compile(saver)
    original.invoke({"count": 1}, thread())
    before = original.get_state(thread())
    with pytest.raises(GraphMismatch, match=problem):
        chain(state=state, **{node: note("")}).compile(saver).invoke(Command(resume=2), thread())
    assert original.get_state(thread()) == before
    assert original.invoke(Command(resume=3), thread()) == {"count": 3}


async def test_input_to_a_busy_thread_queues_in_order(saver):
    async def echo(state):
        await asyncio.sleep(0.001)
        return {"log": [f"saw {state['log'][-1]}"]}

    graph = chain(echo=echo).compile(saver)
    runs = [asyncio.create_task(graph.ainvoke({"log": [str(n)]}, thread())) for n in range(12)]
    await runs[-1]
    assert runs[-1].result()["log"] == [text for n in range(12) for text in (str(n), f"saw {n}")]


async def test_blocking_callers_in_many_threads_lose_no_input(saver):
    graph = chain(a=note("a"), b=note("b")).compile(saver)
    await asyncio.gather(*(asyncio.to_thread(graph.invoke, {}, thread()) for _ in range(6)))
    assert (await graph.aget_state(thread())).values["log"] == ["a", "b"] * 6


async def test_queued_input_does_not_sweep_away_a_pause_that_nobody_has_seen(saver):
    async def slow_ask(state):
        await asyncio.sleep(0.2)
        interrupt("?")

    graph = chain(a=slow_ask).compile(saver)
    runs = (graph.ainvoke({"log": [text]}, thread()) for text in "12")
    first, second = await asyncio.gather(*runs, return_exceptions=True)
    assert second.pauses == [first["__interrupt__"][0].id]


async def test_a_resume_sent_twice_at_once_does_not_pass_the_next_breakpoint(saver):
    async def slow(state):
        await asyncio.sleep(0.2)

    graph = chain(slow=slow, pay=note("paid")).compile(saver, interrupt_before="*")
    await graph.ainvoke({}, thread())
    runs = (graph.ainvoke(None, thread()) for _ in range(2))
    assert isinstance((await asyncio.gather(*runs, return_exceptions=True))[1], InvalidAnswer)
    assert (await graph.aget_state(thread())).next == ("pay",)


async def test_values_and_fan_outs_larger_than_one_message_are_stored(saver):
    builder = StateGraph(Log).add_node("grow", lambda n: {"log": [f"{n:5000}"]})
    builder.add_conditional_edges(START, lambda _: [Send("grow", n) for n in range(500)])
    graph = builder.compile(saver)
    result = await graph.ainvoke({"log": ["x" * 1_500_000]}, thread())
    assert (await graph.aget_state(thread())).values == result and len(result["log"]) == 501


async def test_deleting_a_thread_stops_its_run_and_erases_it(saver):
    started = asyncio.Event()

    async def wait(state):
        if state["log"] == ["first"]:
            started.set()
            await asyncio.Event().wait()

    graph = chain(wait=wait).compile(saver)
    run = asyncio.create_task(graph.ainvoke({"log": ["first"]}, thread()))
    await started.wait()
    await saver.adelete_thread("t")
    with pytest.raises((Superseded, RunCancelled)):
        await run
    assert await saver.last("t") is None
    assert not saver.fleet or await saver.fleet.work.page("runs") == ([], "")
    assert await graph.ainvoke({"log": ["second"]}, thread()) == {"log": ["second"]}


async def test_idle_threads_expire_but_paused_ones_never_do():
    saver = InMemorySaver()
    builder = chain(a=lambda state: interrupt("?") if state["log"] else None, b=note("b"))
    graph = builder.compile(saver)
    await graph.ainvoke({}, thread("no ttl"))
    saver.ttl = 3600
    await graph.ainvoke({}, thread("done"))
    await graph.ainvoke({"log": ["ask"]}, thread("asking"))
    await graph.ainvoke({}, thread("held"), interrupt_before=["b"])
    now = await saver.now()
    assert await retention.expire(saver, now=now + 3000) == []
    assert await retention.expire(saver, now=now + 31 * 86400) == ["done"]
    assert all([await saver.last(id) for id in ("no ttl", "asking", "held")])


async def test_a_saver_with_a_ttl_sweeps_by_itself():
    graph = chain(a=note("a")).compile(InMemorySaver(ttl=0.01))
    await graph.ainvoke({}, thread())
    await asyncio.sleep(0.02)
    assert (await graph.aget_state(thread())).values == {}


def test_an_added_node_may_take_a_type_of_its_own():
    def place(point: Point):
        return {"log": [str(point.x)]}

    saver, builder = InMemorySaver(), chain(a=ask("?"))
    builder.compile(saver).invoke({}, thread())
    sent = Point(0, datetime.now(UTC))
    builder.add_node(place).add_conditional_edges("a", lambda _: Send("place", sent))
    assert builder.compile(saver).invoke(Command(resume="a"), thread()) == {"log": ["a", "0"]}
