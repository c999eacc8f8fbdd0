"""LangGraph graphs that know nothing of covey, and a role for one of them."""

import asyncio
import json
import operator
import os
import sys
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from covey.workflows.langgraph import host


class Log(TypedDict):
    log: Annotated[list, operator.add]


def note(config, name):
    with Path(config["configurable"]["notes"]).open("a") as file:
        file.write(json.dumps([name, os.getpid()]) + "\n")


def noting(name):
    def node(state, config):
        if "exit" in state["log"]:
            sys.exit(2)
        note(config, name)
        return {"log": [name]}

    return node


async def slow(state, config):
    @task
    async def charge():
        note(config, "charge")
        return "charge"

    answer = interrupt("Go on?") if config["configurable"].get("asks") else "slow"
    charged = await charge()
    note(config, "slow")
    while not Path(config["configurable"]["notes"] + ".release").exists():
        await asyncio.sleep(0.01)
    return {"log": [charged, answer]}


def orders():
    graph = StateGraph(Log).add_node(slow)
    for name in ("first", "quick", "last"):
        graph.add_node(name, noting(name))
    graph.add_edge(START, "first").add_edge("first", "quick").add_edge("first", "slow")
    return host(graph.add_edge(["quick", "slow"], "last").compile(), "orders")
