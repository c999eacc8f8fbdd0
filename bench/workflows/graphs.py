"""The graphs that are timed. Each is built from the same code on either library."""

import operator
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, TypedDict

from covey.protocol.extras import needs


class CountState(TypedDict):
    count: int


class Items(TypedDict):
    items: Annotated[list[Any], operator.add]


def langgraph() -> SimpleNamespace:
    os.environ["LANGSMITH_TRACING_V2"] = os.environ["LANGSMITH_TRACING"] = "false"
    with needs("bench"):
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
        from langgraph.graph import END, START, StateGraph
        from langgraph.types import Send
    names = (InMemorySaver, SqliteSaver, AsyncSqliteSaver, StateGraph, Send)
    return SimpleNamespace(START=START, END=END, **{kind.__name__: kind for kind in names})


def _as(function: Callable[[Any], Any], asynchronous: bool) -> Callable[[Any], Any]:
    async def awaitable(state: Any) -> Any:
        return function(state)

    return awaitable if asynchronous else function


def loop(library: Any, steps: int, asynchronous: bool) -> Any:
    """One node that counts, and a router that leads back to it."""
    graph = library.StateGraph(CountState)
    graph.add_node("step", _as(lambda state: {"count": state["count"] + 1}, asynchronous))
    route = _as(lambda state: "step" if state["count"] < steps else library.END, asynchronous)
    return graph.add_edge(library.START, "step").add_conditional_edges("step", route)


def fan_out(library: Any, width: int, asynchronous: bool) -> Any:
    """One Send for each number, gathered by a reducer."""
    graph = library.StateGraph(Items)
    graph.add_node("work", _as(lambda sent: {"items": [sent["number"]]}, asynchronous))
    send = _as(lambda _: [library.Send("work", {"number": n}) for n in range(width)], asynchronous)
    return graph.add_conditional_edges(library.START, send)


def appender(library: Any, steps: int, on_step: Callable[[], None]) -> Any:
    """Each step appends a kilobyte of random text."""

    async def step(state: Any) -> Any:
        on_step()
        return {"items": [os.urandom(512).hex()]}

    graph = library.StateGraph(Items).add_node("step", step).add_edge(library.START, "step")
    route = _as(lambda state: "step" if len(state["items"]) < steps else library.END, True)
    return graph.add_conditional_edges("step", route)
