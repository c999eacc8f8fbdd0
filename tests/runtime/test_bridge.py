"""The blocking interfaces match the async ones, in their methods, their types and their errors."""

import inspect
import re
import subprocess
import sys
import textwrap

import pytest

from covey.runtime import Batch, BlockingFleet, Fleet, Task
from covey.runtime.client.blocking_tasks import BlockingBatch, BlockingTask, BlockingTasks
from covey.runtime.durable.client import Tasks
from covey.workflows.fleet.runs import BlockingRuns, Runs

# Each async class, its blocking twin, and the methods that are async only.
TWINS = [
    (Fleet, BlockingFleet, {"store", "until", "changed", "workers"}),
    (Task, BlockingTask, set()),
    (Batch, BlockingBatch, set()),
    (Tasks, BlockingTasks, {"misfit", "read", "reindex", "reissue"}),
    (Runs, BlockingRuns, set()),
]


def waits(method):
    returns = str(inspect.signature(method).return_annotation)
    return inspect.iscoroutinefunction(method) or returns.startswith("collections.abc.Async")


def parameters(method):
    return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]


@pytest.mark.parametrize(("original", "twin", "async_only"), TWINS)
def test_every_async_method_has_a_blocking_twin_with_its_parameters(original, twin, async_only):
    methods = inspect.getmembers(original, inspect.isfunction)
    names = {name for name, method in methods if not name.startswith("_") and waits(method)}
    assert {name for name in names if not hasattr(twin, name)} == async_only
    for name in names - async_only:
        assert parameters(getattr(twin, name)) == parameters(getattr(original, name)), name


TYPED = """
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, assert_type

from covey.consensus import Decision, get_decision
from covey.protocol import CoveyError
from covey.runtime import Agent, BlockingFleet, Context, Fleet, TaskStatus, launch
from covey.workflows import Event, RunResult, Runs

with launch("fleet.toml") as fleet:
    runs = Runs(fleet)
    run = runs.start("orders", {"item": "lamp"}, thread_id="order-1")
    for event in runs.events(run.thread_id, run.run_id):
        assert_type(event, Event)
    assert_type(runs.wait(runs.resume("order-1", True)), RunResult)
    assert_type(fleet.submit("role", "method").status(), TaskStatus)
    assert_type(get_decision(fleet, "id"), Decision)
    runs.wait("order-1")  # type: ignore[arg-type]
    fleet.task("id").result(timout=1)  # type: ignore[call-arg]


async def main() -> None:
    async with launch("fleet.toml") as fleet:
        runs = Runs(fleet)
        run = await runs.start("orders", {"item": "lamp"}, thread_id="order-1")
        async for event in runs.events(run.thread_id, run.run_id):
            assert_type(event, Event)
        assert_type(await runs.wait(await runs.resume("order-1", True)), RunResult)
        assert_type(await get_decision(fleet, "id"), Decision)


@dataclass
class Item:
    name: str


shop, carts = Agent("shop"), Agent("carts", actor=list[Item])

@shop.handler
async def size(text: str) -> int: return len(text)
@shop.handler(name="half")
def halve(ctx: Context, number: float) -> float: return number / 2
@shop.handler
def name() -> str: return "shop"
@shop.handler
async def spell(word: str) -> AsyncIterator[str]: yield word
@shop.handler
def digits() -> Iterator[int]: yield 1
@carts.handler
async def add(item: Item, ctx: Context[list[Item]]) -> list[Item]: return [*ctx.actor, item]
@carts.handler(read_only=True)
async def count(ctx: Context[list[Item]]) -> int: return len(ctx.actor)
"""

CALLS = """
    assert_type(await fleet.call("shop", "size", "a", returns=int), int)
    assert_type(await fleet.call("shop", "size", "a"), Any)
    assert_type(await fleet.call(size, "a", timeout=1), int)
    assert_type(await fleet.call(add, Item("a"), key="cart"), list[Item])
    assert_type(await fleet.call(halve, 1), float)
    assert_type(await fleet.call(count, key="cart"), int)
    assert_type(await fleet.call(name), str)
    assert_type([each async for each in fleet.stream(spell, "a")], list[str])
    assert_type([each async for each in fleet.stream(digits)], list[int])
    assert_type([each async for each in fleet.map(size, ["a"])], list[int])
    assert_type([each async for each in fleet.map("shop", "size", ["a"], returns=int)], list[int])
    async for outcome in fleet.map(size, ["a"], return_exceptions=True):
        assert_type(outcome, int | CoveyError)
    assert_type((await fleet.gather(size, "a")).answers, dict[str, int])
    assert_type(await (await fleet.submit(add, Item("a"), key="cart")).result(), list[Item])
    assert_type(await (await fleet.submit("shop", "size", "a", returns=int)).result(), int)
    await fleet.call(size, 1)  # type: ignore[arg-type]
    await fleet.call(size)  # type: ignore[type-var]
    await fleet.call(add, "a", key="cart")  # type: ignore[arg-type]
    await fleet.call(name, "a")  # type: ignore[arg-type]
    await fleet.call(size, "a", timout=1)  # type: ignore[call-overload]
    fleet.stream(spell, 1)  # type: ignore[arg-type]
    fleet.map(size, [1])  # type: ignore[arg-type]
    await fleet.gather(size, 1)  # type: ignore[arg-type]
    await fleet.submit(size, 1)  # type: ignore[arg-type]
"""
TYPED += "async def awaiting(fleet: Fleet) -> None:" + CALLS
TYPED += "def blocking(fleet: BlockingFleet) -> None:" + re.sub("await |async ", "", CALLS)


@pytest.mark.heavy
def test_both_styles_keep_their_types(pytestconfig, tmp_path):
    (program := tmp_path / "both_styles.py").write_text(TYPED)
    # The project's own settings and cache make this quick. They also report an unneeded ignore.
    command = [sys.executable, "-m", "mypy", program]
    checked = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


GRAPH = """
import asyncio, os, signal
from typing import TypedDict
from covey.workflows import START, JetStreamSaver, StateGraph

class State(TypedDict, total=False):
    a: int
    b: int

builder = StateGraph(State)
builder.add_node("one", lambda _: {"a": 1}).add_node("two", lambda _: {"b": 2})
builder.add_edge(START, "one").add_edge(START, "two")

def in_a_fork(function):
    if pid := os.fork():
        return os.waitpid(pid, 0)
    signal.alarm(15)  # A fork that hangs ends by itself.
    try:
        print(function(), flush=True)
    except Exception as error:
        print(type(error).__name__, "fork" in str(error), flush=True)
    os._exit(0)
"""


def printed_by(program, folder):
    command = [sys.executable, "-c", GRAPH + textwrap.dedent(program)]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=90)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.splitlines()


def test_a_fork_runs_graphs_whatever_threads_and_locks_its_parent_had(tmp_path):
    program = """
        import time
        from covey.runtime.core import bridge

        graph = builder.compile()
        asyncio.run(graph.ainvoke({}))
        time.sleep(0.1)  # The pool's threads go idle.
        bridge.background_loop()
        with bridge._starting:
            in_a_fork(lambda: [graph.batch([{}]), asyncio.run(graph.ainvoke({}))])
    """
    assert printed_by(program, tmp_path) == ["[[{'a': 1, 'b': 2}], {'a': 1, 'b': 2}]"]


def test_a_saver_in_a_fork_is_refused_and_still_serves_its_parent(tmp_path):
    program = """
        from covey.runtime import FleetConfig, launch

        with launch(FleetConfig()) as fleet:
            graph = builder.compile(JetStreamSaver(fleet))
            config = {"configurable": {"thread_id": "t"}}
            graph.invoke({}, config)
            in_a_fork(lambda: graph.invoke({}, config))
            in_a_fork(lambda: asyncio.run(graph.ainvoke({}, config)))
            in_a_fork(lambda: list(graph.stream({}, config)))
            in_a_fork(lambda: graph.get_state(config))
            print(graph.invoke({}, config))
    """
    assert printed_by(program, tmp_path) == [*["ConfigError True"] * 4, "{'a': 1, 'b': 2}"]
