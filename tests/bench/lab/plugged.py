"""Workloads and topologies as a user would write them."""

from covey.bench.lab import Workload, everyone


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


def chain(members):
    return [(members[index - 1], members[index]) for index in range(1, len(members))]


def broken(members):
    return [(members[0], members[1])]


def foreign(members):
    return [(members[0], "stranger")]
