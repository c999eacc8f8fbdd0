"""What JSON would lose without a word arrives in a call or task, or is refused."""

import contextlib
import enum
import json
import re
import threading
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest
from pydantic import BaseModel, PlainSerializer, PrivateAttr, SecretStr, create_model

from covey.protocol import InvalidPayload, decode, encode
from covey.runtime import Agent
from covey.runtime.durable.records import digest
from covey.workflows.codec import Codec
from covey.workflows.errors import InvalidValue

NINE = datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Berlin"))


class Party(BaseModel):
    name: str
    parent: "Party | None" = None


class Firm(Party):
    vat: str = "none"


class Polite(Party):
    def greet(self):
        return f"Dear {self.name}"


class Bill(BaseModel):
    to: Party
    due: datetime = NINE
    _note: str = ""
    _lock: Any = PrivateAttr(default_factory=threading.Lock)

    def model_post_init(self, context):
        self._note = self.to.name

    @cached_property
    def itself(self):
        return self


@dataclass
class Card:
    last4: str


@dataclass
class Gold(Card):
    limit: int = 0


@dataclass
class Order:
    card: Card


class Colour(enum.Enum):
    RED = "red"


def noted():
    bill = Bill(to=Party(name="a"))
    bill._note = "tulip"
    return bill


FIRM = Firm(name="a", vat="1")


@pytest.mark.parametrize(
    "value",
    [
        Bill(to=FIRM),
        Party(name="b", parent=FIRM),
        create_model("Plain", all=list[Party])(all=[FIRM]),
        create_model("Holder", card=Card)(card=Gold("1")),
    ],
)
def test_a_model_does_not_leave_a_subclass_field_behind(value):
    data = encode(value, whole=True)
    assert re.search(rb'"vat":"1"|"limit":0', data)
    with pytest.raises(InvalidPayload, match=r"Declare `(Party \| Firm|Card \| Gold)`"):
        decode(data, type(value))
    with pytest.raises(InvalidValue, match="would be lost"):
        Codec("The field", type(value)).dump(value)


def test_a_subclass_that_cannot_be_sent_whole_is_refused():
    class Base(BaseModel):
        name: str = "a"

    class Login(Base):
        password: SecretStr

    class Wide(Base):
        width: int = 1

    with pytest.raises(InvalidPayload, match=r"Login\.password"):
        encode(create_model("Holder", it=Base)(it=Login(password="tulip")))
    narrowed = Annotated[Base, PlainSerializer(lambda it: {"name": it.name})]
    with contextlib.suppress(InvalidPayload):
        assert b"width" in encode(create_model("Narrow", it=narrowed)(it=Wide()))


@pytest.mark.parametrize(
    ("kind", "value"), [(Order, Order(Gold("1"))), (list[Party], [FIRM]), (Party, FIRM)]
)
def test_a_reader_does_not_cut_a_subclass_down(kind, value):
    with pytest.raises(InvalidPayload, match=r"Declare `(Party \| Firm|Card \| Gold)`"):
        decode(encode(value), kind)


def test_what_loses_no_subclass_field_still_arrives():
    assert decode(encode(FIRM), Party | Firm) == FIRM
    either = create_model("Either", all=list[Party | Firm])
    both = either(all=[FIRM, Party(name="b"), Firm(name="c")])
    assert decode(encode(both, whole=True), either) == both
    assert decode(encode(Bill(to=Polite(name="a"))), Bill).to == Party(name="a")
    assert decode(b'{"card":{"last4":"limit","new":1},"limit":2}', Order) == Order(Card("limit"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda bill: [bill],
        lambda bill: create_model("Typed", it=Bill)(it=bill),
        lambda bill: create_model("Loose", it=Any)(it={"a": bill}),
    ],
)
def test_a_private_attribute_is_refused_only_if_the_reader_would_not_make_it_again(wrap):
    assert (bill := Bill(to=Party(name="a"))).itself
    assert encode(wrap(bill), whole=True)
    with pytest.raises(InvalidPayload, match=r"Bill\._note is set") as refusal:
        encode(wrap(noted()), whole=True)
    assert "tulip" not in str(refusal.value)


@pytest.mark.parametrize("key", [1, 1.5, date(2027, 1, 1), UUID(int=7), Colour.RED, Path("a")])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda it: it,
        lambda it: Card({"a": [it]}),
        lambda it: {"long": {f"k{n}": n for n in range(999)} | it},
        lambda it: [*({"n": n} for n in range(999)), it, 1 << 70],
    ],
)
def test_keys_that_json_writes_alike_are_refused(key, wrap):
    (text,) = decode(encode({key: 0}))
    assert text.encode() in encode(wrap({key: "a", "other": "b"}))
    with pytest.raises(InvalidPayload, match="only one would arrive"):
        encode(wrap({key: "a", text: "b"}))


@pytest.mark.parametrize("key", [None, (1, 2)])
def test_a_key_with_no_json_form_is_named_as_a_key(key):
    with pytest.raises(InvalidPayload, match="a dict's key is a"):
        encode({key: 1})


@pytest.mark.parametrize("value", [NINE, [NINE]])
def test_a_zone_does_not_make_a_stored_task_other_work(value):
    assert digest(encode(value, whole=True)) == digest(encode(value))


clerk = Agent("clerk")


@clerk.handler
async def postpone(bill: Bill) -> datetime:
    return bill.due + timedelta(days=1)


@clerk.handler
def days(start: datetime):
    yield start + timedelta(days=1)


def test_the_same_time_tomorrow_is_the_same_at_the_receiver(start_fleet):
    bill, tomorrow = Bill(to=Party(name="a")), NINE + timedelta(days=1)
    with start_fleet(clerk) as fleet:
        answers = [
            fleet.call("clerk", "postpone", bill, returns=datetime),
            fleet.submit("clerk", "postpone", bill, returns=datetime).result(),
            *fleet.submit_many("clerk", "postpone", [bill], returns=datetime).results(),
            *fleet.map("clerk", "postpone", [bill], returns=datetime),
            *fleet.stream("clerk", "days", NINE, returns=datetime),
            *fleet.gather("clerk", "postpone", bill, returns=datetime).answers.values(),
        ]
        assert list(map(repr, answers)) == [repr(tomorrow)] * 6
        outside = fleet.call("clerk", "postpone", bill, returns=msgspec.Raw)
        assert json.loads(bytes(outside)) == "2027-03-28T09:00:00+02:00"
        assert fleet.call("clerk", "postpone", bill) == "2027-03-28T09:00:00+02:00"
        for send in (fleet.call, fleet.submit):
            with pytest.raises(InvalidPayload, match="_note is set"):
                send("clerk", "postpone", noted())
