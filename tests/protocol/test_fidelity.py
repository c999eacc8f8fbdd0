"""A value arrives as it was sent, or is refused when it is sent."""

import enum
import json
import os
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    Json,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
)

from covey.protocol import Failure, InvalidPayload, decode, encode
from covey.protocol.marks import well_formed
from covey.workflows import InvalidValue
from covey.workflows.codec import Codec

BERLIN, PARIS = ZoneInfo("Europe/Berlin"), ZoneInfo("Europe/Paris")
T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"


class Size(enum.StrEnum):
    BIG = "big"


@dataclass
class Card:
    last4: str


@dataclass
class Wire:
    iban: str


class Boxed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    side: int = Field(0, serialization_alias="Side")

    @computed_field
    def area(self) -> int:
        return self.side**2


PIECES = ["a", "é", "😀", "\0", "\ud83d", "\udce9", "\\", '"', "\ufffd", "\\uFfFd\x7fd83d"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
SMALL = st.integers(-9, 9)
MOMENTS = [
    datetime(2027, 10, 31, 2, 30, fold=1),
    datetime(2027, 3, 28, 2, 30),
    datetime(2027, 1, 1),
]
ZONED = st.builds(
    lambda moment, zone: moment.replace(tzinfo=zone),
    st.sampled_from(MOMENTS),
    st.sampled_from([BERLIN, PARIS, ZoneInfo("Europe/London"), UTC, None]),
)
LEAVES = [
    (str, TEXT),
    (int, st.integers()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (bytes, st.binary(max_size=3).map(lambda b: b.hex().encode())),
    (date, st.dates()),
    (datetime, ZONED),
    (Decimal, st.decimals(-9, 9, places=2)),
    (UUID, st.uuids()),
    (Colour, st.just(Colour.RED)),
    (Path, st.sampled_from(["a/b.pdf", "caf\udce9"]).map(Path)),
    (Counter[str], st.text("ab", max_size=3).map(Counter)),
    (Card | Wire, st.builds(Card, TEXT) | st.builds(Wire, TEXT)),
    (Boxed, st.builds(Boxed, side=SMALL)),
]
ALIASES = [
    {},
    {"alias": "It"},
    {"serialization_alias": "out"},
    {"validation_alias": "in"},
    {"validation_alias": AliasPath("in", 1)},
    {"validation_alias": AliasChoices("a", "b"), "serialization_alias": "c"},
]


@st.composite
def typed(draw, depth=3, in_model=False):
    """A type, and a strategy for its values."""
    shapes = ["leaf", "list", "dict", "optional", "pair", "model", "dataclass", "struct", "keys"]
    shape = draw(st.sampled_from(shapes[:6] if in_model else shapes)) if depth else "leaf"
    if shape == "leaf":
        return draw(st.sampled_from(LEAVES))
    kind, values = draw(typed(depth - 1, in_model or shape == "model"))
    if shape == "list":
        return list[kind], st.lists(values, max_size=3)
    if shape == "dict":
        return dict[str, kind], st.dictionaries(TEXT, values, max_size=2)
    if shape == "optional":
        return kind | None, st.none() | values
    if shape == "pair":
        return tuple[kind, int], st.tuples(values, SMALL)
    if shape == "model":
        made = create_model("Model", it=(kind, Field(**draw(st.sampled_from(ALIASES)))))
        return made, values.map(lambda it: made.model_construct(it=it))
    made = {
        "dataclass": lambda: make_dataclass("Data", [("it", kind)], frozen=True),
        "struct": lambda: msgspec.defstruct("Struct", [("it", kind)], rename="upper", frozen=True),
        "keys": lambda: TypedDict("Keys", {"it": kind}),
    }[shape]()
    return made, values.map(lambda it: made(it=it))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(typed().flatmap(lambda made: st.tuples(st.just(made[0]), made[1])))
def test_values_of_generated_types_come_back_whole(case):
    kind, value = case
    sent = encode(value)
    json.loads(sent.decode())
    assert encode(decode(sent, kind)) == sent
    if "datetime" not in repr(value):
        assert repr(decode(sent, kind)) == repr(value)
    called = encode(value, whole=True)
    assert repr(decode(called, kind)).count("ZoneInfo") == repr(value).count("ZoneInfo")
    assert bytes(decode(called, msgspec.Raw)) == sent and decode(called) == decode(sent)
    stored, fresh = Codec("It", kind).dump(value)
    resumed = Codec("It", kind).load(stored)
    assert repr(fresh) == repr(resumed)
    assert encode(resumed) == sent and decode(stored) == decode(sent)
    assert repr(resumed).count("ZoneInfo") == repr(value).count("ZoneInfo")


def model(kind, value, default=...):
    return create_model("Model", it=(kind, default))(it=value)


@pytest.mark.parametrize(
    "value",
    [
        model(SecretStr, "tulip"),
        model(SecretBytes, b"tulip"),
        model(dict[str, list[SecretStr | None]], {"a": ["tulip"]}),
        model(Any, SecretStr("tulip")),
        model(str, "tulip", Field("", exclude=True)),
        model(str, "tulip", Field("", exclude_if=bool)),
        model(Annotated[str, PlainSerializer(lambda text: text[:2])], "tulip"),
        model(Annotated[int, AfterValidator(lambda n: n * 100)], 1),
        model(Any, {"a": Card(SecretStr("tulip"))}),
        model(Any, {SecretStr("tulip")}),
        model(Any, model(str, "tulip", Field("", exclude=True))),
        Card(SecretStr("tulip")),
    ],
)
def test_what_would_arrive_changed_is_refused_and_not_shown(value):
    with pytest.raises(InvalidPayload) as refusal:
        encode({"deep": [value]})
    assert "tulip" not in str(refusal.value)
    assert type(Failure.of(refusal.value, raised=True).error("w-0")) is InvalidPayload


class Pair(NamedTuple):
    how: Card | Wire
    count: int = 1


@dataclass
class Tree(Generic[T]):
    leaf: T | Card
    below: "list[Tree[Wire]]" = field(default_factory=list)


@pydantic.dataclasses.dataclass
class Aliased:
    it: int = Field(0, alias="It")


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


@dataclass
class Gold(Card):
    limit: int = 0


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (None, model(Json[list[int]], "[1]")),
        (None, model(Json[str], '"1"')),
        (None, model(SecretStr | None, None)),
        (None, model(str, "", Field("", exclude=True))),
        (None, model(HttpUrl, "https://example.com/a")),
        (None, model(set[int], {3, 1})),
        (None, RootModel[list[Boxed]]([Boxed(side=2)])),
        (None, Aliased(It=2)),
        (None, model(Aliased, Aliased(It=2))),
        (None, model(dict[str, int], {"\udce9": 1})),
        (None, model(Any, {"\udce9": ["\udce9"]})),
        (None, Pair(Wire("X"))),
        (Tree[Wire], Tree(Wire("X"), [Tree(Card("1"))])),
        (list[Card | Gold], [Gold("1"), Card("2")]),
        (list[Card | Boxed | int | None], [Boxed(side=1), Card("2"), 3, None]),
        (list[Annotated[Cat | Dog, Field(discriminator="kind")]], [Dog(), Cat()]),
        (list[Card] | list[Wire], [Wire("X")]),
        (list[date | datetime], [datetime(2027, 1, 1), date(2027, 1, 1)]),
        (Path | int, Path("a")),
        (dict[Path, int], {Path("a"): 1}),
        (defaultdict[str, list[Card]], defaultdict(list, a=[Card("1")])),
        (OrderedDict[int, str], OrderedDict({2: "a", 1: "b"})),
        (deque[Card], deque([Card("1")])),
        (None, numpy.float32(0.1)),
        (None, os.fsdecode(b"caf\xe9") + "\ud83d\ude00\0"),
    ],
)
def test_ordinary_values_arrive_and_are_stored_as_they_are(kind, value):
    kind = kind or type(value)
    assert repr(decode(encode(value), kind)) == repr(value)
    assert repr(Codec("It", kind).dump(value)[1]) == repr(value)


def test_numpy_scalars_are_plain_numbers():
    scalars = [numpy.float64(1.5), numpy.int8(2), numpy.bool_(True), numpy.str_("a"), None]
    assert encode(scalars) == b'[1.5,2,true,"a",null]'
    assert repr(Codec("It").dump(scalars)[1]) == "[1.5, 2, True, 'a', None]"
    for refused in (numpy.float32("nan"), numpy.datetime64(1, "ns"), deque([float("inf")])):
        with pytest.raises(InvalidPayload):
            encode(refused)


def test_a_model_may_hold_anything_that_has_a_json_form():
    value = model(Any, {"a": (1, date(2027, 1, 1), Card("1"), numpy.int8(2), Colour.RED, Cat())})
    assert decode(encode(value))["it"] == {
        "a": [1, "2027-01-01", {"last4": "1"}, 2, "red", {"kind": "cat"}]
    }
    assert encode(model(Any, [b"abc", timedelta(days=400)])) == b'{"it":["abc","P1Y35D"]}'


def test_members_of_a_union_that_look_alike_are_never_confused():
    gift = make_dataclass("Gift", [("last4", str)])
    with pytest.raises(InvalidPayload, match="cannot be told apart"):
        decode(encode(gift("1")), Card | gift)
    with pytest.raises(InvalidValue, match="would come back"):
        Codec("It", Card | gift).dump(gift("1"))


def test_a_raw_part_keeps_its_marks_for_whoever_reads_it():
    value = [datetime(2027, 3, 27, 9, tzinfo=BERLIN), "\ud83d"]
    codec = Codec("It", tuple[datetime, str])
    outer = encode([msgspec.Raw(codec.encode(value))])
    assert repr(codec.load(bytes(decode(outer, list[msgspec.Raw])[0]))) == repr(tuple(value))


def test_a_checkpoint_keeps_each_zone_by_name():
    nine = datetime(2027, 3, 27, 9, tzinfo=BERLIN)
    value = (nine.isoformat(), nine, nine.replace(tzinfo=PARIS))
    codec = Codec("It", tuple[str, datetime, datetime])
    back = codec.load(codec.dump(value)[0])
    assert repr(back) == repr(value)
    assert (back[1] + timedelta(days=1)).isoformat() == "2027-03-28T09:00:00+02:00"


class Cached(BaseModel):
    _seen: int = PrivateAttr(0)


def test_a_fresh_run_goes_on_with_the_stored_form():
    value = {"count": Counter("a"), "lists": defaultdict(list), "size": Size.BIG}
    assert repr(Codec("It").dump(value)[1]) == "{'count': {'a': 1}, 'lists': {}, 'size': 'big'}"
    cached = Cached()
    cached._seen = 1
    assert Codec("It", Cached).dump(cached)[1]._seen == 0


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Any, {"colour": Colour.RED}),
        (Any, {1: "a", "1": "b"}),
        (list[Card], [Gold("1", 5)]),
        (defaultdict[str, int], defaultdict(lambda: 7)),
        (deque[int], deque([1], maxlen=1)),
        (float, 2**53 + 1),
        (datetime, datetime(1890, 1, 1, tzinfo=BERLIN)),
    ],
)
def test_a_checkpoint_refuses_what_it_can_neither_keep_nor_simplify(kind, value):
    with pytest.raises(InvalidValue):
        Codec("It", kind).dump(value)


@pytest.mark.parametrize(
    "new",
    [
        make_dataclass("Order", [("item", str), ("price", int, 0)]),
        msgspec.defstruct("Order", [("item", str)]),
        create_model("Order", item=str),
        TypedDict("Order", {"item": str}),
    ],
)
def test_stored_data_that_a_new_type_would_drop_is_refused_at_any_depth(new):
    stored = b'{"7":[null,{"item":"lamp","cents":900}]}'
    with pytest.raises(InvalidValue, match=r"\$\.7\.1\.cents"):
        Codec("It", dict[int, list[new | None]], Any).load(stored)


def test_a_type_may_gain_fields_and_rename_them_with_an_alias():
    renamed = Field(validation_alias=AliasChoices("price", "cents"))
    new = create_model("Order", price=(int, renamed), note=(str, ""))
    assert Codec("It", new).load(b'{"cents":900}').price == 900


def test_a_validator_that_sees_the_whole_input_may_migrate_it():
    class Order(BaseModel):
        euros: int

        @pydantic.model_validator(mode="before")
        @classmethod
        def migrate(cls, given):
            return {"euros": given["cents"] // 100} if "cents" in given else given

    assert Codec("It", Order).load(b'{"cents":900}').euros == 9


def test_defaults_that_were_filled_in_are_stored():
    codec = Codec("It", make_dataclass("Job", [("id", UUID, field(default_factory=uuid4))]))
    stored, fresh = codec.dump({})
    assert codec.load(stored) == fresh


def test_text_is_made_well_formed_for_readers_that_need_it():
    assert well_formed([Card("\ud83d" + "\ude00 \ud83d")]) == [Card("😀 \ufffd")]
