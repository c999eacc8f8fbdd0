"""Small graphs that several test files use."""

import operator
from typing import Annotated, TypedDict

from covey.workflows import START, StateGraph


class Log(TypedDict):
    log: Annotated[list[str], operator.add]


def thread(id="t", **more):
    return {"configurable": {"thread_id": id, **more}}


def note(text):
    return lambda state: {"log": [text]}


def chain(*, state=Log, **nodes):
    return StateGraph(state).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def side_by_side(*, state=Log, **nodes):
    graph = StateGraph(state)
    for name, function in nodes.items():
        graph.add_node(name, function).add_edge(START, name)
    return graph


async def collect(items):
    return [item async for item in items]
