import math
from dataclasses import dataclass

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.protocol import InvalidPayload, LimitExceeded, decode, encode
from covey.protocol.limits import MAX_NESTING, MAX_PAYLOAD

TRICKY_TEXT = st.text('[]{}"\\\nnul ')
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TRICKY_TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TRICKY_TEXT, inner),
    max_leaves=10,
)


@dataclass
class Reading:
    value: float


class Model(pydantic.BaseModel):
    value: float = pydantic.Field(alias="Value")


@given(JSON)
def test_json_values_come_back_unchanged(value):
    assert decode(encode(value)) == value


@given(st.integers(MAX_NESTING - 2, MAX_NESTING + 2), TRICKY_TEXT, st.randoms())
def test_nesting_is_refused_exactly_past_the_limit_whatever_the_strings_hold(depth, text, random):
    value = text
    for _ in range(depth):
        value = [text, value] if random.random() < 0.5 else {text: value}
    if depth <= MAX_NESTING:
        assert decode(encode(value)) == value
    else:
        with pytest.raises(InvalidPayload, match="nested more than 200"):
            encode(value)


def test_size_is_refused_exactly_past_the_limit():
    assert len(encode("x" * (MAX_PAYLOAD - 2))) == MAX_PAYLOAD
    with pytest.raises(LimitExceeded, match="is 67,108,865; the limit is 67,108,864"):
        encode("x" * (MAX_PAYLOAD - 1))


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda n: n,
        Reading,
        lambda n: {"a": [1 << 70, {n}]},
        lambda n: ["x" * 999, n],
        lambda n: Model(Value=n),
    ],
)
def test_a_number_that_json_would_turn_into_null_is_refused(number, wrap):
    with pytest.raises(InvalidPayload, match="JSON cannot carry"):
        encode(wrap(number))


def test_pydantic_models_keep_their_aliases_at_any_depth():
    models = {"a": [Model(Value=1)]}
    assert decode(encode(models), dict[str, list[Model]]) == models
    with pytest.raises(InvalidPayload, match="Value"):
        decode(b'{"value": 1}', Model)


def test_a_union_of_pydantic_models_comes_back_as_its_members():
    cat, dog = pydantic.create_model("Cat", lives=int), pydantic.create_model("Dog", breed=str)
    pets = [dog(breed="collie"), cat(lives=9)]
    assert decode(encode(pets), list[cat | dog]) == pets


@dataclass(frozen=True)
class Leaf:
    weight: int = 1


@dataclass
class Branch:
    below: "list[Branch | None]"
    name: str = "unnamed"


@pytest.mark.parametrize(
    ("kind", "sent", "complete"),
    [
        (Leaf, b"{}", {"weight": 1}),
        (dict[str, tuple[Leaf, int]], b'{"a": [{}, 2]}', {"a": [{"weight": 1}, 2]}),
        (
            Branch,
            b'{"below": [{"below": []}], "name": "x"}',
            {"below": [{"below": [], "name": "unnamed"}], "name": "x"},
        ),
    ],
)
def test_a_dataclass_that_was_read_without_its_defaults_is_written_with_them(kind, sent, complete):
    assert decode(encode(decode(sent, kind))) == complete
