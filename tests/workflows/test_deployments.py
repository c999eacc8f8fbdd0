"""Threads that meet new code, and states that have rules of their own."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass, make_dataclass
from functools import partial
from typing import Annotated

import msgspec
import pydantic
import pytest

from covey.protocol import RemoteError
from covey.workflows import (
    START,
    Command,
    Dag,
    GraphMismatch,
    InMemorySaver,
    InvalidAnswer,
    InvalidUpdateError,
    Runs,
    Send,
    StateGraph,
    Vertex,
    interrupt,
    run_vertices_on,
    task,
    vertex_agent,
)
from covey.workflows.engine.questions import fingerprint
from covey.workflows.log import retention
from tests.workflows.graphs import Log, chain, note, side_by_side, thread


def asking(saver, *questions):
    return chain(ask=lambda _: {"log": [f"{q}{interrupt(q)}" for q in questions]}).compile(saver)


def test_an_answer_waits_for_its_own_question_when_another_is_put_first():
    saver = InMemorySaver()
    [refund] = asking(saver, "refund?").invoke({}, thread())["__interrupt__"]
    new = asking(saver, "close?", "refund?")
    [close] = new.invoke(Command(resume={refund.id: "yes"}), thread())["__interrupt__"]
    assert close.value == "close?"
    with pytest.raises(InvalidAnswer):
        new.invoke(Command(resume={refund.id: "yes"}), thread())
    assert new.invoke(Command(resume="no"), thread()) == {"log": ["close?no", "refund?yes"]}


def test_a_changed_question_takes_the_place_of_the_open_one():
    saver = InMemorySaver()
    asking(saver, "$5?").invoke({}, thread())
    new = asking(saver, "$500?")
    new.invoke(None, thread())
    assert [pause.value for pause in new.get_state(thread()).interrupts] == ["$500?"]
    assert new.invoke(Command(resume="no"), thread()) == {"log": ["$500?no"]}


def test_a_question_is_the_same_in_any_order_of_its_sets_and_keys():
    assert list({0, 8}) != list({8, 0})
    assert fingerprint({"a": {0, 8}, "b": 1}) == fingerprint({"b": 1, "a": {8, 0}})
    assert fingerprint([0, 8]) != fingerprint([8, 0])


def sent_to(kind, saver):
    def node(order):
        interrupt("?")

    node.__annotations__ = {"order": kind}
    builder = StateGraph(Log).add_node(node)
    return builder.add_conditional_edges(START, lambda _: Send("node", kind(9))).compile(saver)


def made_by_a_task(kind, saver):
    make = task(lambda: kind(9), returns=kind)
    return chain(node=lambda _: make().result() and interrupt("?") and None).compile(saver)


def made_in_a_dag(kind, saver):
    def make():
        return kind(9)

    make.__annotations__ = {"return": kind}
    dag = Dag().add_task("make", make).add_task("ask", lambda order: interrupt("?"))
    return dag.add_data_edge("make", "ask").compile(saver)


@pytest.mark.parametrize("build", [sent_to, made_by_a_task, made_in_a_dag])
@pytest.mark.parametrize("field", [("cents", str), ("price", int, 0)])
def test_a_stored_value_that_no_longer_fits_is_a_mismatch(build, field):
    saver, old = InMemorySaver(), make_dataclass("Order", [("cents", int)])
    build(old, saver).invoke({}, thread())
    with pytest.raises(GraphMismatch, match="cents"):
        build(make_dataclass("Order", [field]), saver).invoke(Command(resume=True), thread())


def test_a_send_gives_a_fresh_run_the_stored_form():
    seen = []

    def node(arg):
        seen.append(type(arg["counts"]))
        interrupt("?")

    builder = StateGraph(Log).add_node(node)
    builder.add_conditional_edges(START, lambda _: Send("node", {"counts": Counter("ab")}))
    graph = builder.compile(InMemorySaver())
    graph.invoke({}, thread())
    graph.invoke(Command(resume=True), thread())
    assert seen == [dict, dict]


class Model(pydantic.BaseModel):
    stock: int = pydantic.Field(0, ge=0)


class Struct(msgspec.Struct):
    stock: Annotated[int, msgspec.Meta(ge=0)] = 0


@dataclass
class Plain:
    stock: int = 0

    def __post_init__(self):
        if self.stock < 0:
            raise ValueError("stock is below 0")


@pytest.mark.parametrize("state", [Model, Struct, Plain])
@pytest.mark.parametrize("shape", [chain, side_by_side])
def test_state_that_breaks_its_rules_is_not_stored(state, shape):
    builder = shape(state=state, look=lambda _: None, take=lambda s: {"stock": s.stock - 1})
    graph = builder.compile(InMemorySaver())
    graph.invoke({"stock": 1}, thread())
    for write in (
        lambda: graph.invoke({}, thread()),
        lambda: graph.invoke({"stock": -5}, thread()),
        lambda: graph.update_state(thread(), {"stock": -5}),
    ):
        with pytest.raises(InvalidUpdateError, match="stock"):
            write()
        assert graph.get_state(thread()).values == {"stock": 0}
    assert graph.invoke({"stock": 3}, thread()) == {"stock": 2}


def test_the_state_keeps_what_its_model_tidies_and_draws_and_no_validator_piles_up():
    seen = []

    class Order(pydantic.BaseModel):
        name: Annotated[str, pydantic.AfterValidator(str.title)]
        cents: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)]
        id: int = pydantic.Field(default_factory=itertools.count().__next__)

    graph = chain(state=Order, a=seen.append, b=seen.append).compile(InMemorySaver())
    result = graph.invoke({"name": "ada", "cents": 2}, thread())
    assert result["name"] == "Ada"
    assert [(order.cents, order.id) for order in seen] == [(200, result["id"])] * 2


@pytest.mark.parametrize("jump", [-86_400, 86_400])
async def test_a_jump_of_the_wall_clock_changes_no_expiry(jump, monkeypatch):
    saver, real = InMemorySaver(ttl=60), time.time
    graph = chain(a=note("a")).compile(saver)
    await graph.ainvoke({}, thread("before"))
    monkeypatch.setattr(time, "time", lambda: real() + jump)
    await graph.ainvoke({}, thread("after"))
    assert await retention.expire(saver, now=await saver.now()) == []
    assert await retention.expire(saver, now=await saver.now() + 61) == ["before", "after"]


class Holding(Vertex):
    def compute(self, messages):
        self.value = Plain(3) if self.parameters else Counter("a")
        if self.superstep:
            self.vote_to_halt()


async def test_a_vertex_value_that_a_rollback_would_change_is_refused(start_fleet):
    async with start_fleet(vertex_agent("vertices", Holding)) as fleet:
        run = partial(run_vertices_on, fleet, "vertices", Holding, [(0, 0)], checkpoint_every=1)
        assert await run() == {0: {"a": 1}}
        with pytest.raises(RemoteError, match=r"InvalidValue: A vertex holds Plain\(stock=3\)"):
            await run(parameters=True)


APPROVALS = """
from typing import TypedDict
from covey.workflows import START, StateGraph, interrupt

class Order(TypedDict, total=False):
    answer: str

def {node}(order):
    return dict(answer=interrupt("?"))

orders = StateGraph(Order).add_node({node}).add_edge(START, "{node}").compile().as_agent("orders")
"""


async def test_in_a_roll_a_thread_is_left_to_the_code_that_fits_it(start_fleet, tmp_path):
    def running(node):
        (tmp_path / f"{node}.py").write_text(APPROVALS.format(node=node))
        path = tmp_path / f"{node}.toml"
        path.write_text(f'metrics = false\n[agents.orders]\nrun = "{node}:orders"\n')
        return path

    async with start_fleet(running("newer")) as fleet:
        runs, threads = Runs(fleet), "abcd"
        for id in threads:
            await runs.wait(await runs.start("orders", {}, thread_id=id))
        async with start_fleet(running("older"), name=fleet.name):
            await fleet.until(lambda view: len(view.workers("orders", "start")) == 2)
            for run in [await runs.resume(id, id) for id in threads]:
                assert (await runs.wait(run)).values == {"answer": run.thread_id}
