"""One role for each kind of durable work. All do the same steps, and note each in a journal.

The step "first" is stored before "held" begins. That one lasts until the test releases it, and
the work's result is the id of the process whose "held" counted.
"""

import asyncio
import os
import signal
import time
from pathlib import Path
from typing import TypedDict

from msgspec import Struct

from covey.runtime import Agent
from covey.workflows import START, Dag, StateGraph, Vertex, sleep, vertex_agent, wait_for
from tests.support import Journal


class Job(Struct):
    folder: str  # The journal is here, and so are the files by which the test steers the work.
    name: str
    fate: str = ""  # "fails" raises until it is mended, and "poison" kills its process.
    lingers: float = 0.0  # The seconds that "held" goes on for after its release.
    padding: str = ""

    def note(self, step):
        Journal(Path(self.folder, "journal")).write(f"{self.name} {step}")

    def is_marked(self, mark):
        return Path(self.folder, mark).exists()

    def pauses(self):
        """The step "held", as the sleeps that it takes, so that a thread can do it too."""
        self.note("held")
        if self.fate == "poison":
            yield 0.05
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fate == "fails":
            if self.is_marked("mended"):
                return
            raise ValueError("This job fails.")
        while not (self.is_marked("released") or self.is_marked(f"released-{os.getpid()}")):
            yield 0.02
        yield self.lingers
        self.note("let go")


async def first(job: Job) -> None:
    job.note("first")


async def held(job: Job) -> int:
    for seconds in job.pauses():
        await asyncio.sleep(seconds)
    return os.getpid()


def task():
    agent = Agent("task")
    agent.handler(held)
    return agent


def tenant():
    agent = Agent("tenant")
    agent.handler(held)
    return agent


class Progress(Struct):
    held: int = 0
    padding: str = ""


def actor():
    """A turn does "first", and sends its own key the turn that does "held"."""
    agent = Agent("actor", actor=Progress)

    @agent.handler
    async def begin(job: Job, ctx):
        await first(job)
        ctx.actor.padding = job.padding
        job.padding = ""
        ctx.send("actor", "hold", job, key=ctx.key, retries=0)

    @agent.handler
    async def hold(job: Job, ctx):
        ctx.actor.held = await held(job)

    return agent


class State(TypedDict, total=False):
    job: Job
    held: int


def run(role="run"):
    async def first_node(state):
        await first(state["job"])

    async def held_node(state):
        if role == "waiter":
            sleep(0.05)
            wait_for("go")  # It is sent once, so every rerun must find the same signal.
        return {"held": await held(state["job"])}

    async def last_node(state):
        state["job"].note("last")

    nodes = [("one", first_node), ("two", held_node), ("three", last_node)]
    return StateGraph(State).add_sequence(nodes).add_edge(START, "one").compile().as_agent(role)


def waiter():
    return run("waiter")


def dag():
    async def first_task(job: dict) -> None:
        await first(Job(**job))

    async def held_task(job: dict) -> int:
        return await held(Job(**job))

    async def last_task(job: dict) -> None:
        Job(**job).note("last")

    tasks = Dag().add_task("first", first_task).add_task("held", held_task)
    tasks.add_task("last", last_task).add_order_edge("first", "held").add_order_edge("held", "last")
    return tasks.compile().as_agent("dag")


class Steps(Vertex[int | str, int]):
    """One vertex, which takes a superstep for each step. Its first value is the job's padding."""

    def compute(self, messages):
        job = Job(**self.parameters)
        if self.superstep == 0:
            job.note("first")
        elif self.superstep == 1:
            for seconds in job.pauses():
                time.sleep(seconds)
            self.value = os.getpid()
        else:
            job.note("last")
            self.vote_to_halt()


def vertex():
    return vertex_agent("vertex", Steps)
