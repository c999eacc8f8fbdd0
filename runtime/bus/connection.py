"""One connection to NATS. Every use of nats-py is here."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from time import monotonic

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from covey.protocol import BusError
from covey.runtime.bus.access import Access
from covey.runtime.lifecycle import Alarm, Services, log

OLDEST_SERVER = (2, 10)
CONNECT_WITHIN = 5.0
# The server counts headers toward a message's size, and hangs up on a client that goes over.
_HEADER_ROOM = 2048


class Unanswered(BusError):
    """A request got no reply, so it may or may not have taken effect."""


class NoResponders(Unanswered):
    """Nobody is subscribed to a request's subject."""


class Connection:
    """Reconnects for ever. Nothing is buffered meanwhile: senders resend what still matters."""

    def __init__(self, access: Access, services: Services) -> None:
        self.access, self.services = access, services
        self.on_reconnect: list[Callable[[], None]] = []
        self.on_disconnect: list[Callable[[], None]] = []
        self.client = Client()
        self._loop = asyncio.get_running_loop()
        self._inbox = self.client.new_inbox()
        self._tokens = itertools.count()
        self._requests: dict[str, tuple[asyncio.Future[Msg], float, str]] = {}
        self._alarm = Alarm(services, self._expire)
        self._last_error: Exception | None = None
        self._opened = self._closing = False

    @classmethod
    async def open(cls, access: Access, services: Services, name: str) -> "Connection":
        connection = cls(access, services)
        try:
            await connection._connect(name)
        except BaseException:
            await connection.close()
            raise
        return connection

    @property
    def connected(self) -> bool:
        return self.client.is_connected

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
        async def deliver(message: Msg) -> None:
            self.services.guard(callback, message)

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
        try:
            async with asyncio.timeout(CONNECT_WITHIN):
                await self.client.connect(
                    **self.access.options(),
                    name=name,
                    pending_size=0,
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=0.1,  # type: ignore[arg-type]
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
                f"Cannot join NATS at {self.access!r}: {str(cause) or 'no answer'}. Check that the "
                "server is running, the URL, and the credentials (COVEY_TOKEN and its like)."
            ) from None
        version = self.client.connected_server_version
        if (version.major, version.minor) < OLDEST_SERVER:
            raise BusError(
                f"The server at {self.access!r} is NATS {version.major}.{version.minor}."
                f"{version.patch}, and covey needs 2.10 or newer. Upgrade it."
            )
        await self.subscribe(f"{self._inbox}.*", self._replied)
        self._opened = True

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
        self._last_error = error
        if not self._opened and "authorization" in str(error).lower():
            raise error  # waiting will not mend wrong credentials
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
