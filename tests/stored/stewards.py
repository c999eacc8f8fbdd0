"""The agents for the kinds of data that 0.2 added to the saved stores."""

from dataclasses import dataclass, field
from typing import TypedDict

from covey.runtime import Agent, Context
from covey.workflows import (
    START,
    Dag,
    StateGraph,
    Vertex,
    interrupt,
    sleep,
    vertex_agent,
    wait_for,
)

DECADE = 10 * 365 * 86_400  # the longest that anything may wait or be kept
SOON = 90  # later than the store is saved, and sooner than it is opened


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


carts, mailer = Agent("carts", actor=Cart), Agent("mailer")


@carts.handler
async def add(item: str, ctx: Context[Cart]) -> int:
    ctx.actor.items.append(item)
    return len(ctx.actor.items)


@carts.handler
async def leave(ctx: Context[Cart]) -> None:
    ctx.send("mailer", "mail", "left", tenant="carts")
    ctx.set_timer("remind", "soon", after=SOON)
    ctx.set_timer("far", "far", after=DECADE, method="remind")


@carts.handler
async def remind(text: str, ctx: Context[Cart]) -> None:
    ctx.actor.items.append(f"reminded {text}")


@mailer.handler
async def mail(text: str) -> str:
    return f"mailed {text}"


class Invoice(TypedDict, total=False):
    sleeps: bool
    paid: int


def collect(invoice: Invoice):
    if invoice["sleeps"]:
        sleep(SOON)
    return {"paid": wait_for("paid", timeout=DECADE)}


invoices = StateGraph(Invoice).add_node(collect).add_edge(START, "collect").compile()
invoices = invoices.as_agent("invoices")

dag = Dag().add_task("net", lambda: 400).add_task("tax", lambda: interrupt("Tax?", timeout=DECADE))
dag.add_task("sum", lambda net, tax: net + tax)
sums = dag.add_data_edge("net", "sum").add_data_edge("tax", "sum").compile().as_agent("sums")


class Degrees(Vertex[int, int]):
    def compute(self, messages):
        self.value = len(self.edges)
        self.vote_to_halt()


vertices, EDGES = vertex_agent("vertices", Degrees), [(1, 2), (1, 3)]


def helper() -> Agent:
    from covey.agents import ModelAgent

    agent = ModelAgent("helper", model="test", limits={"requests": 100})

    @agent.tool(approval=True)
    async def refund() -> str:
        return "Refunded"

    return agent


def refund_graph():
    from langgraph.config import get_store
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.types import interrupt

    def note(state):
        get_store().put(("orders",), "last", {"text": state["messages"][0].content})

    def refund(state):
        return {"messages": [("ai", f"Refund: {interrupt('Refund?')}")]}

    return StateGraph(MessagesState).add_sequence([note, refund]).add_edge(START, "note")


def refunds() -> Agent:
    from covey.workflows.langgraph import host

    return host(refund_graph().compile(), "refunds")
