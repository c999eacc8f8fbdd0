"""Users' code comes in many shapes, and can fail only its own run."""

from __future__ import annotations

import asyncio
import gc
import operator
import weakref
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, TypedDict

import pytest

from covey.protocol import CoveyError
from covey.workflows import (
    START,
    Dag,
    InMemorySaver,
    InvalidGraph,
    RetryPolicy,
    RunFailed,
    Runs,
    StateGraph,
    TaskFailed,
    Vertex,
    run_vertices,
    task,
)
from tests.support import eventually
from tests.workflows.graphs import Log, chain, note, side_by_side, thread

if TYPE_CHECKING:
    import decimal
    from collections.abc import Sequence
    from operator import concat

    from covey.workflows import Runtime


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


def places(fault):
    """A graph for each place where users' code runs."""

    def fail(*args):
        raise fault()

    async def fail_async(*args):
        raise fault()

    class Program(Vertex):
        compute = fail

    def refuse(state):
        raise ConnectionError

    reduced = TypedDict("reduced", {"log": Annotated[list, fail]})  # noqa: UP013
    retried = StateGraph(Log).add_node(refuse, retry_policy=RetryPolicy(retry_on=fail))
    return {
        "node": chain(a=fail),
        "async node": chain(a=fail_async),
        "timed node": StateGraph(Log).add_node("a", fail, timeout=30).add_edge(START, "a"),
        "parallel node": side_by_side(a=fail_async, b=fail),
        "subgraph": chain(a=chain(b=fail).compile()),
        "router": chain(a=note("a")).add_conditional_edges("a", fail),
        "reducer": side_by_side(state=reduced, a=note("a"), b=note("b")),
        "retry_on": retried.add_edge(START, "refuse"),
        "task": chain(a=lambda _: task(fail_async)().result()),
        "dag task": Dag().add_task("a", fail),
        "condition": Dag().add_task("a", lambda: 1).add_control_edge("a", fail, []),
        "vertex": chain(a=lambda _: run_vertices(Program, [(0, 1)])),
    }


@pytest.mark.parametrize("fault", [SystemExit, asyncio.CancelledError, Unprintable])
@pytest.mark.parametrize("place", list(places(SystemExit)))
@pytest.mark.parametrize("blocking", [True, False])
def test_a_fault_anywhere_is_an_ordinary_failure(fault, place, blocking):
    graph = places(fault)[place].compile(InMemorySaver())
    with pytest.raises((Unprintable, TaskFailed) if fault is Unprintable else CoveyError):
        graph.invoke({}, thread()) if blocking else asyncio.run(graph.ainvoke({}, thread()))


async def test_a_served_run_that_exits_fails_once_and_its_replica_goes_on(start_fleet):
    ran = []

    def node(state):
        ran.append(state["log"])
        if state["log"]:
            raise SystemExit(2)

    async with start_fleet(chain(node=node).compile().as_agent("graph")) as fleet:
        runs = Runs(fleet)
        with pytest.raises(RunFailed, match=r"SystemExit: '\w+' raised SystemExit\(2\)"):
            await runs.wait(await runs.start("graph", {"log": ["exit"]}))
        await runs.wait(await runs.start("graph", {}))
    assert ran == [["exit"], []]


@pytest.mark.parametrize("shape", [chain, side_by_side])
@pytest.mark.parametrize("blocking", [True, False])
async def test_a_failed_run_frees_its_locals_without_a_collection(shape, blocking):
    held = []

    def fail(state):
        data = {1}
        held.append(weakref.ref(data))
        raise ValueError

    async def run():
        graph = shape(a=fail, b=note("b")).compile(InMemorySaver())
        try:
            await graph.ainvoke({}, thread())
        except ValueError:
            return

    def run_blocking():
        try:
            shape(a=fail, b=note("b")).compile(InMemorySaver()).invoke({}, thread())
        except ValueError:
            return

    gc.disable()
    try:
        await (asyncio.to_thread(run_blocking) if blocking else run())
        await eventually(lambda: held[0]() is None, within=5)
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [chain, side_by_side])
async def test_context_variables_reach_nodes_and_do_not_leak(shape):
    tenant = ContextVar("tenant")

    def swap(state):
        return {"log": [tenant.set("leaked").old_value]}

    async def swap_async(state):
        await asyncio.sleep(0)
        return swap(state)

    tenant.set("acme")
    inner = chain(x=swap).compile()
    graph = shape(a=swap, b=swap_async, c=swap, d=inner).compile()
    for result in (await graph.ainvoke({}), await asyncio.to_thread(graph.invoke, {})):
        assert set(result["log"]) == {"acme"}
    assert tenant.get() == "acme"


class Hidden(TypedDict, total=False):
    log: Annotated[list[str], operator.add]
    names: Sequence[str]
    price: decimal.Decimal | None


class Narrow(TypedDict):
    names: Sequence[str]


def test_names_under_type_checking_hide_neither_reducers_nor_other_annotations():
    def narrow(state: Narrow, runtime: Runtime[int]) -> Sequence[str]:
        return {"log": list(state)}

    graph = chain(state=Hidden, a=narrow).compile(InMemorySaver())
    assert graph.invoke({"log": ["a"], "names": []}, thread())["log"] == ["a", "names"]


def test_a_reducer_under_type_checking_is_refused():
    class State(TypedDict):
        log: Annotated[list[str], concat]

    with pytest.raises(InvalidGraph, match="'log' holds a name that is not defined"):
        StateGraph(State)


async def test_partials_callable_objects_and_decorated_coroutines_are_nodes():
    class Say:
        async def __call__(self, text, state: Log):
            return {"log": [text]}

    def configured(state, config):
        return {"log": [config]}

    async def inner(state):
        return {"log": ["decorated"]}

    decorated = wraps(inner)(lambda state: inner(state))
    nodes = [partial(Say(), "object"), partial(configured, config="bound"), decorated]
    graph = StateGraph(Log).add_sequence(nodes).add_edge(START, "Say").compile()
    expected = {"log": ["object", "bound", "decorated"]}
    assert await graph.ainvoke({}) == await asyncio.to_thread(graph.invoke, {}) == expected
