"""A support service: an actor for each customer, a desk that answers them, and refunds."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypedDict

from covey.runtime import Agent, Context
from covey.workflows import (
    START,
    PauseTimeout,
    Remote,
    RunRequest,
    StateGraph,
    interrupt,
    wait_for,
)


@dataclass
class Customer:
    paying: bool = False
    messages: list[str] = field(default_factory=list)


@dataclass
class Letter:
    customer: str
    text: str


class Refund(TypedDict, total=False):
    customer: str
    order: str
    approved: bool
    text: str


customers, desk = Agent("customers", actor=Customer), Agent("desk")


def send_for(ctx: Context[Customer], role: str, method: str, payload: Any) -> None:
    """Paying customers go first, and within a priority customers take turns."""
    ctx.send(role, method, payload, priority=int(ctx.actor.paying), tenant=ctx.key)


@customers.handler
async def subscribe(ctx: Context[Customer]) -> None:
    ctx.actor.paying = True


@customers.handler
async def write(text: str, ctx: Context[Customer]) -> None:
    """The customer writes to us, so needs no reminder."""
    ctx.actor.messages.append(text)
    ctx.cancel_timer("remind")
    send_for(ctx, "desk", "answer", Letter(ctx.key, text))


@customers.handler
async def answered(text: str, ctx: Context[Customer]) -> None:
    ctx.actor.messages.append(text)
    ctx.set_timer("remind", after=timedelta(days=3))
    send_for(ctx, "desk", "mail", Letter(ctx.key, text))


@customers.handler
async def remind(ctx: Context[Customer]) -> None:
    send_for(ctx, "desk", "mail", Letter(ctx.key, "Did that solve it?"))


@customers.handler
async def ask_for_refund(order: str, ctx: Context[Customer]) -> None:
    # The fixed run id makes a second request for one order start nothing.
    request = RunRequest(
        Refund(customer=ctx.key, order=order),
        thread_id=f"refund-{order}",
        run_id="request",
        priority=int(ctx.actor.paying),
        tenant=ctx.key,
    )
    send_for(ctx, "refunds", "start", request)


@desk.handler
async def answer(question: Letter, ctx: Context) -> None:
    """A person or a model would answer here. The id makes a retry of this task answer once."""
    text, id = f"About {question.text!r}: try a restart.", f"answer-{ctx.idempotency_key}"
    await ctx.fleet.submit(answered, text, key=question.customer, id=id)


@desk.handler
async def mail(letter: Letter) -> Letter:
    """This prints the letter in place of sending it."""
    print(f"To {letter.customer}: {letter.text}")
    return letter


@desk.handler
async def tell(refund: Refund, ctx: Context) -> None:
    """The last node of a refund."""
    letter = Letter(refund["customer"], refund["text"])
    await ctx.fleet.submit(mail, letter, id=ctx.idempotency_key)


@desk.handler
async def report(ctx: Context) -> list[str]:
    """The nightly job: who has an answer, and has not yet replied or been reminded."""
    actors = ctx.fleet.actors
    found = [await actors.get("customers", each.key) async for each in actors.list("customers")]
    return [customer.key for customer in found if customer and "remind" in customer.timers]


def approve(refund: Refund) -> Refund:
    try:
        question = f"Refund order {refund['order']}?"
        approved = interrupt(question, response_schema=bool, timeout=timedelta(days=2))
    except PauseTimeout:
        approved = False
    return {"approved": approved}


def settle(refund: Refund) -> Refund:
    """The payment provider's webhook sends the signal."""
    if not refund["approved"]:
        return {"text": "Your refund was not approved."}
    return {"text": f"Your refund is paid, as {wait_for('paid')}."}


builder = StateGraph(Refund).add_sequence([approve, settle]).add_edge(START, "approve")
builder.add_node("tell", Remote("desk", "tell")).add_edge("settle", "tell")
refunds = builder.compile().as_agent("refunds")
