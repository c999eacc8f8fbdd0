"""What a handler or hook can see of its surroundings."""

import math
from time import monotonic
from types import SimpleNamespace

from covey.protocol import Member
from covey.runtime.client.blocking import BlockingFleet
from covey.runtime.client.fleet import Fleet
from covey.runtime.core.job import Job


class Context:
    __slots__ = ("_job", "fleet", "state")

    def __init__(self, fleet: Fleet, state: SimpleNamespace, job: Job | None = None) -> None:
        self.fleet, self.state, self._job = fleet, state, job

    @property
    def blocking(self) -> BlockingFleet:
        """The fleet, for a plain `def` handler."""
        return BlockingFleet(self.fleet)

    @property
    def member(self) -> Member:
        """This replica."""
        return self.fleet.view.members[self.fleet.id]

    @property
    def sender(self) -> str:
        return self._job.request.sender if self._job else ""

    @property
    def attempt(self) -> int:
        return self._job.request.attempt if self._job else 1

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this piece of work."""
        if not self._job:
            return ""
        return self._job.request.idempotency_key or self._job.request.correlation_id

    @property
    def time_left(self) -> float:
        return self._job.deadline - monotonic() if self._job else math.inf

    @property
    def cancelled(self) -> bool:
        """A thread cannot be interrupted, so a long plain `def` handler should look at this."""
        return bool(self._job and self._job.cancelled_at)
