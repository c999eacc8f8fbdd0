"""One lease on keyed work, as a job for the executor and as what the work's own code sees."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from covey.runtime.core.job import MOST_CRASHES, SUSPECT_CRASHES, HandlerSpec, JobRunner
from covey.runtime.durable.keyed_records import Rest, address_of
from covey.runtime.durable.records import WorkRecord
from covey.runtime.durable.running import TaskJob

# Work with ever more input goes to the back of its queue after this long, to let other work run.
TIME_SLICE = 1.0


class TurnOwner(Protocol):
    executor: JobRunner

    @property
    def draining(self) -> bool: ...

    def is_open(self) -> bool:
        """Whether new work may begin here."""

    def monotonic(self) -> float: ...

    async def announce(self, job: TaskJob) -> None: ...

    async def amend(self, job: TaskJob, **changes: Any) -> bool: ...


class WorkTurn(TaskJob):
    __slots__ = (
        "_arrived",
        "_expected",
        "_owner",
        "_retaking",
        "address",
        "adopted",
        "closed",
        "progressed_at",
        "rest",
        "settled",
    )

    def __init__(
        self,
        id: str,
        record: WorkRecord,
        handler: HandlerSpec,
        news: asyncio.Event,
        owner: TurnOwner,
    ) -> None:
        super().__init__(id, record, handler, news, owner.announce)
        self._owner, self.address = owner, address_of(id, record)
        self.request.idempotency_key = self.address.key
        # Whether its last owner was lost, or handed it over.
        self.adopted = record.interrupted
        self.rest = Rest(more=True)
        self.progressed_at = 0.0
        # Once it is closed, it will not look at its inbox again.
        self.closed = False
        # This is resolved when the turn's outcome has been stored.
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._expected, self._arrived = 0, asyncio.Event()
        self._retaking: asyncio.Lock | None = None

    @property
    def token(self) -> int:
        """A fencing token. It grows with each lease of the key."""
        return self.record.token

    @property
    def convicted(self) -> bool:
        """It crashed a worker on which it ran alone. Fail its input, then call `progressed`."""
        return self.record.crashes >= MOST_CRASHES

    @property
    def stopping(self) -> bool:
        """A drain has begun. Return `Rest(more=True)` once the running code's result is stored."""
        return self._owner.draining

    async def progressed(self) -> None:
        """Work has been stored, so earlier crashes are no longer held against this key."""
        self.progressed_at = self._owner.monotonic()
        if self.record.crashes and await self._owner.amend(
            self, crashes=0, failures=0, begun=False
        ):
            self.request.crashes = 0
            self._owner.executor.release(self, keep=min(self.slots, 1))

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Give up the slot while the code only waits for others, and take it back afterwards."""
        # Work that is suspected of crashes must not be blamed for one that it only waits beside.
        if self.record.begun:
            await self._owner.amend(self, begun=False)
        self._owner.executor.release(self)
        try:
            yield
        finally:
            self._retaking = self._retaking or asyncio.Lock()
            async with self._retaking:
                if not (self.slots or self.cancelled_at or self.done):
                    await self._owner.executor.acquire(self)
                    if self.record.crashes >= SUSPECT_CRASHES:
                        await self.announce()

    def expect_input(self) -> None:
        self._expected += 1

    def input_arrived(self) -> None:
        self._expected -= 1
        self._arrived.set()

    def end(self, outcome: Any) -> None:
        self.closed = True
        super().end(outcome)

    async def run(self, function: Callable[["WorkTurn"], Awaitable[Rest]]) -> None:
        """Call the work's code until it has seen all input, or must let other work go first."""
        owner = self._owner
        until = owner.monotonic() + TIME_SLICE
        await self._until_input()
        while owner.is_open() and owner.monotonic() < until:
            self._arrived.clear()
            rest = await function(self)
            if not rest.more:
                await self._until_input()
            if not (rest.more or self._arrived.is_set()):
                self.rest = rest
                break
            if rest.address and rest.address != self.address:
                self.rest = Rest(more=True, address=rest.address)
                break
        # Input that is still being stored must be there before the next owner looks.
        self.closed = True
        while self._expected:
            self._arrived.clear()
            await self._arrived.wait()

    async def _until_input(self) -> None:
        if self._expected:
            await self._arrived.wait()
