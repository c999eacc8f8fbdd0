"""Each contract arrives as a durable task, and is reviewed by one run of a workflow."""

import operator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Literal

from covey.agents.memory import Answer, Change, Fact, Query
from covey.consensus import AlreadyConfirmed, UnknownDecision, confirm, decide
from covey.runtime import Agent, Context
from covey.workflows import START, Runs, Runtime, StateGraph, interrupt

JUDGES = ["legal", "finance", "privacy"]
Verdict = Literal["sign", "refuse"]


@dataclass
class Contract:
    name: str
    text: str


@dataclass
class Case(Contract):
    supplier: str
    concerns: Annotated[list[str], operator.add] = field(default_factory=list)
    decision_id: str = ""
    verdict: Verdict | None = None  # the judges', until a person gives theirs


clerk = Agent("clerk")


@clerk.handler
async def open_case(contract: Contract, ctx: Context) -> None:
    label, _, supplier = contract.text.partition("\n")[0].partition(":")
    if label.lower() != "supplier":
        raise ValueError("A contract's first line must read `Supplier: NAME`.")
    case = Case(contract.name, contract.text, supplier.strip())
    offer = Fact(case.supplier, "offers", case.name)
    await ctx.fleet.call("memory", "write", Change(facts=[offer]))
    # A task may run twice. A run id that repeats starts nothing new.
    await Runs(ctx.fleet).start("review", case, thread_id=case.name, run_id=ctx.idempotency_key)


async def recall(case: Case, runtime: Runtime) -> dict:
    """Have we refused this supplier before, or its owner, or a sister company?"""
    query = Query(start=case.supplier, relations=["owned_by", "refused"], hops=3)
    found = await runtime.fleet.call("memory", "search", query, returns=Answer)
    return {"concerns": [str(path) for path in found.paths if path.entity == "Purchasing"]}


async def vote(case: Case, runtime: Runtime) -> dict:
    """Every judge must vote, and they confer unless they all agree."""
    question, options = f"Should we sign the {case.name} contract?", ["sign", "refuse"]
    decision = await decide(
        runtime.fleet, JUDGES, question, options, context=case.text, quorum=1, threshold=1
    )
    objections = [ballot.reason for ballot in decision.rounds[0].ballots.values() if ballot.reason]
    absences = [f"{judge} did not vote." for judge in decision.absentees]
    concerns = objections + absences
    return {"decision_id": decision.id, "verdict": decision.answer, "concerns": concerns}


async def approve(case: Case, runtime: Runtime) -> dict:
    """Waits for a person, for as long as it takes. Their answer teaches the fleet whom to trust."""
    request = {"question": "Sign or refuse?", "concerns": case.concerns}
    verdict = interrupt(request, response_schema=Verdict)
    # A truth that was confirmed elsewhere cannot be unlearned, but this answer still decides.
    with suppress(AlreadyConfirmed, UnknownDecision):
        await confirm(runtime.fleet, case.decision_id, verdict)
    return {"verdict": verdict}


async def record(case: Case, runtime: Runtime) -> None:
    fact = Fact("Purchasing", "signed" if case.verdict == "sign" else "refused", case.supplier)
    await runtime.fleet.call("memory", "write", Change(facts=[fact]))


def after_vote(case: Case) -> Literal["approve", "record"]:
    return "record" if case.verdict == "sign" and not case.concerns else "approve"


graph = StateGraph(Case).add_sequence([recall, vote]).add_sequence([approve, record])
graph.add_edge(START, "recall").add_conditional_edges("vote", after_vote)
workflow = graph.compile().as_agent("review")
