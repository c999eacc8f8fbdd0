"""The same generated graph, built on covey and on LangGraph, must behave the same."""

import operator
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.runnables import RunnableLambda
from langgraph import errors, graph, types
from langgraph.checkpoint.memory import InMemorySaver

from covey import workflows
from tests.workflows.graphs import thread

LANGGRAPH = SimpleNamespace(**vars(errors) | vars(types) | vars(graph), InMemorySaver=InMemorySaver)
END = workflows.END


class State(TypedDict):
    log: Annotated[list[str], operator.add]
    total: Annotated[int, lambda total, more: (total * 3 + more) % 1009]  # order matters
    last: str


@st.composite
def designs(draw, *, pauses):
    names = draw(st.permutations("abcde"))[: draw(st.integers(1, 5))]
    name = st.sampled_from(names)
    target = st.sampled_from([*names, END])
    # Only covey makes a deferred node wait for Sends, so no graph has both.
    defers = not pauses and draw(st.booleans())
    send = st.nothing() if defers else st.tuples(name, st.integers(0, 9))
    choice = st.lists(target | send, max_size=2)

    def rarely(strategy, otherwise=None):
        return draw(strategy) if draw(st.integers(0, 3)) == 3 else otherwise

    nodes = {
        node: SimpleNamespace(
            overwrites=not pauses and rarely(st.just(True)),
            edges=draw(st.lists(target, max_size=2, unique=True)),
            routes=rarely(st.lists(choice, min_size=1, max_size=3)),
            goto=rarely(choice),
            defer=defers and rarely(st.booleans(), False),
            nested=rarely(st.booleans()),
            asks=pauses and rarely(st.integers(1, 2)),
        )
        for node in names
    }
    return SimpleNamespace(
        nodes=nodes,
        entries=draw(st.lists(name, min_size=1, max_size=2, unique=True)),
        joins=rarely(st.tuples(st.lists(name, min_size=1, max_size=3, unique=True), name)),
        before=rarely(st.lists(name, max_size=2)) if pauses else None,
        after=rarely(st.lists(name, max_size=2)) if pauses else None,
    )


def build(library, design):
    def targets(choice):
        return [
            library.Send(to[0], {"total": to[1], "log": []}) if isinstance(to, tuple) else to
            for to in choice
        ]

    def make_node(name, node):
        def work(state):
            answers = [library.interrupt(f"{name}{n}?") for n in range(node.asks or 0)]
            update = {"log": [f"{name}{state['total']}{answers}"], "total": ord(name)}
            return update | ({"last": name} if node.overwrites else {})

        inner = library.StateGraph(State).add_node("work", work).set_entry_point("work").compile()

        def run(state):
            update = inner.invoke({"total": state["total"]}) if node.nested else work(state)
            return library.Command(update=update, goto=targets(node.goto)) if node.goto else update

        return run

    def make_router(routes):
        return lambda state: targets(routes[state["total"] % len(routes)])

    builder = library.StateGraph(State)
    for name, node in design.nodes.items():
        builder.add_node(name, make_node(name, node), defer=node.defer)
    for name, node in design.nodes.items():
        for target in node.edges:
            builder.add_edge(name, target)
        if node.routes:
            builder.add_conditional_edges(name, make_router(node.routes))
    for name in design.entries:
        builder.add_edge(library.START, name)
    if design.joins:
        builder.add_edge(*design.joins)
    return builder.compile(
        library.InMemorySaver(), interrupt_before=design.before, interrupt_after=design.after
    )


def observe(library, compiled, given):
    """The states that a run streams, and how it ends."""
    states = []
    try:
        for state in compiled.stream(
            given, thread() | {"recursion_limit": 4}, stream_mode="values"
        ):
            if "__interrupt__" not in state:
                states.append(state)
    except library.GraphRecursionError:
        return states, "too long"
    except library.InvalidUpdateError:
        return states, "conflict"
    snapshot = compiled.get_state(thread())
    asked = sorted(pause.value for pause in snapshot.interrupts)
    return states, (snapshot.values, sorted(snapshot.next), asked)


@pytest.mark.heavy
@settings(max_examples=120)
@given(designs(pauses=False), st.lists(st.integers(0, 9), min_size=1, max_size=2))
def test_generated_graphs_pass_through_the_same_states(design, inputs):
    def transcript(library):
        compiled = build(library, design)
        for total in inputs:
            yield (seen := observe(library, compiled, {"total": total}))
            if isinstance(seen[1], str):
                return

    assert list(transcript(workflows)) == list(transcript(LANGGRAPH))


@pytest.mark.heavy
@settings(max_examples=60)
@given(designs(pauses=True))
def test_generated_graphs_pause_and_resume_alike(design):
    def transcript(library):
        compiled, given = build(library, design), {"total": 1}
        for turn in range(4):
            yield (ending := observe(library, compiled, given)[1])
            if isinstance(ending, str) or not ending[1]:
                return
            pauses = compiled.get_state(thread()).interrupts
            answers = {pause.id: f"{pause.value}{turn}" for pause in pauses}
            given = library.Command(resume=answers) if answers else None

    assert list(transcript(workflows)) == list(transcript(LANGGRAPH))


def test_editing_replaying_and_forking_give_the_same_states():
    def transcript(library):
        builder = library.StateGraph(State)
        for name in "abc":
            builder.add_node(name, lambda state, name=name: {"log": [name], "last": name})
        builder.add_edge(library.START, "a")
        builder.add_conditional_edges("a", lambda state: "b" if state["total"] % 2 else "c")
        compiled = builder.compile(library.InMemorySaver(), interrupt_after=["a"])
        yield compiled.invoke({"total": 1}, thread())
        paused = compiled.get_state(thread())
        compiled.update_state(thread(), {"total": 1})
        yield compiled.get_state(thread()).next
        yield compiled.invoke(None, thread())
        yield compiled.invoke(None, paused.config)
        yield compiled.invoke(None, compiled.update_state(paused.config, {"log": ["x"]}, "b"))
        yield compiled.invoke({"total": 2}, paused.config)
        yield compiled.invoke(library.Command(update={"last": "me"}), thread())
        yield list(compiled.stream({"total": 5}, thread("other")))

    assert list(transcript(workflows)) == list(transcript(LANGGRAPH))


def test_runnables_batches_and_bound_configs_port_unchanged():
    def describe(state, config):
        return {"last": f"{config['metadata']['kind']} {config['configurable']['user']}"}

    def transcript(library):
        builder = library.StateGraph(State).add_edge(library.START, "double")
        builder.add_node("double", RunnableLambda(lambda state: {"log": state["log"]}))
        builder.add_node(describe, metadata={"kind": "for"}).add_edge("double", "describe")
        compiled = builder.compile().with_config({"configurable": {"user": "me"}})
        yield compiled.batch([{"log": ["a"]}, {"log": ["b"]}])
        yield [type(result) for result in compiled.batch([{"log": 1}], return_exceptions=True)]
        yield compiled.invoke({"log": ["a"]}, thread(user="you"), stream_mode="updates")

    assert list(transcript(workflows)) == list(transcript(LANGGRAPH))


def test_a_paused_subgraph_shows_its_own_state():
    def transcript(library):
        inner = library.StateGraph(State).add_edge(library.START, "a")
        inner.add_sequence([("a", lambda _: {"last": "a"}), ("b", lambda _: library.interrupt(1))])
        compiled = inner.compile()
        for saver in (None, library.InMemorySaver()):
            outer = library.StateGraph(State).add_edge(library.START, "inner")
            compiled = outer.add_node("inner", compiled).compile(saver)
        compiled.invoke({"total": 1}, thread())
        state = compiled.get_state(thread(), subgraphs=True)
        while state:
            yield state.values, state.next, [pause.value for pause in state.interrupts]
            state = state.tasks[0].state

    assert list(transcript(workflows)) == list(transcript(LANGGRAPH))
