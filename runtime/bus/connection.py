"""One connection to the bus: requests, inboxes and connection events, over any transport."""

import asyncio
import contextlib
import itertools
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, cast

from covey.protocol import BusError, ConfigError
from covey.runtime.bus.access import Access
from covey.runtime.bus.nats_transport import NatsTransport
from covey.runtime.bus.transport import BusMessage, Subscription, TransportFactory
from covey.runtime.core.clock import SYSTEM_CLOCK, Clock
from covey.runtime.core.listeners import Listeners
from covey.runtime.core.services import Services
from covey.runtime.core.system import REAL_SYSTEM, System
from covey.runtime.core.timers import Alarm

OLDEST_SERVER = (2, 14)
# Longer than an election takes, so by then it is this server that is cut off from its cluster.
_FAIL_OVER_AFTER = 10.0
# The server counts headers toward a message's size, and hangs up on a client that goes over.
_HEADER_ROOM = 2048
_LARGEST_MESSAGE = 1 << 20


class Unanswered(BusError):
    """A request got no reply, so it may or may not have taken effect."""


class NoResponders(Unanswered):
    """Nobody is subscribed to a request's subject."""


class Connection:
    """Reconnects for ever. Nothing is buffered meanwhile: senders resend what still matters."""

    def __init__(
        self,
        access: Access,
        services: Services,
        transport: TransportFactory,
        primary: "Connection | None" = None,
    ) -> None:
        self.access, self.services, self._primary = access, services, primary
        self.transport, self._new_transport = transport(access), transport
        # Bound directly, so that the hot path pays for no extra call.
        self.publish, self.flush = self.transport.publish, self.transport.flush
        # How many replicas a stream gets when it is created through this connection.
        self.copies = 1
        self.on_reconnect: Listeners[[]] = Listeners()
        self.on_disconnect: Listeners[[]] = Listeners()
        self.on_close: Listeners[[]] = Listeners()
        # Each is awaited, briefly, while background work still runs.
        self.before_close: Listeners[[]] = Listeners()
        self.now = services.clock.monotonic
        self._unserved_since = self._unserved_until = -math.inf
        self._inbox_ids = services.system.ids()
        self._inbox, self._tokens = self.new_inbox(), itertools.count()
        self._requests: dict[str, tuple[asyncio.Future[BusMessage], float, str]] = {}
        self._replies: dict[str, list[BusMessage]] = {}
        self._alarm = Alarm(services, self._expire)
        self._opened = False

    @classmethod
    @contextlib.asynccontextmanager
    async def opened(
        cls,
        access: Access,
        name: str,
        *,
        transport: TransportFactory = NatsTransport,
        clock: Clock = SYSTEM_CLOCK,
        system: System = REAL_SYSTEM,
    ) -> AsyncIterator["Connection"]:
        """A connection with services of its own. Another task may leave the block."""
        async with cls(access, Services(clock, system), transport)._open(name) as connection:
            yield connection

    def secondary(self, name: str) -> contextlib.AbstractAsyncContextManager["Connection"]:
        """Another connection, on the running loop, that prefers the server that this one uses."""
        services = Services(self.services.clock, self.services.system)
        return Connection(self.access, services, self._new_transport, self)._open(name)

    @contextlib.asynccontextmanager
    async def _open(self, name: str) -> AsyncIterator["Connection"]:
        try:
            await self._connect(name)
            yield self
        finally:
            try:
                await self._finish()
            finally:
                await self.services.close()
                await self.close()

    async def _finish(self) -> None:
        with contextlib.suppress(TimeoutError, BusError):
            async with asyncio.timeout(1):
                for finish in self.before_close:
                    if self.connected and not self.services.inherited:
                        await cast(Awaitable[None], finish())

    @property
    def connected(self) -> bool:
        return self.transport.connected

    @property
    def closed(self) -> bool:
        return self.transport.closed

    @property
    def server(self) -> str:
        """The host and port in use, or nothing while disconnected."""
        return self.transport.server

    @property
    def server_info(self) -> Mapping[str, Any]:
        return self.transport.server_info

    @property
    def server_version(self) -> str:
        return str(self.server_info["version"])

    @property
    def max_message(self) -> int:
        limit: int = self.transport.server_info["max_payload"]
        return (limit if limit < _LARGEST_MESSAGE else _LARGEST_MESSAGE) - _HEADER_ROOM

    @property
    def replicated(self) -> bool:
        """Whether a stream may have replicas, some of which may lag."""
        return self.copies > 1 or "cluster" in self.transport.server_info

    def served(self) -> None:
        """JetStream has answered."""
        self._unserved_until = -math.inf

    def unserved(self, *, since: float) -> None:
        """JetStream has not answered. If that goes on, try another server."""
        if not self.connected or since - self._unserved_until > _FAIL_OVER_AFTER / 2:
            self._unserved_since = since
        self._unserved_until = self.now()
        if self._unserved_until - self._unserved_since > _FAIL_OVER_AFTER:
            self._unserved_since, first = self._unserved_until, self._primary or self
            first.services.loop.call_soon_threadsafe(first.move, self.server)

    def move(self, off: str) -> None:
        """Reconnect elsewhere, if on the server `off` and there is another."""
        self.services.spawn(self.transport.leave(off))

    def new_inbox(self) -> str:
        return f"_INBOX.{next(self._inbox_ids)}"

    def request(
        self,
        subject: str,
        data: bytes = b"",
        *,
        timeout: float,
        headers: dict[str, str] | None = None,
    ) -> asyncio.Future[BusMessage]:
        """Send now. The future holds the reply, or Unanswered."""
        self.services.check_loop()
        future: asyncio.Future[BusMessage] = self.services.loop.create_future()
        if not self.transport.connected:
            future.set_exception(self._lost())
            return future
        reply, deadline = f"{self._inbox}.{next(self._tokens)}", self.now() + timeout
        self._requests[reply] = future, deadline, subject
        self._alarm.set(deadline)
        self.publish(subject, data, reply, headers)
        return future

    async def request_many(self, subject: str, data: bytes, *, timeout: float) -> list[BusMessage]:
        """The replies to one request, up to and including the first that is a status."""
        self.services.check_loop()
        if not self.transport.connected:
            raise self._lost()
        future: asyncio.Future[BusMessage] = self.services.loop.create_future()
        reply, deadline = f"{self._inbox}.{next(self._tokens)}", self.now() + timeout
        self._requests[reply] = future, deadline, subject
        replies = self._replies[reply] = []
        self._alarm.set(deadline)
        self.publish(subject, data, reply)
        try:
            replies.append(await future)
        finally:
            del self._replies[reply]
            self._requests.pop(reply, None)
        return replies

    async def subscribe(
        self, subject: str, callback: Callable[[BusMessage], None], queue: str = ""
    ) -> Subscription:
        self.services.check_loop()
        guarded = partial(self.services.guard, callback)
        return await self.transport.subscribe(subject, guarded, queue)

    async def unsubscribe(self, subscription: Subscription, *, finish: bool = False) -> None:
        """With `finish`, messages that are already on their way are still delivered."""
        await subscription.unsubscribe(finish=finish)

    async def round_trip(self, timeout: float = 2.0) -> bool:
        """Whether the server has handled everything sent so far. A ping could overtake that."""
        try:
            await self.request(f"{self._inbox}.echo", timeout=timeout)
        except Unanswered:
            return False
        return True

    async def close(self) -> None:
        if self._opened:
            await self.round_trip(timeout=1)
        await self.transport.close()
        self._fail_requests()
        for listener in self.on_close:
            listener()

    # The transport calls the next four methods.

    def preferred_server(self) -> str:
        return self._primary.server if self._primary else ""

    def disconnected(self) -> None:
        self._fail_requests()
        for listener in self.on_disconnect:
            self.services.guard(listener)

    def reconnected(self) -> None:
        for listener in self.on_reconnect:
            self.services.guard(listener)

    def failed(self, error: Exception) -> None:
        self.services.fail(error)

    async def _connect(self, name: str) -> None:
        await self.transport.connect(name, self)
        if tuple(map(int, re.findall(r"\d+", self.server_version)[:2])) < OLDEST_SERVER:
            raise BusError(
                f"The server at {self.access!r} is NATS {self.server_version}, and covey needs "
                f"{OLDEST_SERVER[0]}.{OLDEST_SERVER[1]} or newer. Upgrade it."
            )
        clustered = "cluster" in self.server_info
        if self.access.stream_replicas > 1 and not clustered:
            raise ConfigError(
                f"`stream_replicas` is {self.access.stream_replicas}, but {self.access!r} is a "
                "single server. Give a cluster's URL, or remove the setting."
            )
        self.copies = self.access.stream_replicas or (3 if clustered else 1)
        await self.subscribe(f"{self._inbox}.*", self._replied)
        self._opened = True

    def _replied(self, message: BusMessage) -> None:
        replies = self._replies.get(message.subject)
        if replies is not None and "Status" not in (message.headers or ()):
            replies.append(message)
            return
        # A round trip is a request to our own inbox: it arrives naming its own reply subject.
        waiting = self._requests.pop(message.subject, None) or self._requests.pop(
            message.reply, None
        )
        if waiting is None or waiting[0].done():
            return
        if message.headers and message.headers.get("Status") == "503":
            waiting[0].set_exception(NoResponders(f"Nothing answers on {waiting[2]}."))
        else:
            waiting[0].set_result(message)

    def _expire(self, now: float) -> None:
        for reply, (future, deadline, subject) in list(self._requests.items()):
            if deadline > now:
                self._alarm.set(deadline)
                continue
            del self._requests[reply]
            if not future.done():
                future.set_exception(Unanswered(f"No reply came on {subject}."))

    def _lost(self) -> Unanswered:
        return Unanswered(f"The connection to {self.access!r} is down.")

    def _fail_requests(self) -> None:
        requests, self._requests = self._requests, {}
        for future, _, _ in requests.values():
            if not future.done():
                future.set_exception(self._lost())
