"""Pauses and their answers. Most tests run on both savers."""

import asyncio
from enum import Enum
from typing import Literal

import pytest

from covey.workflows import (
    Command,
    InMemorySaver,
    InvalidAnswer,
    UnknownThread,
    WorkflowError,
    interrupt,
    task,
)
from covey.workflows.engine import holding
from tests.workflows.graphs import Note, ask, chain, note, side_by_side, thread


def test_a_node_cannot_swallow_a_pause():
    async def careless(state):
        await asyncio.gather(task(interrupt)("?"), return_exceptions=True)
        return {"log": ["went on"]}

    result = chain(a=careless).compile(InMemorySaver()).invoke({}, thread())
    assert (result["log"], result["__interrupt__"][0].value) == ([], "?")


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
    assert await saver.last("mistyped") is None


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
    monkeypatch.setattr(holding, "_READER_POLLS", 5)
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


def test_a_pause_closes_when_its_node_finishes_without_asking_again():
    def unless_told(state):
        return None if state["log"] else {"log": [interrupt("a?")]}

    graph = side_by_side(a=unless_told, b=ask("b?")).compile(InMemorySaver())
    graph.invoke({}, thread())
    graph.update_state(thread(), {"log": ["told"]})
    graph.invoke(None, thread())
    assert graph.invoke(Command(resume="b"), thread()) == {"log": ["told", "b"]}
