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
    """One agent's state in the current trial.

    Attributes:
        me: The id of this agent.
        trial: The trial that is running.
        memory: A dict for the workload's own use, which is emptied before each sample.
    """

    me: str
    trial: Trial
    model: Callable[[], Awaitable[None]]

    def __init__(self) -> None:
        self.memory: dict[str, Any] = {}
        self.thoughts = 0
        self._model_lock = asyncio.Lock()

    async def think(self) -> None:
        """Simulate a model call of `trial.think_ms`. An agent makes one such call at a time."""
        if self.trial.think_ms:
            async with self._model_lock:
                await self.model()
            self.thoughts += 1


class Workload(ABC):
    """The work that the lab times on each topology. Subclass it to measure your own.

    Attributes:
        unit: What the throughput counts, such as "answers".
        each: How many of those one agent accounts for in a round.
    """

    unit, each = "answers", 1

    @abstractmethod
    def install(self, agent: Agent, seat: Seat) -> None:
        """Add the handlers, listeners and reducers. This runs in every agent's process.

        Args:
            agent: The agent to add them to.
            seat: That agent's state, which the lab updates for each trial.
        """

    @abstractmethod
    async def round(self, fleet: Fleet, trial: Trial) -> bool | float:
        """Do the work once. This runs in the client's process.

        Args:
            fleet: The fleet, already arranged in the trial's topology.
            trial: The settings to run with.

        Returns:
            Whether the answer was right, or a float, which is a score. False fails the trial,
            and a score of 0.0 does not.

        Raises:
            CoveyError: A fault interrupted the round. The lab then runs it again.
        """

    def plan(self, routes: Routes, trial: Trial) -> Plan | None:
        """Describe what one round of `trial` sends over `routes`.

        Returns:
            The plan, or None, in which case the lab neither predicts the number of envelopes
            nor simulates larger fleets.
        """
        return None


async def everyone(fleet: Fleet, method: str, payload: Any = None, **options: Any) -> Gathered:
    """Gather an answer from every agent in the lab's fleet.

    Args:
        fleet: The fleet that `Workload.round` was given.
        method: The handler to call.
        payload: What each agent is sent.
        **options: Passed on to `Fleet.gather`.

    Raises:
        CoveyError: An agent gave no answer. This is that agent's error.
    """
    gathered = await fleet.gather(ROLE, method, payload, **options)
    for error in gathered.missing.values():
        raise error
    return gathered
