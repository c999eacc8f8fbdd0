"""The limits on connections that uvicorn lacks, kept with one timer a connection."""

import asyncio
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from covey.gateway import metrics
from covey.gateway.errors import Failed, Problem
from covey.gateway.settings import MAX_HEAD, Settings
from covey.runtime.stats import Stats

# Seconds. Closing with a request unread would reset the connection, and lose the refusal.
_LINGER = 1.0
_PIECE = MAX_HEAD // 4


class LimitedConnection(HttpToolsProtocol):
    settings: Settings
    stats: Stats

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head, self._refused = 0, False
        self._stuck_at: Any = self._waiting_for()
        self._timer = self.loop.call_later(self.settings.patience, self._check_progress)
        if len(self.connections) > (most := self.settings.max_connections):
            message = f"The limit of {most:,} connections is reached. Retry, or add a gateway."
            self._refuse("connections", Problem("Unavailable", message, 503))

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused or self.transport.is_closing():
            return
        cycle = self.cycle
        if len(data) > _PIECE and not (cycle and cycle.more_body):  # so that a head is measured
            self.data_received(data[:_PIECE])
            self.data_received(data[_PIECE:])
            return
        super().data_received(data)
        # A request's scope is made as its head begins, and passes to a cycle as that ends.
        if self.cycle is not cycle or (cycle and cycle.scope is self.scope):
            self._head = 0
        elif (size := self._head + len(data)) < MAX_HEAD:
            self._head = size
        else:
            message = f"The URL and headers are over {MAX_HEAD:,} bytes. Put data in the body."
            self._refuse("head", Problem("LimitExceeded", message, 431))

    def resume_writing(self) -> None:
        self._stuck_at = None
        super().resume_writing()

    def _refuse(self, limit: str, problem: Problem) -> None:
        self.stats.add(metrics.CUT_OFF, limit)
        self._refused, body = True, msgspec.json.encode(Failed(problem))
        head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(STATUS_LINE[problem.status] + head % len(body) + body)
        self.connections.discard(self)
        self._timer.cancel()
        self._timer = self.loop.call_later(_LINGER, self.transport.abort)

    def _waiting_for(self) -> Any:
        """What the client has yet to do, in a form that changes once it has; or None."""
        if unsent := self.transport.get_write_buffer_size():
            return self.cycle, unsent
        if not self.cycle or self.cycle.more_body or self.cycle.response_complete:
            return self.cycle, bool(self.cycle and self.cycle.more_body)
        return None

    def _check_progress(self) -> None:
        before, self._stuck_at = self._stuck_at, self._waiting_for()
        if before and before == self._stuck_at:
            self.stats.add(metrics.CUT_OFF, "patience")
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.settings.patience, self._check_progress)
