"""What a workload is made of: handlers for the agents, and a round that the client drives."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from covey.bench.lab.plans import Plan
from covey.bench.lab.trial import ROLE, Trial
from covey.runtime import Agent, Fleet, Gathered
from covey.topologies import Routes


class Seat:
    """One agent's place in the current trial. `memory` is emptied before each sample."""

    me: str
    trial: Trial
    model: Callable[[], Awaitable[None]]

    def __init__(self) -> None:
        self.memory: dict[str, Any] = {}
        self.thoughts = 0
        self._attention = asyncio.Lock()

    async def think(self) -> None:
        """Stand in for a model call. An agent thinks about one message at a time."""
        if self.trial.think_ms:
            async with self._attention:
                await self.model()
            self.thoughts += 1


class Workload(ABC):
    """Throughput counts `each` of `unit` for every agent in a round."""

    unit, each = "answers", 1

    @abstractmethod
    def install(self, agent: Agent, seat: Seat) -> None:
        """Add the handlers, listeners and reducers. This runs in every agent's process."""

    @abstractmethod
    async def round(self, fleet: Fleet, trial: Trial) -> bool:
        """Do the work once, and say whether the answer was right.

        A round that a fault interrupts may raise a CoveyError, and is then run again.
        """

    def plan(self, routes: Routes, trial: Trial) -> Plan | None:
        """What a round sends. Without it there is no closed form, and no simulation."""
        return None


async def everyone(fleet: Fleet, method: str, payload: Any = None, **options: Any) -> Gathered:
    """Gather from every agent, and raise if one of them gives no answer."""
    gathered = await fleet.gather(ROLE, method, payload, **options)
    for error in gathered.missing.values():
        raise error
    return gathered
