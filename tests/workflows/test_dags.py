import asyncio
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NewType, TypedDict

import networkx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.workflows import (
    Command,
    CycleError,
    Dag,
    InMemorySaver,
    InvalidGraph,
    InvalidUpdateError,
    TaskFailed,
    interrupt,
    spawn,
)
from covey.workflows.dag import order
from covey.workflows.dag.types import fits
from tests.workflows.graphs import chain, thread


@dataclass
class Page:
    text: str


class Cover(Page):
    pass


def nothing():
    return None


def fetch(url: str) -> Page:
    return Page(f"words from {url}")


def count(page: Page) -> int:
    return len(page.text.split())


def total(counts: list[int]) -> int:
    return sum(counts)


def dag_of(**tasks):
    dag = Dag()
    for name, function in tasks.items():
        dag.add_task(name, function)
    return dag


def test_data_edges_feed_inputs_and_a_list_gathers_them():
    dag = dag_of(fetch=fetch, a=count, b=count, total=total)
    for source, target in [("fetch", "a"), ("fetch", "b"), ("a", "total"), ("b", "total")]:
        dag.add_data_edge(source, target)
    updates = list(dag.compile().stream({"url": "x"}))
    assert (updates[0], len(updates), updates[-1]) == ({"fetch": fetch("x")}, 4, {"total": 6})


def test_a_data_edge_is_type_checked_when_it_is_added():
    with pytest.raises(InvalidGraph, match="'count' gives int, but 'url' of 'fetch' takes str"):
        dag_of(fetch=fetch, count=count).add_data_edge("count", "fetch")


def test_a_refused_task_does_not_lend_its_signature_to_a_later_function():
    dag = Dag()
    # Python gives a new function the address of one that was just freed, though not every time.
    for number in range(20):
        with suppress(InvalidGraph):
            dag.add_task("refused", lambda old: old, arguments={"unknown": 0})
        dag.add_task(str(number), lambda new: new, arguments={"new": number})
    assert dag.compile().invoke({}) == {str(number): number for number in range(20)}


def test_a_missing_or_unknown_input_is_named_before_any_task_runs():
    dag = dag_of(fetch=fetch).compile()
    with pytest.raises(InvalidUpdateError, match="'fetch' has no value for 'url'"):
        dag.invoke({})
    with pytest.raises(InvalidUpdateError, match="Did you mean 'url'"):
        dag.invoke({"URL": "x"})


Named = TypedDict("Named", {"name": str})  # noqa: UP013
Aged = TypedDict("Aged", {"name": str, "age": int})  # noqa: UP013


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (Cover, Page),
        (int, float),
        (int, int | None),
        (None, int | None),
        (list[Cover], Sequence[Page]),
        (tuple[int, bool], tuple[int, ...]),
        (dict[str, Cover], dict[str, Page]),
        (Literal["a"], str),
        (NewType("Url", str), str),
        (Aged, Named),
    ],
)
def test_a_narrower_type_fits_a_wider_one_and_not_the_reverse(narrow, wide):
    assert fits(narrow, wide) and fits(Any, narrow) and not fits(wide, narrow)


@given(
    st.lists(st.tuples(*[st.sampled_from("abcdefgh")] * 2), max_size=40), st.sampled_from([2, 99])
)
def test_an_edge_is_refused_exactly_when_it_closes_a_cycle_which_is_named(edges, spacing):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "_SPACING", spacing**4)
        dag, twin = dag_of(**dict.fromkeys("abcdefgh", nothing)), networkx.DiGraph()
        twin.add_nodes_from("abcdefgh")
        for source, target in edges:
            if networkx.has_path(twin, target, source):
                with pytest.raises(CycleError) as refusal:
                    dag.add_order_edge(source, target)
                cycle = refusal.value.cycle
                assert (cycle[:2], cycle[-1]) == ([source, target], source)
                assert all(twin.has_edge(*edge) for edge in pairwise(cycle[1:]))
            else:
                dag.add_order_edge(source, target)
                twin.add_edge(source, target)
    finished = list(dag.compile().invoke({}))
    assert all(finished.index(source) < finished.index(target) for source, target in twin.edges)


@pytest.mark.parametrize(("size", "ran"), [(1, ["small"]), (99, ["large", "after_large"])])
def test_a_condition_picks_a_branch_skipping_spreads_and_the_join_fires_once(size, ran):
    joins = []
    dag = dag_of(
        measure=lambda size: size,
        small=lambda: "small",
        large=lambda: "large",
        after_large=lambda text: text,
        join=lambda text: joins.append(text),
    )
    dag.add_control_edge("measure", lambda size: size > 9, {False: "small", True: "large"})
    dag.add_data_edge("large", "after_large")
    dag.add_data_edge("small", "join", "text").add_data_edge("after_large", "join", "text")
    assert list(dag.compile().invoke({"size": size})) == ["measure", *ran, "join"]
    assert joins == [ran[0]]


def test_a_task_that_needs_a_skipped_output_is_skipped_unless_it_can_do_without():
    def tolerant(first: int, maybe: int | None):
        return maybe

    dag = dag_of(first=lambda: 1, maybe=lambda: 2, strict=lambda first, maybe: 3, tolerant=tolerant)
    dag.add_control_edge("first", bool, {True: [], False: "maybe"})
    for target in ("strict", "tolerant"):
        dag.add_data_edge("maybe", target).add_data_edge("first", target)
    assert dag.compile().invoke({}) == {"first": 1, "tolerant": None}


def test_a_task_starts_as_soon_as_its_own_inputs_are_ready():
    reached = threading.Event()
    dag = dag_of(slow=lambda: reached.wait(20), quick=nothing, deeper=reached.set)
    assert dag.add_order_edge("quick", "deeper").compile().invoke({})["slow"] is True


async def test_io_starts_first_and_each_kind_has_its_own_limit():
    started, running, most = [], Counter(), Counter()

    async def work(kind):
        started.append(kind)
        running[kind] += 1
        most[kind] = max(most[kind], running[kind])
        await asyncio.sleep(0)
        running[kind] -= 1

    dag = Dag()
    for number, kind in enumerate(["compute"] * 8 + ["io"] * 8):
        dag.add_task(str(number), work, kind=kind, arguments={"kind": kind})
    await dag.compile(io_limit=3, compute_limit=2).ainvoke({})
    assert (started[:5], most) == (["io"] * 3 + ["compute"] * 2, {"io": 3, "compute": 2})


def test_a_task_cannot_change_the_output_of_another():
    dag = dag_of(make=lambda: {"items": [1]}, meddle=lambda made: made["items"].append(2))
    assert dag.add_data_edge("make", "meddle").compile().invoke({})["make"] == {"items": [1]}


async def test_added_tasks_and_finished_ones_survive_a_failure(saver):
    calls = []

    def seed():
        calls.append("seed")
        spawn("crawl", 1, page=Page("x"))

    def crawl(page: Page) -> int:
        calls.append(depth := len(page.text))
        if depth == 3 and calls.count(3) == 1:
            raise OSError("once")
        for _ in range(2 * (depth < 4)):
            spawn("crawl", depth + 1, page=Page(page.text + "x"))
        return depth

    dag = dag_of(seed=seed, gather=lambda depths: depths)
    dag.add_template("crawl", crawl, spawned_by="seed").add_data_edge("crawl", "gather")
    with pytest.raises(TaskFailed, match="'crawl:3' raised OSError: once") as failure:
        await dag.compile(saver).ainvoke({}, thread())
    assert failure.value.outputs == {"seed": None, "crawl:1": 1, "crawl:2": 2}
    assert (await dag.compile(saver).ainvoke(None, thread()))["gather"] == [1, 2, 3, 4]
    assert calls == ["seed", 1, 2, 3, 3, 4]


def test_only_a_declared_spawner_may_add_tasks():
    with pytest.raises(TaskFailed, match="add_template"):
        dag_of(a=lambda: spawn("b", 1)).compile().invoke({})


def test_a_pause_holds_back_only_what_depends_on_it_and_outputs_keep_their_types():
    def approve(page: Page) -> Page:
        return Page(interrupt(page.text))

    calls = []
    dag = dag_of(fetch=fetch, approve=approve, count=count, aside=lambda: calls.append(1))
    dag.add_data_edge("fetch", "approve").add_data_edge("approve", "count")
    graph = dag.add_order_edge("fetch", "aside").compile(InMemorySaver())
    [pause] = graph.invoke({"url": "x"}, thread())["__interrupt__"]
    assert (pause.value, calls) == ("words from x", [1])
    outputs = graph.invoke(Command(resume="two words"), thread())
    assert (outputs["fetch"], outputs["count"], calls) == (fetch("x"), 2, [1])
    assert graph.get_state(thread()).values["outputs"] == outputs


def test_a_dag_is_drawn_by_its_tasks_and_can_be_a_node():
    state = TypedDict("state", {"url": str, "count": int})  # noqa: UP013
    dag = dag_of(fetch=fetch, count=count).add_data_edge("fetch", "count").compile()
    assert [(edge.source, edge.target) for edge in dag.get_graph().edges] == [("fetch", "count")]
    assert chain(state=state, dag=dag).compile().invoke({"url": "x"}) == {"url": "x", "count": 3}
