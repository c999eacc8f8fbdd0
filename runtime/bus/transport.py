"""What covey needs of a socket to NATS. Requests, inboxes and JetStream are built on this alone."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from covey.runtime.bus.access import Access


class BusMessage(Protocol):
    subject: str
    reply: str
    data: bytes
    # A status from the server, such as 503 for no responders, is the header "Status".
    headers: dict[str, str] | None


class Subscription(Protocol):
    async def unsubscribe(self, *, finish: bool = False) -> None:
        """With `finish`, messages that are already on their way are still delivered."""


class TransportOwner(Protocol):
    """Receives a transport's connection events."""

    def preferred_server(self) -> str:
        """The host and port to try first, or nothing."""

    def disconnected(self) -> None: ...

    def reconnected(self) -> None: ...

    def failed(self, error: Exception) -> None:
        """The transport has closed for good, without being asked to."""


class Transport(Protocol):
    """Delivers in order and at most once. It reconnects for ever, and renews its subscriptions."""

    @property
    def connected(self) -> bool: ...

    @property
    def closed(self) -> bool: ...

    @property
    def server(self) -> str:
        """The host and port in use, or nothing while disconnected."""

    @property
    def server_info(self) -> Mapping[str, Any]:
        """The server's INFO message: `version`, `max_payload`, and `cluster` if it is in one."""

    async def connect(self, name: str, owner: TransportOwner) -> None:
        """Raises BusError if no server lets this process in."""

    def publish(
        self,
        subject: str,
        data: bytes = b"",
        reply: str = "",
        headers: dict[str, str] | None = None,
    ) -> None:
        """Send, or drop if disconnected."""

    def flush(self) -> None:
        """Write what has been published now, and not on the loop's next turn."""

    async def subscribe(
        self, subject: str, callback: Callable[[BusMessage], None], queue: str = ""
    ) -> Subscription: ...

    async def leave(self, server: str) -> None:
        """Reconnect elsewhere, if on `server` and there is another."""

    async def close(self) -> None: ...


TransportFactory = Callable[[Access], Transport]
