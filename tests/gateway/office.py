"""A workflow and a chat role, for the gateway's tests."""

import operator
from typing import Annotated, TypedDict

from covey.agents.chat import (
    BlockShown,
    Chart,
    HandedOff,
    Reply,
    Series,
    Table,
    TextWritten,
    ToolCalled,
    Turn,
)
from covey.agents.chat.emitter import EventEmitter
from covey.agents.chat.serving import ChatRole, ChatState
from covey.workflows import END, START, Send, StateGraph, get_stream_writer, interrupt
from tests.gateway.desk import signs

MARKUP = '<img src=x onerror="document.title=1"><a href="/x"><b>bold</b></a>'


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
    if "report" in text:
        worker, shown = EventEmitter("analyst", ("assistant",)), blocks(ask.text.partition(" ")[2])
        emitter.emit(HandedOff, "h", "analyst", ask.text)
        worker.emit(ToolCalled, "c", "sales", {"about": ask.text})
        worker.emit(TextWritten, "w", 0, "Sales are up.")
        for number, block in enumerate(shown):
            worker.emit(BlockShown, str(number), block)
    at = 0
    for word in text.split(" "):
        emitter.emit(TextWritten, "m", at, piece := f" {word}" if at else word)
        at += len(piece)
        if word == "wait":
            await signs["go on"].wait()
        if word == "crash":
            raise RuntimeError("the model is down")
    return {"turns": [Turn(ask.text, Reply(text, shown, thread=ask.thread))]}


def assistant():
    graph = StateGraph(ChatState).add_node(converse).add_edge(START, "converse").compile()
    return ChatRole("assistant", graph, "Repeats what it is told.")
