"""Reducers that only add are recognised, on this Python, and no others are."""

import dis
import operator
from types import FunctionType
from typing import Annotated, TypedDict

import pytest

from covey.workflows import InMemorySaver, add_messages, copies
from covey.workflows.codec import Codec
from covey.workflows.graph import reducers
from tests.workflows.graphs import chain, thread


def concatenate(left: list, right: list) -> list:
    """Names, annotations and a docstring make no difference."""
    return left + right


def test_the_examples_depend_on_nothing_outside_their_bytecode():
    outside = {*dis.hasconst, *dis.hasname, *dis.hasfree}
    for example in (*reducers.LIST_REDUCERS, *reducers.DICT_REDUCERS):
        if type(example) is FunctionType:
            assert not outside & {step.opcode for step in dis.get_instructions(example)}


@pytest.mark.parametrize(
    "reducer",
    [
        lambda a, b: b + a,
        lambda a, b: a + a,
        lambda a, b: a - b,
        lambda a, b: (a + b)[-2:],
        lambda a, b: [*a, b],
        lambda a, b: [*b, *a],
        lambda a, b: {*a, *b},
        lambda a, b: b | a,
        lambda a, b: {**b, **a},
        lambda a, *b: a + b,
        max,
    ],
)
def test_a_reducer_that_does_anything_else_is_not_recognised(reducer):
    assert not reducers.appends_lists(reducer) and not reducers.merges_dicts(reducer)


def rows(numbers):
    return [{"role": "user", "id": str(n)} for n in numbers]


def table(numbers):
    return {str(n): [n] for n in numbers}


@pytest.mark.parametrize(
    ("kind", "reducer", "items"),
    [
        (list, operator.add, rows),
        (list, concatenate, rows),
        (list, lambda old, new: [*old, *new], rows),
        (list, add_messages, rows),
        (dict, operator.or_, table),
        (dict, lambda old, new: old | new, table),
        (dict, lambda old, new: {**old, **new}, table),
    ],
)
def test_a_step_copies_and_encodes_only_what_it_adds(monkeypatch, kind, reducer, items):
    size, work, copy, encode = 2000, [0], copies._copy, Codec.encode

    def counted_copy(value):
        work[-1] += 1
        return copy(value)

    def counted_encode(codec, value):
        work[-1] += len(data := encode(codec, value))
        return data

    def step(state):
        work.append(0)
        return {"field": items([size + len(work) - 2])}

    monkeypatch.setattr(copies, "_copy", counted_copy)
    monkeypatch.setattr(Codec, "encode", counted_encode)
    state = TypedDict("Growing", {"field": Annotated[kind, reducer]})  # noqa: UP013
    graph = chain(state=state, a=step, b=step, c=step).compile(InMemorySaver())
    assert graph.invoke({"field": items(range(size))}, thread())["field"] == items(range(size + 3))
    assert max(work[1:]) < 200
