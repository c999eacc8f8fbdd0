"""Checkpoints, pauses and queues. Most run on both savers."""

import asyncio
import operator
from collections import Counter
from dataclasses import dataclass, make_dataclass
from datetime import UTC, datetime
from enum import Enum
from random import Random
from typing import Annotated, Any, Literal, TypedDict

import pydantic
import pytest

from covey.workflows import (
    END,
    START,
    Command,
    GraphMismatch,
    InMemorySaver,
    InvalidAnswer,
    InvalidValue,
    Message,
    MessagesState,
    RunCancelled,
    Send,
    StateGraph,
    Superseded,
    UnknownThread,
    WorkflowError,
    add_messages,
    codec,
    interrupt,
    task,
)
from covey.workflows.engine import session
from covey.workflows.log import retention
from tests.workflows.graphs import Log, chain, collect, note, side_by_side, thread


def ask(question):
    return lambda state: {"log": [interrupt(question)]}


@dataclass
class Point:
    x: int
    at: datetime


class Note(pydantic.BaseModel):
    text: str


class Rich(TypedDict):
    points: Annotated[list[Point], operator.add]
    notes: Annotated[list[Note], lambda notes, one: [*notes, one]]
    pair: tuple[int, str]
    tags: set[str]
    by_number: dict[int, bytes]
    anything: Any


POINT = Point(1, datetime(2020, 1, 2, tzinfo=UTC))


async def test_values_pending_writes_and_sends_come_back_with_their_types(saver):
    def fan(state):
        return [Send("sent", {"points": [POINT]}), Send("typed", POINT), "write"]

    def sent(state):
        interrupt("go on?")
        return {"points": state["points"]}

    def typed(point: Point):
        interrupt("go on?")
        return {"points": [point]}

    given = {"pair": (1, "a"), "tags": {"x"}, "by_number": {1: b"\xff"}}
    builder = StateGraph(Rich).add_node(sent).add_node(typed).add_conditional_edges(START, fan)
    graph = builder.add_node("write", lambda _: {"notes": Note(text="n")}).compile(saver)
    pauses = (await graph.ainvoke(given, thread()))["__interrupt__"]
    result = await graph.ainvoke(Command(resume={pause.id: True for pause in pauses}), thread())
    assert result == {**given, "points": [POINT, POINT], "notes": [Note(text="n")]}
    assert (await graph.aget_state(thread())).values == result


@pytest.mark.parametrize(
    "update",
    [
        {"anything": POINT},
        {"anything": {1: "key would turn into text"}},
        {"anything": object()},
        {"anything": float("nan")},
        {"pair": "text"},
        {"points": [{"x": "one"}]},
    ],
)
def test_a_value_that_would_not_come_back_is_refused_by_name(update):
    graph = chain(state=Rich, a=lambda _: update).compile(InMemorySaver())
    with pytest.raises(InvalidValue, match=repr(next(iter(update)))):
        graph.invoke({"tags": {"kept"}}, thread())
    assert graph.get_state(thread()).values["tags"] == {"kept"}


def test_a_live_run_sees_the_types_that_a_resumed_one_would():
    graph = chain(state=Rich, a=lambda state: {"anything": state["points"][0].x})
    given = {"points": [{"x": 4, "at": "2020-01-02T00:00:00Z"}]}
    assert graph.compile(InMemorySaver()).invoke(given, thread())["anything"] == 4


async def test_history_has_nodes_times_and_durations_and_filters_by_time(saver):
    async def slow(state):
        await asyncio.sleep(0.01)

    graph = chain(a=note("a"), slow=slow, c=note("c")).compile(saver)
    await graph.ainvoke({}, thread())
    history = await collect(graph.aget_state_history(thread()))
    assert [s.metadata["nodes"] for s in history] == [["c"], ["slow"], ["a"], [START]]
    assert [s.values["log"] for s in history] == [["a", "c"], ["a"], ["a"], []]
    assert [s.parent_config for s in history] == [*(s.config for s in history[1:]), None]
    assert history[1].metadata["duration"] >= history[2].tasks[0].duration > 0.005
    assert history[3].tasks[0].result == {"log": ["a"]}

    async def select(**filters):
        return await collect(graph.aget_state_history(thread(), **filters))

    moment = datetime.fromisoformat(history[1].created_at)
    assert await select(since=moment) == history[:2]
    assert await select(until=moment, limit=2) == history[1:3]
    assert await select(before=history[1].config, filter={"source": "input"}) == history[3:]
    assert await graph.aget_state(history[2].config) == history[2]


async def test_a_fork_leaves_the_first_branch_in_the_history(saver):
    graph = chain(a=note("a"), b=note("b")).compile(saver)
    await graph.ainvoke({}, thread())
    end, after_a, _ = await collect(graph.aget_state_history(thread()))
    fork = await graph.aupdate_state(after_a.config, {"log": ["edit"]})
    assert await graph.ainvoke(None, fork) == {"log": ["a", "edit", "b"]}
    assert (await graph.aget_state(fork)).parent_config == after_a.config
    assert (await graph.aget_state(end.config)).values == {"log": ["a", "b"]}
    with pytest.raises(UnknownThread, match="no checkpoint '99'"):
        await graph.ainvoke(None, thread(checkpoint_id="99"))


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


def test_a_node_cannot_swallow_a_pause():
    async def careless(state):
        await asyncio.gather(task(interrupt)("?"), return_exceptions=True)
        return {"log": ["went on"]}

    result = chain(a=careless).compile(InMemorySaver()).invoke({}, thread())
    assert (result["log"], result["__interrupt__"][0].value) == ([], "?")


def test_durable_calls_and_subgraphs_work_from_blocking_code():
    calls = []
    record = task(lambda text: calls.append(text) or text)
    inner = chain(first=lambda _: {"log": [record("inner").result()]}, ask=ask("?")).compile()
    graph = chain(outer=lambda _: inner.invoke({"log": [record("outer").result()]}))
    graph = graph.compile(InMemorySaver())
    graph.invoke({}, thread())
    assert graph.invoke(Command(resume="yes"), thread()) == {"log": ["outer", "inner", "yes"]}
    assert calls == ["outer", "inner"]


async def test_each_pause_has_its_own_id_and_each_answer_is_used_once(saver):
    graph = side_by_side(a=ask("a?"), b=ask("b?")).compile(saver)
    a, b = (await graph.ainvoke({}, thread()))["__interrupt__"]
    assert (await graph.aget_state(thread())).interrupts == (a, b)
    with pytest.raises(InvalidAnswer, match=f"{a.id}, {b.id}") as refusal:
        await graph.ainvoke(Command(resume="which?"), thread())
    assert refusal.value.pauses == [a.id, b.id]
    assert (await graph.ainvoke(Command(resume={b.id: "B"}), thread()))["__interrupt__"] == [a]
    with pytest.raises(InvalidAnswer, match="already answered"):
        await graph.ainvoke(Command(resume={b.id: "again"}), thread())
    assert await graph.ainvoke(Command(resume="A"), thread()) == {"log": ["A", "B"]}
    with pytest.raises(InvalidAnswer, match="nothing to answer"):
        await graph.ainvoke(Command(resume="late"), thread())


async def test_an_answer_sent_twice_at_once_never_reaches_the_next_pause(saver):
    async def first(state):
        answer = interrupt("first?")
        await asyncio.sleep(0.05)
        return {"log": [answer]}

    graph = chain(first=first, second=ask("second?")).compile(saver)
    await graph.ainvoke({}, thread())
    answers = (graph.ainvoke(Command(resume="yes"), thread()) for _ in range(2))
    _, repeat = await asyncio.gather(*answers, return_exceptions=True)
    assert isinstance(repeat, InvalidAnswer)
    assert [pause.value for pause in (await graph.aget_state(thread())).interrupts] == ["second?"]


def test_a_replay_asks_again_and_takes_its_answer_with_the_same_config():
    graph = chain(a=ask("?")).compile(InMemorySaver())
    [first] = graph.invoke({}, thread())["__interrupt__"]
    before = graph.get_state(thread()).config
    graph.invoke(Command(resume="one"), thread())
    [second] = graph.invoke(None, before)["__interrupt__"]
    assert second.id != first.id
    assert graph.invoke(Command(resume="two"), before) == {"log": ["two"]}


async def test_resuming_a_thread_that_does_not_exist_creates_nothing(saver):
    with pytest.raises(UnknownThread, match="nothing to resume"):
        await chain(a=note("a")).compile(saver).ainvoke(None, thread("mistyped"))
    assert await saver.listings() == []


def test_an_answer_of_the_wrong_type_leaves_its_pause_open():
    graph = chain(a=lambda _: {"log": [interrupt("?", response_schema=Note).text]})
    graph = graph.compile(InMemorySaver())
    graph.invoke({}, thread())
    with pytest.raises(InvalidAnswer, match="not a valid Note"):
        graph.invoke(Command(resume=5), thread())
    assert graph.invoke(Command(resume=Note(text="ok")), thread()) == {"log": ["ok"]}


@pytest.mark.parametrize(
    ("schema", "choices"),
    [
        (bool, [True, False]),
        (Literal["a", 1], ["a", 1]),
        (Enum("E", {"A": "a"}), ["a"]),
        (int, None),
    ],
)
def test_a_pause_lists_the_answers_that_it_takes(schema, choices):
    graph = chain(a=lambda _: interrupt("?", response_schema=schema)).compile(InMemorySaver())
    [pause] = graph.invoke({}, thread())["__interrupt__"]
    assert pause.choices == choices and graph.get_state(thread()).interrupts == (pause,)


def test_an_answer_to_a_failed_run_is_told_how_to_resume_it():
    graph = chain(a=lambda _: 1 / 0).compile(InMemorySaver())
    with pytest.raises(ZeroDivisionError):
        graph.invoke({}, thread())
    with pytest.raises(InvalidAnswer, match="failed: resume with no answer"):
        graph.invoke(Command(resume="x"), thread())


def test_editing_the_state_keeps_an_open_pause():
    graph = chain(a=ask("?")).compile(InMemorySaver())
    [pause] = graph.invoke({}, thread())["__interrupt__"]
    graph.update_state(thread(), {"log": ["edit"]})
    assert graph.invoke(Command(resume={pause.id: "yes"}), thread()) == {"log": ["edit", "yes"]}


def test_editing_the_state_keeps_where_a_command_was_going():
    builder = chain(a=lambda _: Command(goto="b")).add_node("b", note("b"))
    graph = builder.compile(InMemorySaver(), interrupt_before=["b"])
    graph.invoke({}, thread())
    graph.update_state(thread(), {"log": ["edit"]})
    assert graph.invoke(None, thread()) == {"log": ["edit", "b"]}


async def test_a_breakpoint_inside_a_subgraph_pauses_the_parent(saver):
    calls = []
    inner = chain(a=lambda _: calls.append("a"), b=note("b")).compile(interrupt_before=["b"])
    graph = chain(inner=inner, after=note("after")).compile(saver)
    assert await graph.ainvoke({}, thread()) == {"log": []}
    assert await graph.ainvoke(None, thread()) == {"log": ["b", "after"]}
    assert calls == ["a"]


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
    assert (await saver.last("t"), await saver.listings()) == (None, [])
    assert await graph.ainvoke({"log": ["second"]}, thread()) == {"log": ["second"]}


async def test_idle_threads_expire_but_paused_ones_never_do(saver):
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
    assert [listing.thread_id for listing in await saver.listings()] == ["no ttl", "asking", "held"]


async def test_a_saver_with_a_ttl_sweeps_by_itself():
    graph = chain(a=note("a")).compile(InMemorySaver(ttl=0.01))
    await graph.ainvoke({}, thread())
    await asyncio.sleep(0.02)
    assert (await graph.aget_state(thread())).values == {}


class Whole(TypedDict):
    log: list[str]


def merge(left: dict, right: dict) -> dict:
    """As people write it."""
    return {**left, **right}


def merge_deeply(left, right):
    for key, more in right.items():
        left.setdefault(key, []).extend(more)
    return left


def looping(hint, update, steps):
    async def step(state):
        return {"value": update(state["count"], state), "count": state["count"] + 1}

    builder = chain(state=TypedDict("Loop", {"value": hint, "count": int}), step=step)
    return builder.add_conditional_edges("step", lambda s: "step" if s["count"] < steps else END)


@pytest.mark.parametrize(
    ("hint", "update"),
    [
        (Annotated[dict[int, Point], merge], lambda n, _: {n: POINT}),
        (Annotated[dict, operator.or_], lambda n, _: {str(n): [n]}),
        (Annotated[list[Point], lambda old, new: old + new], lambda n, _: [POINT]),
    ],
)
def test_a_step_that_only_adds_encodes_only_what_it_adds(hint, update, monkeypatch):
    sizes, encode = [], codec.encode
    monkeypatch.setattr(codec, "encode", lambda v: sizes.append(len(encode(v))) or encode(v))
    graph = looping(hint, update, 100).compile(InMemorySaver())
    result = graph.invoke({"count": 0}, thread())
    assert len(result["value"]) == 100 and max(sizes) < 50
    assert graph.get_state(thread()).values == result


@pytest.mark.parametrize(
    ("hint", "update"),
    [
        (Annotated[dict[int, int], merge], lambda n, _: {n // 2: n}),
        (Annotated[dict[str, list[int]], merge_deeply], lambda n, _: {"all": [n], str(n): [n]}),
        (Annotated[list[int], lambda old, new: new + old], lambda n, _: [n]),
    ],
)
def test_checkpoints_follow_a_reducer_that_does_more_than_add(hint, update):
    graph = looping(hint, update, 60).compile(InMemorySaver())
    seen = [repr(state) for state in graph.stream({"count": 0}, thread(), stream_mode="values")]
    stored = [repr(state.values) for state in graph.get_state_history(thread())]
    assert stored[::-1] == seen


async def test_a_sliding_window_stores_only_what_enters_it():
    def slide(n, state):
        return [*state["value"][-50:], Random(n).randbytes(512).hex()]

    saver = InMemorySaver()
    graph = looping(list[str], slide, 300).compile(saver)
    await graph.ainvoke({"count": 0, "value": []}, thread())
    assert sum([len(entry.value) async for entry in saver.read("t", 0)]) < 1_500_000
    history = [state.values["value"] async for state in graph.aget_state_history(thread())]
    assert history[100] == [Random(n).randbytes(512).hex() for n in range(149, 200)]


class Merged(TypedDict):
    log: Annotated[list[str], lambda log, more: log + more]


@pytest.mark.parametrize(
    ("state", "key", "add"),
    [
        (Log, "log", lambda log, text: [text]),
        (Merged, "log", lambda log, text: [text]),
        pytest.param(Whole, "log", lambda log, text: [*log, text], marks=pytest.mark.long),
        (MessagesState, "messages", lambda log, text: [text]),
    ],
)
async def test_a_thousand_steps_that_each_append_a_kilobyte_store_under_five_megabytes(
    state, key, add
):
    async def append(state):
        return {key: add(state[key], f"{len(state[key]):1024}")}

    saver, builder = InMemorySaver(), chain(state=state, append=append)
    builder.add_conditional_edges("append", lambda s: "append" if len(s[key]) < 1000 else END)
    graph = builder.compile(saver)
    result = await graph.ainvoke({key: []}, thread())
    assert sum([len(entry.value) async for entry in saver.read("t", 0)]) < 5_000_000
    assert (await graph.aget_state(thread())).values == result
    assert (await graph.aget_state(thread(checkpoint_id="401"))).values[key] == result[key][:400]


async def test_a_reader_may_resume_at_a_pause_from_inside_its_loop(saver):
    graph = chain(a=ask("?"), b=note("b"), c=note("c")).compile(saver, interrupt_before=["c"])

    def read():
        for event in graph.stream({}, thread()):
            assert "__interrupt__" in event and graph.get_state(thread()).next == ("a",)
            graph.update_state(thread(), {"log": ["edit"]})

    await asyncio.to_thread(read)
    async for event in graph.astream(Command(resume="a"), thread()):
        if "__interrupt__" in event:
            await graph.ainvoke(None, thread())
    assert (await graph.aget_state(thread())).values == {"log": ["edit", "a", "b", "c"]}


async def test_a_reader_who_would_wait_for_its_own_run_is_told_so(saver, monkeypatch):
    monkeypatch.setattr(session, "_READER_LOOKS", 5)
    graph = chain(a=note("a"), b=note("b")).compile(saver)

    def read():
        for _ in graph.stream({}, thread("blocking")):
            graph.update_state(thread("blocking"), {"log": ["edit"]})

    with pytest.raises(WorkflowError, match="waits for you to read its stream"):
        await asyncio.to_thread(read)
    async for event in graph.astream({}, thread()):
        if "a" in event:
            with pytest.raises(WorkflowError, match="waits for you to read its stream"):
                await graph.ainvoke({}, thread())
    async for _ in graph.astream({}, thread("left")):
        break
    assert await graph.ainvoke(None, thread("left")) == {"log": ["a", "b"]}


def test_a_message_can_be_edited_by_attribute():
    def edit(state):
        state["messages"][-1].content = "edited"
        return state

    graph = chain(state=MessagesState, edit=edit).compile(InMemorySaver())
    graph.invoke({"messages": "hi"}, thread())
    assert [m.content for m in graph.get_state(thread()).values["messages"]] == ["edited"]


def test_messages_come_back_under_a_reducer_of_ones_own_and_in_a_model():
    class Chat(pydantic.BaseModel):
        recent: Annotated[list[Message], lambda old, new: add_messages(old, new)[-2:]]

    graph = chain(state=Chat, echo=lambda chat: {"recent": ("ai", chat.recent[-1].content)})
    graph = graph.compile(InMemorySaver())
    for text in "ab":
        graph.invoke({"recent": text}, thread())
    recent = graph.get_state(thread()).values["recent"]
    assert [(message.type, message.content) for message in recent] == [("human", "b"), ("ai", "b")]


def test_an_added_node_may_take_a_type_of_its_own():
    def place(point: Point):
        return {"log": [str(point.x)]}

    saver, builder = InMemorySaver(), chain(a=ask("?"))
    builder.compile(saver).invoke({}, thread())
    sent = Point(0, datetime.now(UTC))
    builder.add_node(place).add_conditional_edges("a", lambda _: Send("place", sent))
    assert builder.compile(saver).invoke(Command(resume="a"), thread()) == {"log": ["a", "0"]}


def test_a_pause_closes_when_its_node_finishes_without_asking_again():
    def unless_told(state):
        return None if state["log"] else {"log": [interrupt("a?")]}

    graph = side_by_side(a=unless_told, b=ask("b?")).compile(InMemorySaver())
    graph.invoke({}, thread())
    graph.update_state(thread(), {"log": ["told"]})
    graph.invoke(None, thread())
    assert graph.invoke(Command(resume="b"), thread()) == {"log": ["told", "b"]}


async def test_history_is_whole_across_snapshots_and_its_newest_part_is_cheap(saver, monkeypatch):
    builder = side_by_side(a=note("a"), b=note("b"))
    for name in "ab":
        builder.add_conditional_edges(name, lambda s, to=name: to if len(s["log"]) < 120 else END)
    graph = builder.compile(saver)
    await graph.ainvoke({}, thread())
    history = await collect(graph.aget_state_history(thread()))
    assert [len(past.values["log"]) for past in history] == list(range(122, -1, -2))
    assert all(task.result for past in history for task in past.tasks)
    assert (await graph.aget_state(history[40].config)).values == history[40].values

    starts, read = [], saver.read
    monkeypatch.setattr(saver, "read", lambda id, after: starts.append(after) or read(id, after))
    assert await collect(graph.aget_state_history(thread(), limit=1)) == history[:1]
    assert min(starts) > (await saver.last("t")).revision / 2
