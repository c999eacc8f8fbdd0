"""0.1 stored a dict as it was given, with any keys that its declared type lacks."""

from dataclasses import dataclass
from typing import TypedDict

import pytest

from covey.workflows import START, Command, GraphMismatch, InMemorySaver, StateGraph, interrupt

THREAD = {"configurable": {"thread_id": "1"}}
GIVEN = {"order": {"item": "lamp", "coupon": "X"}}


@dataclass
class Order:
    item: str


def graph_of(kind, saver):
    builder = StateGraph(TypedDict("State", {"order": kind, "answers": int}))
    builder.add_node("ask", lambda state: {"answers": sum(interrupt(n) for n in range(2))})
    return builder.add_edge(START, "ask").compile(saver)


def test_undeclared_keys_in_a_thread_of_format_1_are_no_mismatch(monkeypatch):
    saver = InMemorySaver()
    with monkeypatch.context() as old:
        old.setattr("covey.workflows.log.journal.FORMAT", 1)
        graph_of(dict, saver).invoke(GIVEN, THREAD)
    graph = graph_of(Order, saver)
    assert graph.get_state(THREAD).values == {"order": Order("lamp")}
    graph.invoke(Command(resume=1), THREAD)
    assert graph.invoke(Command(resume=1), THREAD) == {"order": Order("lamp"), "answers": 2}
    assert {s.values["order"].item for s in graph.get_state_history(THREAD) if s.values} == {"lamp"}
    assert graph_of(dict, saver).get_state(THREAD).values["order"] == GIVEN["order"]


def test_in_a_later_thread_they_show_that_the_type_has_changed():
    graph_of(dict, saver := InMemorySaver()).invoke(GIVEN, THREAD)
    with pytest.raises(GraphMismatch, match="coupon"):
        graph_of(Order, saver).invoke(Command(resume=1), THREAD)
