"""The agents of the saved stores whose fleet was killed at work. A file named `shut` holds them."""

import asyncio
import operator
from pathlib import Path
from typing import Annotated, TypedDict

from covey.runtime import Agent
from covey.workflows import START, StateGraph, interrupt

HERE = Path(__file__).parent
porter = Agent("porter")


async def pass_gate(name):
    (HERE / f"at-gate-{name}").touch()
    while (HERE / "shut").exists():
        await asyncio.sleep(0.02)


@porter.handler
async def carry(load: str) -> str:
    await pass_gate(load)
    return f"carried {load}"


class Trip(TypedDict):
    to: str
    steps: Annotated[list[str], operator.add]


def pack(trip):
    with (HERE / "packed").open("a") as packed:
        packed.write(f"{trip['to']}\n")
    return {"steps": [f"pack for {trip['to']}"]}


async def travel(trip):
    match trip["to"]:
        case "nowhere":
            raise ValueError("There is no such place.")
        case "abroad":
            interrupt("Visa?")
        case "Oslo" | "Lima":
            await pass_gate(trip["to"])
    return {"steps": [f"reach {trip['to']}"]}


builder = StateGraph(Trip).add_node(pack).add_node(travel)
builder.add_edge(START, "pack").add_edge("pack", "travel")
trips = builder.compile().as_agent("trips")
