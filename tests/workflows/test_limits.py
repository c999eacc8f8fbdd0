"""Each stated limit, from both sides."""

import asyncio

import pytest

from covey.protocol import LimitExceeded
from covey.protocol.limits import MIB
from covey.workflows import END, Dag, GraphRecursionError, InMemorySaver
from covey.workflows.log import turns
from tests.workflows.graphs import chain, note, thread


def test_steps():
    def run(steps):
        builder = chain(a=note(""))
        builder.add_conditional_edges("a", lambda state: "a" if len(state["log"]) < steps else END)
        return len(builder.compile().invoke({})["log"])

    assert run(10_006) == 10_006  # taking in the input is a step
    with pytest.raises(GraphRecursionError, match="10,007"):
        run(10_007)


@pytest.mark.parametrize("letter", ["x", "é", '"'])
async def test_a_thread_id(saver, letter):
    graph, longest = chain(a=note("a")).compile(saver), letter * (1024 // len(letter.encode()))
    assert await graph.ainvoke({}, thread(longest)) == {"log": ["a"]}
    with pytest.raises(LimitExceeded, match="1,024"):
        await graph.ainvoke({}, thread(f"{longest}x"))


async def test_the_queue_of_a_thread(monkeypatch):
    async def wait(state):
        await release.wait()
        return {"log": ["a"]}

    monkeypatch.setattr(turns, "MAX_QUEUE", 3)
    graph, release = chain(a=wait).compile(InMemorySaver()), asyncio.Event()
    runs = [asyncio.create_task(graph.ainvoke({}, thread())) for _ in range(4)]
    with pytest.raises(LimitExceeded, match="queue"):
        await runs.pop()
    release.set()
    assert (await asyncio.gather(*runs))[-1] == {"log": ["a"] * 3}


@pytest.mark.long
async def test_what_one_step_writes(saver):
    graph = chain(a=lambda _, config: {"log": ["x" * config["size"] * MIB]}).compile(saver)
    await graph.ainvoke({}, thread() | {"size": 31})
    with pytest.raises(LimitExceeded, match="one step writes"):
        await graph.ainvoke({}, thread() | {"size": 33})
    await graph.ainvoke(None, thread() | {"size": 1})
    log = (await graph.aget_state(thread())).values["log"]
    assert [len(text) // MIB for text in log] == [31, 1]


@pytest.mark.long
async def test_the_outputs_of_a_dag(saver):
    dag = Dag().add_task("a", lambda size: "x" * size * MIB).add_task("b", lambda: "x" * 16 * MIB)
    assert len(await dag.compile(saver).ainvoke({"size": 15}, thread())) == 2
    with pytest.raises(LimitExceeded):
        await dag.compile(saver).ainvoke({"size": 17}, thread("other"))
