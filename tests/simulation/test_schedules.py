"""A schedule under every fault. The clients stand in for launchers, and each runs a scheduler."""

import asyncio
import contextlib
import logging

import pytest

from covey.protocol import BusError
from covey.runtime.client.fleet import Fleet
from covey.runtime.durable.schedule_records import task_id
from covey.runtime.durable.scheduler import Scheduler
from covey.runtime.membership.joining import keep_watch
from tests.simulation.scenario import FAULTS, Scenario
from tests.simulation.workload import ROLE
from tests.simulation.world import World

EVERY = 700  # milliseconds


class Scheduled(Scenario):
    async def _found(self):
        await super()._found()
        async with self._node("founder") as node:
            status = await Fleet(node).schedules.set(
                "often", f"{ROLE}.tick", every=EVERY / 1000, catch_up="all", key="clock"
            )
            self._first = round(status.next * 1000)
        agent = self.work.agent

        def with_tick():
            async def tick():
                pass

            (made := agent()).handler(tick)
            return made

        self.work.agent = with_tick

    async def _connect(self, process):
        with contextlib.suppress(BusError):
            async with self._node(f"client_{process.pid}") as node:
                keep_watch(node)
                fleet = self._clients[process] = Fleet(node)
                node.services.start(Scheduler(fleet.tasks, fleet.submit).run)
                await process.create_future()
        self._end(process)

    async def _audit(self):
        async with self._node("inspector") as node:
            fleet = Fleet(node)
            await fleet.work.open()
            healed = fleet.work.now()
            async with asyncio.timeout(40):
                while ((await fleet.schedules.get("often")).last or 0) < healed:
                    await asyncio.sleep(0.5)
            await fleet.schedules.pause("often")
            await asyncio.sleep(8)
            status = await fleet.schedules.get("often")
            ticks = range(self._first, round(status.last * 1000) + 1, EVERY)
            found = [(task.id, task.state) async for task in fleet.tasks.list(method="tick")]
            assert sorted(found) == sorted((task_id("often", tick), "done") for tick in ticks)
            assert (status.started, status.skipped, status.missed) == (len(ticks), 0, 0)
        return await super()._audit()


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 30))]
)
def test_each_tick_becomes_one_task(seed):
    logging.disable(logging.CRITICAL)
    try:
        with World(seed).running() as world:
            assert not Scheduled(world, FAULTS, ("call",)).play().violations
    finally:
        logging.disable(logging.NOTSET)
