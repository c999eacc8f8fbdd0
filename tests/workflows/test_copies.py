"""A change made in place reaches nobody else, so a resumed run sees what a fresh one does."""

import copy
import json
import operator
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import msgspec
import pydantic
import pytest

from covey.workflows import (
    START,
    Command,
    Dag,
    InMemorySaver,
    RetryPolicy,
    Send,
    StateGraph,
    Vertex,
    copies,
    interrupt,
    run_vertices,
    task,
)
from tests.workflows.graphs import chain, side_by_side, thread

TWICE = RetryPolicy(initial_interval=0, max_attempts=2)


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


class Model(pydantic.BaseModel):
    items: list[str] = []


class Frozen(msgspec.Struct, frozen=True):
    items: list[str] = []


class State(TypedDict, total=False):
    rows: Annotated[list[dict[str, int]], operator.add]
    tags: set[str]
    cart: Cart
    model: Model
    frozen: Frozen


def given(rows):
    parts = {"tags": set(), "cart": Cart(), "model": Model(), "frozen": Frozen()}
    return {"rows": [{"n": n} for n in range(rows)], **parts}


def meddle(state):
    state["rows"][0]["n"] = -1
    state["rows"].append({"n": -2})
    state["tags"].add("x")
    for name in ("cart", "model", "frozen"):
        state[name].items.append("x")


@pytest.mark.parametrize("rows", [2, copies.LONG + 1])
@pytest.mark.parametrize("saver", [None, InMemorySaver])
@pytest.mark.parametrize("shape", [chain, side_by_side])
def test_a_change_in_place_reaches_no_other_node_nor_the_caller(rows, saver, shape):
    seen, first = [], given(rows)
    graph = shape(state=State, a=meddle, b=lambda state: seen.append(dict(state)))
    assert graph.compile(saver and saver()).invoke(first, thread()) == given(rows)
    assert seen == [given(rows)] and first == given(rows)


@pytest.mark.parametrize(
    "read",
    [
        list,
        copy.copy,
        copy.deepcopy,
        reversed,
        lambda rows: rows[:],
        lambda rows: rows.copy(),
        lambda rows: rows * 2,
        lambda rows: [{}] + rows,  # noqa: RUF005
        lambda rows: rows + [{}],  # noqa: RUF005
        lambda rows: [rows.pop(), rows.pop(0), rows[-1], *rows],
        lambda rows: sorted(rows, key=len),
    ],
)
def test_no_way_of_reading_a_long_list_gives_the_original_items(read):
    rows = [{"n": n} for n in range(copies.LONG + 1)]
    got = list(read(copies.lazy_copy(rows)))
    assert got == list(read(copy.deepcopy(rows)))
    assert not {*map(id, got)} & {*map(id, rows)}


@pytest.mark.parametrize(
    "read",
    [dict, copy.copy, lambda s: {**s}, lambda s: s | {}, lambda s: {} | s, lambda s: s.copy()],
)
def test_no_way_of_reading_the_state_gives_the_original_fields(read):
    log = ["a"]
    state = copies.lazy_fields({"log": log})
    log.append("later")
    assert read(state) == {"log": ["a"]} and json.dumps(state) == '{"log": ["a"]}'


def test_a_step_copies_only_what_it_reads_and_adds(monkeypatch):
    counts, real = [0], copies._copy

    def counted(value):
        counts[-1] += 1
        return real(value)

    def step(state):
        counts.append(0)
        return {"rows": [{"n": state["rows"][-1]["n"] + 1}]}

    monkeypatch.setattr(copies, "_copy", counted)
    graph = chain(state=State, a=step, b=step, c=step).compile(InMemorySaver())
    assert graph.invoke(given(5000), thread())["rows"][-1] == {"n": 5002}
    assert max(counts[1:]) < 10


def test_a_retry_gets_the_argument_that_was_sent():
    def work(cart: Cart, runtime):
        cart.items.append("x")
        if runtime.attempt == 1:
            raise ConnectionError
        return {"cart": cart}

    builder = StateGraph(State).add_node(work, retry_policy=TWICE)
    builder.add_conditional_edges(START, lambda _: Send("work", Cart()))
    assert builder.compile().invoke({})["cart"] == Cart(["x"])
    dag = Dag().add_task("work", work, retry_policy=TWICE).compile()
    assert dag.invoke({"cart": Cart()}) == {"work": {"cart": Cart(["x"])}}


def test_a_reducer_that_works_deep_in_place_is_applied_once():
    def merge(left, right):
        for key, more in right.items():
            left.setdefault(key, []).extend(more)
        return left

    Merged = TypedDict("Merged", {"by": Annotated[dict, merge]})  # noqa: UP013
    builder = side_by_side(state=Merged, a=lambda _: {"by": {"k": [1]}}, b=lambda _: None)
    graph = builder.add_conditional_edges("a", lambda _: []).compile()
    assert graph.invoke({"by": {"k": [0]}}) == {"by": {"k": [0, 1]}}


def test_a_task_that_changes_its_argument_does_the_same_run_or_recalled():
    seen = []

    @task
    def fill(items: list[str]) -> int:
        items.append("x")
        return len(items)

    def node(state):
        items = []
        seen.append((fill(items).result(), items))
        interrupt("?")

    graph = chain(node=node).compile(InMemorySaver())
    graph.invoke({}, thread())
    graph.invoke(Command(resume=True), thread())
    assert seen == [(1, []), (1, [])]


def test_vertices_do_not_share_a_message():
    class Path(Vertex):
        def compute(self, messages):
            if self.superstep == 0:
                self.send_to_neighbours([self.id])
            for path in messages:
                path.append(self.id)
                self.value = path
            self.vote_to_halt()

    assert run_vertices(Path, [(0, 1), (0, 2)]) == {0: None, 1: [0, 1], 2: [0, 2]}
