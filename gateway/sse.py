"""Server-sent events, with backpressure: an event is fetched once the one before is written."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Generic, TypeVar

from starlette.types import Receive, Send

from covey.gateway.errors import Failed, Problem, closing
from covey.protocol import encode

T = TypeVar("T")

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]
# This is an SSE comment. No blank line follows it, or some clients would report an empty event.
_KEEP_ALIVE = b":\n"


def frame(name: str, data: Any, id: int | None = None) -> bytes:
    """Encode one event. JSON holds no line break, so data cannot end it or forge another."""
    head = f"event: {name}\n" if id is None else f"id: {id}\nevent: {name}\n"
    return b"%bdata: %b\n\n" % (head.encode(), encode(data))


class EventStream(Generic[T]):
    """A stream of events whose data have type T. A failure ends it with an `error` event."""

    def __init__(
        self, frames: AsyncGenerator[bytes, None], headers: Mapping[str, str] | None = None
    ) -> None:
        self._frames = frames
        self._headers = _HEADERS + [(k.encode(), v.encode()) for k, v in (headers or {}).items()]

    async def serve(
        self, receive: Receive, send: Send, closed: asyncio.Future[None], keep_alive: float
    ) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self._headers})
        writing, gone = asyncio.create_task(self._write(send)), asyncio.ensure_future(receive())
        endings: list[asyncio.Future[Any]] = [writing, gone, closed]
        try:
            while not (
                await asyncio.wait(endings, timeout=keep_alive, return_when=asyncio.FIRST_COMPLETED)
            )[0]:
                await send({"type": "http.response.body", "body": _KEEP_ALIVE, "more_body": True})
        finally:
            gone.cancel()
            writing.cancel()
            await asyncio.wait([writing])
        error = closing() if writing.cancelled() else writing.result()
        last = frame("error", Failed(Problem.of(error))) if error else b""
        await send({"type": "http.response.body", "body": last})

    async def _write(self, send: Send) -> Exception | None:
        try:
            async with contextlib.aclosing(self._frames) as frames:
                async for body in frames:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except Exception as error:
            return error
        return None
