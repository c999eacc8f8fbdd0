"""What checkpoints keep, and what they cost. Most tests run on both savers."""

import asyncio
import operator
from datetime import datetime
from random import Random
from typing import Annotated, Any, TypedDict

import pydantic
import pytest

from covey.workflows import (
    END,
    START,
    Command,
    InMemorySaver,
    InvalidValue,
    Message,
    MessagesState,
    Send,
    StateGraph,
    UnknownThread,
    add_messages,
    codec,
    interrupt,
)
from tests.workflows.graphs import (
    POINT,
    Log,
    Note,
    Point,
    chain,
    collect,
    note,
    side_by_side,
    thread,
)


class Rich(TypedDict):
    points: Annotated[list[Point], operator.add]
    notes: Annotated[list[Note], lambda notes, one: [*notes, one]]
    pair: tuple[int, str]
    tags: set[str]
    by_number: dict[int, bytes]
    anything: Any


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
