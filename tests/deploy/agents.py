"""The roles of the proof, beyond the reader."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from covey.agents import ModelAgent, Supervisor
from covey.consensus import Question, voter
from covey.runtime import Agent, Context
from covey.workflows import START, StateGraph

judge = Agent("judge")


@voter(judge)
async def vote(question: Question):
    if question.text == "unanswerable":
        raise RuntimeError("the model is down")
    return "yes"


def look_up() -> int:
    """How many there are."""
    return 7


def clerk(options):
    return ModelAgent("clerk", tools=[look_up], **options)


def lead(options):
    return Supervisor("lead", workers=["clerk"], **options)


class Gate(TypedDict):
    until: str  # a file whose appearance ends the run


async def wait(state: Gate):
    if not state["until"]:
        raise ValueError("there is nothing to wait for")
    while not Path(state["until"]).exists():
        await asyncio.sleep(0.05)


flow = StateGraph(Gate).add_node("wait", wait).add_edge(START, "wait").compile().as_agent("flow")


@dataclass
class Bell:
    rung: int = 0


bell = Agent("bell", actor=Bell)


@bell.handler
async def wind(seconds: float, ctx: Context[Bell]):
    ctx.set_timer("ring", after=seconds)


@bell.handler
async def ring(ctx: Context[Bell]):
    ctx.actor.rung += 1


@bell.handler
async def occupy(seconds: float):
    await asyncio.sleep(seconds)
