"""What a handler or hook can see of its surroundings."""

import math
from types import SimpleNamespace

from covey.protocol import Member
from covey.runtime.client.blocking import BlockingFleet
from covey.runtime.client.fleet import Fleet
from covey.runtime.core.job import Job


class Context:
    """Given to a handler or hook that has a parameter named `ctx`, or annotated with this class.

    Attributes:
        fleet: The fleet, for calling other agents.
        state: A namespace that this replica's handlers share. It is lost when the process ends.
    """

    __slots__ = ("_job", "fleet", "state")

    def __init__(self, fleet: Fleet, state: SimpleNamespace, job: Job | None = None) -> None:
        self.fleet, self.state, self._job = fleet, state, job

    @property
    def blocking(self) -> BlockingFleet:
        """The fleet, for a plain `def` handler."""
        return BlockingFleet(self.fleet)

    @property
    def member(self) -> Member:
        """This replica's record in the fleet."""
        return self.fleet.view.members[self.fleet.id]

    @property
    def sender(self) -> str:
        """The id of the caller. It is empty in a hook."""
        return self._job.request.sender if self._job else ""

    @property
    def attempt(self) -> int:
        """Which attempt at this piece of work is running, counted from 1."""
        return self._job.request.attempt if self._job else 1

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this piece of work."""
        if not self._job:
            return ""
        return self._job.request.idempotency_key or self._job.request.correlation_id

    @property
    def time_left(self) -> float:
        """Seconds until the deadline. It is infinite in a hook."""
        return self._job.deadline - self.fleet.services.clock.monotonic() if self._job else math.inf

    @property
    def cancelled(self) -> bool:
        """Whether the work was cancelled. A long plain `def` handler should check this often."""
        return bool(self._job and self._job.cancelled_at)
