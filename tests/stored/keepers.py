"""The agents that wrote the saved stores, and that go on with them."""

import operator
from typing import Annotated, TypedDict

from covey.consensus import Question, Vote, voter
from covey.runtime import Agent, Context
from covey.workflows import START, StateGraph, add_messages, interrupt

clerk = Agent("clerk")


@clerk.handler
async def shout(text: str) -> str:
    return text.upper()


@voter(clerk)
async def vote(question: Question, ctx: Context) -> Vote:
    return Vote("no" if ctx.member.id == "clerk-2" else "yes", 0.8, f"{ctx.member.id} thinks so")


class Order(TypedDict):
    cents: Annotated[int, operator.add]
    steps: Annotated[list[str], operator.add]
    messages: Annotated[list, add_messages]
    approved: bool


builder = StateGraph(Order)
builder.add_node("price", lambda order: {"cents": 400, "steps": ["price"]})
builder.add_node("tax", lambda order: {"cents": 80, "steps": ["tax"]})
builder.add_node("approve", lambda order: {"approved": interrupt(f"Pay {order['cents']}?")})
builder.add_edge(START, "price").add_edge(START, "tax").add_edge(["price", "tax"], "approve")
orders = builder.compile().as_agent("orders")
