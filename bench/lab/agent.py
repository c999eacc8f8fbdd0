"""The agent that every trial runs: the workloads' handlers, and the lab's commands."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from covey.bench.lab.meter import Meter, MeterReading, node_of
from covey.bench.lab.trial import ROLE, Trial
from covey.bench.lab.workload import Seat
from covey.bench.lab.workloads import WORKLOADS, find_workload
from covey.protocol import decode
from covey.protocol.limits import DEFAULT_TIMEOUT
from covey.runtime import Agent, Context

RUN = "covey.bench.lab.agent:build"
STORE, BRIEFING = "lab", "briefing"


class AgentSettings(Struct, forbid_unknown_fields=True):
    workloads: Sequence[str] = tuple(WORKLOADS)


class Briefing(Struct):
    trial: Trial
    client: str
    view: int  # The sequence number of the first view with the trial's topology.


def build(options: AgentSettings) -> Agent:
    agent, seat = Agent(ROLE), Seat()
    # Workloads that inherit one `install` share its handlers.
    for workload in {type(w).install: w for w in map(find_workload, options.workloads)}.values():
        workload.install(agent, seat)

    @agent.on_start
    async def join_trial(ctx: Context) -> None:
        control = _TrialControl(ctx, seat, options.workloads)
        # An agent that was killed restarts in the middle of a trial, and reads its settings here.
        if entry := await (await ctx.fleet.store(STORE)).get(BRIEFING):
            control.brief(decode(entry.value, Briefing))

    return agent


class _TrialControl:
    """Serves the lab's commands. They bypass the topology, so the meter does not count them."""

    def __init__(self, ctx: Context, seat: Seat, workloads: Sequence[str]) -> None:
        self._node, self._seat = node_of(ctx.fleet), seat
        self._meter = Meter(self._node, self._node.me)
        seat.me, seat.model = self._node.me, self._ask_model
        register = self._node.commands.register
        register("workloads", lambda _: workloads)
        register("begin", self._begin)
        register("arm", self._arm)
        register("read", self._read)

    def brief(self, briefing: Briefing) -> None:
        self._client, self._seat.trial = briefing.client, briefing.trial
        self._seat.memory.clear()
        self._seat.thoughts = 0
        self._meter.begin(briefing.trial)

    async def _begin(self, given: Any) -> None:
        briefing, registry = msgspec.convert(given, Briefing), self._node.registry
        await registry.until(lambda view: view.sequence >= briefing.view)
        _ = registry.view.routes  # This computes the routes before the timing starts.
        self.brief(briefing)

    def _arm(self, fault: str) -> None:
        self._meter.armed = fault

    def _read(self, _: None) -> MeterReading:
        return msgspec.structs.replace(self._meter.read(), thoughts=self._seat.thoughts)

    async def _ask_model(self) -> None:
        if self._seat.trial.model_slots:
            await self._node.command(self._client, "think", timeout=DEFAULT_TIMEOUT)
        else:
            await asyncio.sleep(self._seat.trial.think_ms / 1000)
