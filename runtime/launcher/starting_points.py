"""The projects that `covey init` offers. Each is a fleet file, a module and its test."""

from typing import NamedTuple


class StartingPoint(NamedTuple):
    role: str
    module: str
    code: str
    test: str
    commands: list[str]  # to try once the fleet is up

    @property
    def files(self) -> dict[str, str]:
        return {
            "fleet.toml": _FLEET_FILE.format(role=self.role, module=self.module),
            f"{self.module}.py": self.code,
            f"test_{self.module}.py": self.test,
        }


_FLEET_FILE = """\
name = "starter"
topology = "mesh"  # or "star", or "hierarchical"

[agents.{role}]
run = "{module}:{role}"  # module:attribute
replicas = 2  # one process each
"""

_AGENT = StartingPoint(
    "reader",
    "readers",
    """\
from collections import Counter
from dataclasses import dataclass

from covey.runtime import Agent

reader = Agent("reader")


@dataclass
class Doc:
    text: str


@reader.handler
async def count(doc: Doc) -> dict[str, int]:
    return Counter(doc.text.lower().split())
""",
    """\
from readers import Doc, count, reader


def test_words_are_counted(start_fleet):
    with start_fleet(reader) as fleet:
        assert fleet.call(count, Doc("To be or to go")) == {"to": 2, "be": 1, "or": 1, "go": 1}
""",
    ["""covey call reader count '{"text": "to be or not to be"}'"""],
)

_ACTOR = StartingPoint(
    "cart",
    "carts",
    """\
from dataclasses import dataclass, field
from datetime import timedelta

from covey.runtime import Agent, Context


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


cart = Agent("cart", actor=Cart)  # Each key has a durable Cart of its own.


@cart.handler
async def add(item: str, ctx: Context[Cart]) -> list[str]:
    ctx.actor.items.append(item)
    ctx.set_timer("abandon", after=timedelta(days=1))  # Each item moves it.
    return ctx.actor.items


@cart.handler
async def abandon(ctx: Context[Cart]) -> None:
    ctx.delete_actor()
""",
    """\
import time
from datetime import timedelta

from carts import add, cart


def test_each_key_has_a_cart_until_it_is_abandoned(start_fleet):
    with start_fleet(cart) as fleet:
        assert fleet.call(add, "lamp", key="a") == ["lamp"]
        assert fleet.call(add, "bulb", key="a") == ["lamp", "bulb"]
        assert fleet.call(add, "desk", key="b") == ["desk"]

        fleet.skip(timedelta(days=1))
        deadline = time.monotonic() + 30
        while list(fleet.actors.list("cart")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
""",
    ["""covey call cart add '"lamp"' --key a""", "covey actors show cart a"],
)

_WORKFLOW = StartingPoint(
    "orders",
    "ordering",
    """\
from datetime import timedelta
from typing import TypedDict

from covey.workflows import START, PauseTimeout, StateGraph, interrupt


class Order(TypedDict, total=False):
    item: str
    approved: bool
    outcome: str


def approve(order: Order) -> Order:
    try:
        question = f"Buy a {order['item']}?"
        return {"approved": interrupt(question, response_schema=bool, timeout=timedelta(days=2))}
    except PauseTimeout:
        return {"approved": False}


def buy(order: Order) -> Order:
    return {"outcome": "bought" if order["approved"] else "dropped"}


builder = StateGraph(Order).add_sequence([approve, buy]).add_edge(START, "approve")
orders = builder.compile().as_agent("orders")
""",
    """\
from ordering import orders

from covey.workflows import Runs


def test_an_order_waits_for_its_approval(start_fleet):
    with start_fleet(orders) as fleet:
        runs = Runs(fleet)
        paused = runs.wait(runs.start("orders", {"item": "lamp"}, thread_id="order-1"))
        assert [pause.value for pause in paused.interrupts] == ["Buy a lamp?"]
        assert runs.wait(runs.resume("order-1", True)).values["outcome"] == "bought"
""",
    [
        """covey runs start orders '{"item": "lamp"}' --thread order-1""",
        "covey runs resume order-1 --answer-json true",
    ],
)

_MODEL = StartingPoint(
    "clerk",
    "clerks",
    '''\
from covey.agents import ModelAgent  # This needs covey's `llm` extra.

# "test" is a stand-in that needs no key, and calls each tool once. Write "provider:name" for a
# real model.
clerk = ModelAgent("clerk", model="test", instructions="Help with orders.")


@clerk.tool
async def track(order: int) -> str:
    """Say where an order is."""
    return f"Order {order} is on its way."
''',
    """\
from clerks import clerk

from covey.agents import Reply


def test_the_clerk_looks_an_order_up(start_fleet):
    with start_fleet(clerk) as fleet:
        reply = fleet.call("clerk", "ask", "Where is order 7?", returns=Reply)
        assert "on its way" in reply.text
""",
    ["""covey call clerk ask '"Where is order 7?"'"""],
)

STARTING_POINTS = {"agent": _AGENT, "actor": _ACTOR, "workflow": _WORKFLOW, "model": _MODEL}
