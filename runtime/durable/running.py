"""One attempt at a task, as a job for the executor."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from msgspec import Raw

from covey.protocol import ConfigError, Envelope, Failure
from covey.protocol.cells import typed_cells
from covey.protocol.payloads import NULL
from covey.runtime.core.job import HandlerSpec, Job
from covey.runtime.durable.records import WorkRecord


class TaskJob(Job):
    """Its `outcome` is a result, a failure, or None if it was dropped."""

    __slots__ = ("_announce", "ended", "id", "loaded", "news", "outcome", "record", "uncounted")

    def __init__(
        self,
        id: str,
        record: WorkRecord,
        handler: HandlerSpec,
        news: asyncio.Event,
        announce: Callable[["TaskJob"], Awaitable[None]],
    ) -> None:
        assert record.claim
        claim, name = record.claim, record.id or id
        request = Envelope(
            "tasks", claim.member, "request", NULL, claim.at, f"{claim.token}-{name}", record.method
        )
        request.attempt, request.crashes = record.attempts + 1, record.suspicion()
        request.idempotency_key, request.trace = name, record.trace
        request.key = record.options.key
        super().__init__(request, handler, math.inf)
        self.id, self.record, self.news, self._announce = id, record, news, announce
        self.outcome: bytes | Failure | None = None
        self.loaded = self.ended = False
        # If its tenant is capped, the job does not count toward the cap inside this block.
        self.uncounted: Callable[[], AbstractAsyncContextManager[None]] | None = None

    @property
    def time_limit(self) -> float:
        return math.inf if self.record.keyed else self.record.options.timeout

    def load(self, payload: bytes) -> None:
        """Raises InvalidPayload for a row that does not fit."""
        if self.record.options.cells:
            payload = typed_cells(payload, self.handler.payload_type)
        self.request.payload, self.loaded = Raw(payload or b"null"), True

    def end(self, outcome: bytes | Failure | None) -> None:
        if not self.ended:
            self.ended, self.outcome = True, outcome
            self.news.set()

    def succeed(self, result: bytes) -> None:
        self.end(result)

    def fail(self, failure: Failure) -> None:
        self.end(failure)

    def give_back(self) -> None:
        self.done = self.done or self.turn is None
        self.end(None)

    async def emit(self, chunk: bytes) -> None:
        raise ConfigError(f"{self.handler.name} yields chunks, so it cannot be a task.")

    async def announce(self) -> None:
        await self._announce(self)
