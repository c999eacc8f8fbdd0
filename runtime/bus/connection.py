"""One connection to NATS. Every use of nats-py is here."""

import asyncio
import contextlib
import itertools
import math
import random
import ssl
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import monotonic
from typing import Any

import nats.errors
from nats.aio.client import Client, Server
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from covey.protocol import BusError, ConfigError
from covey.runtime.bus.access import Access
from covey.runtime.core.clock import SYSTEM_CLOCK, Clock
from covey.runtime.core.listeners import Listeners
from covey.runtime.core.services import Alarm, Services, log

OLDEST_SERVER = (2, 14)
CONNECT_WITHIN = 5.0
# Longer than an election takes, so by then it is this server that is cut off from its cluster.
STRANDED_AFTER = 10.0
_RETRY_EVERY = 0.1
# The server counts headers toward a message's size, and hangs up on a client that goes over.
_HEADER_ROOM = 2048


class Unanswered(BusError):
    """A request got no reply, so it may or may not have taken effect."""


class NoResponders(Unanswered):
    """Nobody is subscribed to a request's subject."""


class _DirectClient(Client):
    """Skips nats-py's queues in both directions, each of which costs a turn of the loop."""

    def write_now(self) -> None:
        if self._pending and self._transport and self.is_connected:
            # The reading side notices a broken connection, and senders resend.
            with contextlib.suppress(OSError, RuntimeError):
                self._transport.writelines(self._pending)
                self._pending, self._pending_data_size = [], 0

    def _build_message(self, sid: int, *parts: Any) -> Msg | None:
        """Call back as a message is parsed, and so in the order of arrival."""
        message: Msg = super()._build_message(sid, *parts)
        if direct := getattr(getattr(self._subs.get(sid), "_cb", None), "direct", None):
            direct(message)
            return None
        return message


class Connection:
    """Reconnects for ever. Nothing is buffered meanwhile: senders resend what still matters.

    With `beside`, it prefers the server that that connection uses.
    """

    def __init__(self, access: Access, services: Services, beside: "Connection | None") -> None:
        self.access, self.services, self._beside = access, services, beside
        self.copies = 1  # of each stream that is made through this connection
        self._tried = ""
        self._unserved_since = self._unserved_until = -math.inf
        self.on_reconnect: Listeners[[]] = Listeners()
        self.on_disconnect: Listeners[[]] = Listeners()
        self.client = _DirectClient()
        self._loop = asyncio.get_running_loop()
        self._inbox = self.client.new_inbox()
        self._tokens = itertools.count()
        self._requests: dict[str, tuple[asyncio.Future[Msg], float, str]] = {}
        self._alarm = Alarm(services, self._expire)
        self._last_error: Exception | None = None
        self._opened = self._closing = False

    @classmethod
    async def open(
        cls, access: Access, services: Services, name: str, beside: "Connection | None" = None
    ) -> "Connection":
        connection = cls(access, services, beside)
        try:
            await connection._connect(name)
        except BaseException:
            await connection.close()
            raise
        return connection

    @classmethod
    @contextlib.asynccontextmanager
    async def opened(
        cls, access: Access, name: str, clock: Clock = SYSTEM_CLOCK
    ) -> AsyncIterator["Connection"]:
        """A connection with services of its own."""
        connection = await cls.open(access, Services(clock), name)
        try:
            yield connection
        finally:
            await connection.services.close()
            await connection.close()

    @property
    def connected(self) -> bool:
        return self.client.is_connected

    @property
    def server(self) -> str:
        """The host and port in use, or nothing while disconnected."""
        url = self.client.connected_url
        return url.netloc if url else ""

    @property
    def closed(self) -> bool:
        return self.client.is_closed

    @property
    def server_info(self) -> dict[str, Any]:
        return self.client._server_info

    @property
    def server_version(self) -> str:
        return str(self.server_info["version"])

    def flush(self) -> None:
        """Write what has been published now, and not on the loop's next turn."""
        self.client.write_now()

    def served(self) -> None:
        self._unserved_until = -math.inf

    def unserved(self, *, since: float) -> None:
        """JetStream has not answered. If that goes on, try another server."""
        if not self.connected or since - self._unserved_until > STRANDED_AFTER / 2:
            self._unserved_since = since
        self._unserved_until = monotonic()
        if self._unserved_until - self._unserved_since > STRANDED_AFTER:
            self._unserved_since, first = self._unserved_until, self._beside or self
            first._loop.call_soon_threadsafe(first.move, self.server)

    def move(self, off: str) -> None:
        """Reconnect elsewhere, if on the server `off` and there is another."""
        if off and off == self.server and len(self.client.servers) > 1:
            self._tried = off
            self.services.spawn(self.client.force_reconnect())

    @property
    def max_message(self) -> int:
        return min(self.client.max_payload, 1 << 20) - _HEADER_ROOM

    def new_inbox(self) -> str:
        return self.client.new_inbox()

    def publish(
        self,
        subject: str,
        data: bytes = b"",
        reply: str = "",
        headers: dict[str, str] | None = None,
    ) -> None:
        """Send, or drop if disconnected."""
        if self.client.is_connected:
            # With pending_size=0 nats-py only appends to its buffer, so this never suspends,
            # and so can neither reorder messages nor swallow a cancellation.
            try:
                self.client.publish(subject, data, reply, headers).send(None)
            except StopIteration:
                return
            raise AssertionError("nats-py suspended in publish")

    def request(
        self,
        subject: str,
        data: bytes = b"",
        *,
        timeout: float,
        headers: dict[str, str] | None = None,
    ) -> asyncio.Future[Msg]:
        """Send now. The future holds the reply, or Unanswered."""
        self.services.check_loop()
        future: asyncio.Future[Msg] = self._loop.create_future()
        if not self.client.is_connected:
            future.set_exception(self._lost())
            return future
        reply, deadline = f"{self._inbox}.{next(self._tokens)}", monotonic() + timeout
        self._requests[reply] = future, deadline, subject
        self._alarm.set(deadline)
        self.publish(subject, data, reply, headers)
        return future

    async def subscribe(
        self, subject: str, callback: Callable[[Msg], None], queue: str = ""
    ) -> Subscription:
        self.services.check_loop()

        async def deliver(message: Msg) -> None:
            self.services.guard(callback, message)

        deliver.direct = partial(self.services.guard, callback)  # type: ignore[attr-defined]
        return await self.client.subscribe(subject, queue, deliver)

    async def unsubscribe(self, subscription: Subscription, *, finish: bool = False) -> None:
        """With `finish`, messages that are already on their way are still delivered."""
        with contextlib.suppress(nats.errors.Error):
            if finish and self.connected:
                await subscription.drain()  # type: ignore[no-untyped-call]
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError  # nats-py swallowed it
            else:
                await subscription.unsubscribe()

    async def round_trip(self, timeout: float = 2.0) -> bool:
        """Whether the server has dealt with everything sent so far. (A ping would overtake it.)"""
        try:
            await self.request(f"{self._inbox}.echo", timeout=timeout)
        except Unanswered:
            return False
        return True

    async def close(self) -> None:
        self._closing = True
        if self._opened:
            await self.round_trip(timeout=1)
        with contextlib.suppress(OSError, nats.errors.Error):
            async with asyncio.timeout(2):
                await self.client.close()
        self._fail_requests()

    async def _connect(self, name: str) -> None:
        options, wanted = self.access.options(), self._beside.server if self._beside else ""
        options["servers"].sort(key=lambda url: (not url.endswith(f"/{wanted}"), random.random()))
        try:
            async with asyncio.timeout(CONNECT_WITHIN):
                await self.client.connect(
                    **options,
                    name=name,
                    pending_size=0,
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=_RETRY_EVERY,  # type: ignore[arg-type]
                    dont_randomize=True,
                    reconnect_to_server_handler=self._next_server,
                    ping_interval=5,
                    skip_subject_validation=True,
                    error_cb=self._errored,
                    disconnected_cb=self._disconnected,
                    reconnected_cb=self._reconnected,
                    closed_cb=self._closed,
                )
        except (OSError, nats.errors.Error) as error:
            cause = self._last_error or error
            raise BusError(
                f"Cannot join NATS at {self.access!r}: {str(cause) or 'no answer'}. "
                + (_refusal(cause) or "Check the URL, and that the server is running.")
            ) from None
        version = self.client.connected_server_version
        if (version.major, version.minor) < OLDEST_SERVER:
            raise BusError(
                f"The server at {self.access!r} is NATS {version.major}.{version.minor}."
                f"{version.patch}, and covey needs {OLDEST_SERVER[0]}.{OLDEST_SERVER[1]} or newer. "
                "Upgrade it."
            )
        clustered = "cluster" in self.client._server_info
        if self.access.stream_replicas > 1 and not clustered:
            raise ConfigError(
                f"`stream_replicas` is {self.access.stream_replicas}, but {self.access!r} is a "
                "single server. Give a cluster's URL, or remove the setting."
            )
        self.copies = self.access.stream_replicas or (3 if clustered else 1)
        await self.subscribe(f"{self._inbox}.*", self._replied)
        self._opened = True

    def _next_server(self, servers: list[Server], info: dict[str, Any]) -> tuple[Server, float]:
        others = [server for server in servers if server.uri.netloc != self._tried] or servers
        wanted = [s for s in others if self._beside and s.uri.netloc == self._beside.server]
        chosen = random.choice(wanted or others)
        self._tried = chosen.uri.netloc
        return chosen, _RETRY_EVERY / len(servers)

    def _replied(self, message: Msg) -> None:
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

    async def _errored(self, error: Exception) -> None:
        news, self._last_error = str(error) != str(self._last_error), error
        if remedy := _refusal(error):
            if not self._opened:
                raise error  # waiting will not mend it
            if news:
                log.error("NATS does not let this process back in: %s. %s", error, remedy)
        if self._opened and "permissions violation" in str(error):
            log.error("NATS refused an operation: %s", error)

    async def _disconnected(self) -> None:
        self._fail_requests()
        for callback in self.on_disconnect:
            self.services.guard(callback)

    async def _reconnected(self) -> None:
        for callback in self.on_reconnect:
            self.services.guard(callback)

    async def _closed(self) -> None:
        if self._opened and not self._closing:
            self.services.fail(
                BusError(f"NATS at {self.access!r} closed the connection: {self.client.last_error}")
            )


def _refusal(error: Exception) -> str:
    """The remedy, if the error says that the server and this process do not trust each other."""
    if isinstance(error, ssl.SSLError):
        return "Check COVEY_TLS_CA, and COVEY_TLS_CERT if the server asks for a certificate."
    if isinstance(error, nats.errors.SecureConnWantedError):
        return "Turn TLS on in the server, or use a nats:// URL and no COVEY_TLS_CA."
    if "authorization" in str(error).lower():
        return (
            "Check COVEY_TOKEN, COVEY_USER and COVEY_PASSWORD, COVEY_NKEY_FILE or COVEY_CREDS_FILE."
        )
    return ""
