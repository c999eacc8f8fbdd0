"""Small graphs and values that several test files use."""

import operator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, TypedDict

import pydantic

from covey.workflows import START, StateGraph, interrupt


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


def ask(question):
    return lambda state: {"log": [interrupt(question)]}


@dataclass
class Point:
    x: int
    at: datetime


class Note(pydantic.BaseModel):
    text: str


POINT = Point(1, datetime(2020, 1, 2, tzinfo=UTC))
