"""A workflow and a chat role, for the gateway's tests."""

import operator
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

from covey.agents.chat import (
    BlockShown,
    Chart,
    HandedOff,
    Reply,
    Report,
    Reported,
    Series,
    Table,
    TextWritten,
    ToolCalled,
    ToolReturned,
    Turn,
    Usage,
    Waiting,
)
from covey.agents.chat.emitter import EventEmitter
from covey.agents.chat.serving import ChatRole, ChatState
from covey.workflows import END, START, Send, StateGraph, get_stream_writer, interrupt, wait_for
from tests.gateway.desk import signs

MARKUP = '<img src=x onerror="document.title=1"><a href="/x"><b>bold</b></a>'
USAGE = {"assistant": Usage(1, 100, 20, 0.0125)}


class Order(TypedDict, total=False):
    item: str
    ticks: int
    log: Annotated[list[str], operator.add]


async def draft(state: Order):
    for tick in range(state.get("ticks", 0)):
        get_stream_writer()(tick)
        if tick == state["ticks"] // 2:
            await signs["halfway"].wait()
    if state["item"] == "nothing":
        raise ValueError("there is nothing to order")
    return {"log": [f"drafted {state['item']}"]}


async def review(state: Order):
    answer = interrupt(f"Ship {state['item']}?")
    return {"log": [f"reviewed: {answer}"]}


async def ship(state: Order):
    return {"log": ["shipped"]}


def orders():
    builder = StateGraph(Order).add_node(draft).add_node(review).add_node(ship)
    builder.add_edge(START, "draft").add_edge("review", "ship").add_edge("ship", END)
    builder.add_conditional_edges(
        "draft", lambda state: "ship" if state["item"] == "tea" else "review", ["ship", "review"]
    )
    return builder.compile().as_agent("orders")


class Papers(TypedDict, total=False):
    pages: list[int]
    page: int
    log: Annotated[list[str], operator.add]


@dataclass
class Delivery:
    account: int
    speed: Literal["post", "courier"]
    labels: list[str]
    note: str | None = None


def forms():
    """It asks two things in turn, then for a form, and then waits for a signal."""

    async def ask(state: Papers):
        first = interrupt({"type": "approval", "about": "First?"}, response_schema=bool)
        second = interrupt("Second?", response_schema=bool)
        delivery = interrupt("Where to?", response_schema=Delivery)
        return {"log": [repr((first, second, delivery, wait_for("paid")))]}

    return StateGraph(Papers).add_node(ask).add_edge(START, "ask").compile().as_agent("forms")


def signing():
    """Two questions are open at once."""

    def signer(name):
        async def sign(state: Papers):
            return {"log": [f"{name}: {interrupt(f'Does {name} sign?', response_schema=bool)}"]}

        return sign

    builder = StateGraph(Papers)
    for name in ("legal", "finance"):
        builder.add_node(name, signer(name)).add_edge(START, name)
    return builder.compile().as_agent("signing")


def scanning():
    """Each page is sent to a subgraph, whose second step fails on page 2."""

    async def straighten(state: Papers):
        return {}

    async def recognise(state: Papers):
        if state["page"] == 2 and not signs["mended"].is_set():
            raise OSError("page 2 is torn")
        return {"log": [f"read {state['page']}"]}

    inner = StateGraph(Papers).add_sequence([straighten, recognise])
    reader = inner.add_edge(START, "straighten").compile()

    async def read(state: Papers):
        return {"log": (await reader.ainvoke(state))["log"]}

    builder = StateGraph(Papers).add_node(read)
    builder.add_conditional_edges(
        START, lambda state: [Send("read", {"page": page}) for page in state["pages"]], ["read"]
    )
    return builder.compile()


def blocks(label):
    labels, sales = [label, "South", "West"], Series(label, [12, 7, 9])
    return [
        Table([label, "Sales"], [[label, 12], ["South", 7.5]], label),
        Chart("bar", labels, [sales, Series("Costs", [8, 6, 4])], "Bars"),
        Chart("line", labels, [sales], "Line"),
        Chart("pie", labels, [sales], "Pie"),
    ]


async def converse(state: ChatState):
    """It says what it was told, word by word. Some words make it do more."""
    ask, emitter, shown = state["ask"], EventEmitter("assistant", ()), []
    text = f"Turn {len(state.get('turns', [])) + 1}: {ask.text}"
    if "refund" in text:
        approval = emitter.seek_approval("refund", {"amount": 40}, None)
        text += " approved" if approval.approved else f" refused ({approval.note})"
    if "look" in text:
        emitter.emit(TextWritten, "first", 0, "Let me look.")
    if "report" in text:
        worker, shown = EventEmitter("analyst", ("assistant",)), blocks(ask.text.partition(" ")[2])
        emitter.emit(HandedOff, "h", "analyst", ask.text)
        worker.emit(ToolCalled, "c", "sales", {"about": ask.text})
        worker.emit(TextWritten, "w", 0, "Sales are up.")
        worker.emit(ToolReturned, "c", "sales", "A person refused this call.", True, True)
        emitter.emit(Reported, "h", Report("analyst", ask.text, problem="its model is down"))
        for number, block in enumerate(shown):
            worker.emit(BlockShown, str(number), block)
    at = 0
    for word in text.split(" "):
        emitter.emit(TextWritten, "m", at, piece := f" {word}" if at else word)
        at += len(piece)
        if word == "wait":
            await signs["go on"].wait()
        if word == "limited":
            emitter.emit(Waiting, "m", "slow-model", 30.0)
            await signs["go on"].wait()
        if word == "crash" and not signs["mended"].is_set():
            raise RuntimeError("the model is down")
    return {"turns": [Turn(ask.text, Reply(text, shown, usage=USAGE, thread=ask.thread))]}


def assistant():
    graph = StateGraph(ChatState).add_node(converse).add_edge(START, "converse").compile()
    return ChatRole("assistant", graph, "Repeats what it is told.")
