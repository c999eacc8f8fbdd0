"""Workloads and topologies as a user would write them."""

import random
from pathlib import Path

from covey.bench.lab import Workload, everyone
from covey.consensus import Question, Vote, voter
from covey.runtime import Agent


class Roll(Workload):
    def install(self, agent, seat):
        @agent.handler
        async def name():
            await seat.think()
            return seat.me

    async def round(self, fleet, trial):
        return all(k == v for k, v in (await everyone(fleet, "name")).answers.items())


class Mistaken(Roll):
    async def round(self, fleet, trial):
        return fleet.topology.kind == "mesh"


class Scored(Roll):
    async def round(self, fleet, trial):
        return 0.75 if fleet.topology.kind == "mesh" else 0.0


def shuffled(members):
    return chain(random.sample(members, len(members)))


def seeded(members, seed):
    return chain(random.Random(seed).sample(members, len(members)))


def parrot(options):
    """A voter that notes each question in a file, and fails on "Three?" while `outage` exists."""
    agent, folder = Agent("parrot"), Path(options["folder"])

    @voter(agent)
    async def vote(question: Question) -> Vote:
        if question.text == "Three?" and (folder / "outage").exists():
            raise OSError("The provider is down.")
        with (folder / "asked").open("a") as file:
            print(question.text, file=file)
        return Vote("1.0", reason="<script>")

    return agent


def chain(members):
    return [(members[index - 1], members[index]) for index in range(1, len(members))]


def broken(members):
    return [(members[0], members[1])]


def foreign(members):
    return [(members[0], "stranger")]
