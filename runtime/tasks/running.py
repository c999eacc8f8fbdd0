"""One attempt at a task, as a job for the executor."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw

from covey.protocol import ConfigError, Envelope, Failure, InvalidPayload, decode, encode
from covey.protocol.payloads import NULL
from covey.runtime.job import Job
from covey.runtime.tasks.records import Record

if TYPE_CHECKING:
    from covey.runtime.agent import Handler


class TaskJob(Job):
    """Its `outcome` is a result, a failure, or None if it was dropped."""

    __slots__ = ("_announce", "ended", "id", "loaded", "news", "outcome", "record")

    def __init__(
        self,
        id: str,
        record: Record,
        handler: "Handler",
        news: asyncio.Event,
        announce: Callable[["TaskJob"], Awaitable[None]],
    ) -> None:
        assert record.claim
        claim = record.claim
        request = Envelope(
            "tasks", claim.member, "request", NULL, claim.at, f"{claim.token}-{id}", record.method
        )
        request.attempt, request.crashes = record.attempts + 1, record.crashes
        request.idempotency_key, request.trace = id, record.trace
        super().__init__(request, handler, math.inf)
        self.id, self.record, self.news, self._announce = id, record, news, announce
        self.outcome: bytes | Failure | None = None
        self.loaded = self.ended = False

    def load(self, payload: bytes) -> None:
        if self.record.options.cells:
            payload = typed_cells(payload, self.handler.payload_type)
        self.request.payload, self.loaded = Raw(payload), True

    def end(self, outcome: bytes | Failure | None) -> None:
        if not self.ended:
            self.ended, self.outcome = True, outcome
            self.news.set()

    def succeed(self, result: bytes) -> None:
        self.end(result)

    def fail(self, failure: Failure) -> None:
        self.end(failure)

    async def emit(self, chunk: bytes) -> None:
        raise ConfigError(f"{self.handler.name} yields chunks, so it cannot be a task.")

    async def announce(self) -> None:
        await self._announce(self)


def typed_cells(row: bytes, kind: Any) -> bytes:
    """A row of text as `kind` reads it: "7" as a number, and an empty cell as left out or null."""
    cells = decode(row)
    if not isinstance(cells, dict):
        return row
    fields = getattr(msgspec.inspect.type_info(kind), "fields", ())
    for field in fields:
        if cells.get(field.encode_name) == "" and not _takes_text(field.type):
            if field.required:
                cells[field.encode_name] = None
            else:
                del cells[field.encode_name]
    filled = {name: cell for name, cell in cells.items() if cell != ""}
    for reading in (cells, filled, *(cells.values() if len(cells) == 1 else ())):
        with contextlib.suppress(InvalidPayload):
            decode(data := encode(reading), kind)
            return data
        with contextlib.suppress(msgspec.ValidationError, TypeError):
            return encode(msgspec.convert(reading, kind, strict=False))
    return row


def _takes_text(kind: object) -> bool:
    options = getattr(kind, "types", (kind,))
    return any(isinstance(o, msgspec.inspect.StrType | msgspec.inspect.AnyType) for o in options)
