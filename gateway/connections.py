"""uvicorn's HTTP/1.1 connection, with the limits that it lacks and its refusals in JSON."""

import asyncio
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from covey.gateway import metrics
from covey.gateway.errors import Failed, Problem
from covey.gateway.settings import MAX_HEAD, Settings
from covey.runtime.core.counters import Stats

# Seconds. Closing with a request unread would reset the connection, and lose the refusal.
_LINGER = 1.0


class _Pipelined(Exception):
    """Raised from a parser callback, to stop the parser at a pipelined request."""


class _CoalescingTransport:
    """Holds a response's head until its body comes, which halves the system calls of both ends."""

    def __init__(self, connection: HttpToolsProtocol) -> None:
        self._connection, self._transport, self._held = connection, connection.transport, b""
        self.close, self.is_closing = self._transport.close, self._transport.is_closing

    def write(self, data: bytes) -> None:
        if self._held:
            held, self._held = self._held, b""
            self._transport.writelines((held, data))
        elif self._connection.cycle.expected_content_length:
            self._held = data
        else:
            self._transport.write(data)


class LimitedConnection(HttpToolsProtocol):
    settings: Settings
    stats: Stats

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._room = MAX_HEAD  # The parser may buffer this much more of a head or a trailer.
        self._discarding = False  # Once set, input is read only to notice a disconnect.
        self._coalescing: Any = _CoalescingTransport(self)
        self._stuck_at: Any = self._waiting_for()
        self._timer = self.loop.call_later(self.settings.patience, self._check_progress)
        if len(self.connections) > (most := self.settings.max_connections):
            message = f"The limit of {most:,} connections is reached. Retry, or add a gateway."
            self._refuse("connections", Problem("Unavailable", message, 503))

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._discarding:
            piece, data = data[: self._room], data[self._room :]
            self._room -= len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + piece[upgrade.args[0] :] + data
            except httptools.HttpParserError as error:
                message = f"The request is not valid HTTP/1.1: {error.__context__ or error}"
                self._refuse("malformed", Problem("Refusal", message[:300], 400))
            if not self._room:
                message = f"The URL and headers are over {MAX_HEAD:,} bytes. Put data in the body."
                self._refuse("head", Problem("LimitExceeded", message, 431))

    def on_message_begin(self) -> None:
        # uvicorn would queue pipelined requests without bound, and never tell the first one that
        # its client has left. A client sends again what a closed connection left unanswered.
        if self.cycle and not self.cycle.response_complete:
            self.cycle.keep_alive, self._discarding = False, True
            raise _Pipelined
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._room = MAX_HEAD
        super().on_headers_complete()
        if self.cycle and self.scope["method"] != "HEAD":
            self.cycle.transport = self._coalescing

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD
        super().on_body(body)

    def on_response_complete(self) -> None:
        # uvicorn would set a timer after each response. `_check_progress` closes idle connections.
        self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._stuck_at = None
        super().resume_writing()

    def _should_upgrade(self) -> bool:
        return self.scope["method"] != "CONNECT"  # uvicorn starts no handler for an upgrade.

    def _without_upgrade(self) -> bytes:
        """Rebuild the head without its Upgrade header, and start a new parser for it.

        The old parser skips the body of a request to upgrade. Java's client and `curl --http2`
        offer HTTP/2 in this way.
        """
        if not self._should_upgrade():
            self._discarding, self.cycle.keep_alive = True, False
            return b""
        self.parser = httptools.HttpRequestParser(self)
        line = b"%b %b HTTP/1.1" % (self.scope["method"].encode(), self.url)
        kept = [b":".join(header) for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([line, *kept, b"\r\n"])

    def _refuse(self, limit: str, problem: Problem) -> None:
        if self._discarding:
            return
        self.stats.add(metrics.CUT_OFF, limit)
        self._discarding, body = True, msgspec.json.encode(Failed(problem))
        if self.cycle:
            self.cycle.disconnected = True  # No other response may follow the refusal.
        head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(STATUS_LINE[problem.status] + head % len(body) + body)
        self.connections.discard(self)
        self._timer.cancel()
        self._timer = self.loop.call_later(_LINGER, self.transport.abort)

    def _waiting_for(self) -> Any:
        """Return a value that changes when the client makes progress, or None if none is due."""
        if unsent := self.transport.get_write_buffer_size():
            return self.cycle, unsent
        if not self.cycle or self.cycle.more_body or self.cycle.response_complete:
            return self.cycle, bool(self.cycle and self.cycle.more_body)
        return None

    def _check_progress(self) -> None:
        before, self._stuck_at = self._stuck_at, self._waiting_for()
        if not before or before != self._stuck_at:
            self._timer = self.loop.call_later(self.settings.patience, self._check_progress)
        elif self._is_idle():
            self.transport.close()
        else:
            self.stats.add(metrics.CUT_OFF, "patience")
            self.transport.abort()

    def _is_idle(self) -> bool:
        answered = self.cycle and self.cycle.response_complete and not self.cycle.more_body
        return (
            bool(answered) and self._room == MAX_HEAD and not self.transport.get_write_buffer_size()
        )
