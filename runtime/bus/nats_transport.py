"""The transport over a real socket. Every use of nats-py in the runtime is here."""

import asyncio
import contextlib
import random
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import nats.aio.subscription
import nats.errors
from msgspec import Struct
from nats.aio.client import Client, Server
from nats.aio.msg import Msg

from covey.protocol import BusError
from covey.runtime.bus.access import Access
from covey.runtime.bus.parsing import MessageParser
from covey.runtime.bus.transport import BusMessage, Subscription, Transport, TransportOwner
from covey.runtime.core.services import log

CONNECT_WITHIN = 5.0
_RETRY_EVERY = 0.1
_WORTH_COPYING = 16_000


class _Message(Struct, gc=False):
    subject: str
    reply: str
    data: bytes
    headers: dict[str, str] | None


class _DirectClient(Client):
    """Skips nats-py's queues and tasks in both directions, each of which costs a turn of the loop.

    nats-py still connects, pings and reconnects, and serves the subscriptions of other libraries.
    """

    _write_due = False
    _soon: Callable[[Callable[[], None]], object]

    def write_now(self) -> None:
        if self._pending and self._transport and self.is_connected:
            try:
                self._transport.writelines(self._pending)
            except (OSError, RuntimeError):
                return  # The reading side notices a broken connection, and senders resend.
            self._pending, self._pending_data_size = [], 0

    def send(
        self,
        subject: str,
        data: bytes = b"",
        reply: str = "",
        headers: dict[str, str] | None = None,
    ) -> None:
        if not self.is_connected:
            return
        size = len(data)
        if not subject or size > self._max_payload:
            raise nats.errors.MaxPayloadError if subject else nats.errors.BadSubjectError
        if headers:
            lines = "\r\n".join(map(": ".join, headers.items()))
            if not lines.count("\n") == lines.count("\r") == len(headers) - 1:
                lines = "\r\n".join(" ".join(f"{k}: {v}".splitlines()) for k, v in headers.items())
            block = f"NATS/1.0\r\n{lines}\r\n\r\n".encode()
            head = f"HPUB {subject} {reply} {len(block)} {len(block) + size}\r\n".encode() + block
        else:
            head = f"PUB {subject} {reply} {size}\r\n".encode()
        if size > _WORTH_COPYING:
            self._pending += head, data, b"\r\n"
        else:
            self._pending.append(b"".join((head, data, b"\r\n")))
        self._pending_data_size += len(head) + size + 2
        if not self._write_due:
            self._write_due = True
            self._soon(self._write_when_due)

    def _write_when_due(self) -> None:
        self._write_due = False
        self.write_now()

    async def _read_loop(self) -> None:
        """Take messages from the socket's own callback, and leave nats-py the rest."""
        if reader := getattr(self._transport, "_io_reader", None):  # A WebSocket has none.
            self._pass_on = reader.feed_data
            early = bytes(reader._buffer)
            reader._buffer.clear()
            reader._maybe_resume_transport()
            reader.feed_data = MessageParser(self._arrived, self._pass_on).feed
            reader.feed_data(early)
        await super()._read_loop()

    def _arrived(self, words: list[bytes], block: bytes, data: bytes) -> None:
        subscription = self._subs.get(int(words[2]))
        if direct := subscription and getattr(subscription._cb, "direct", None):
            reply = words[3].decode(errors="replace") if len(words) > 3 else ""
            headers = self._headers(block) if block else None
            direct(_Message(words[1].decode(errors="replace"), reply, data, headers))
        elif subscription:
            sizes = b"%d %d" % (len(block), len(block) + len(data)) if block else b"%d" % len(data)
            self._pass_on(b"%b %b\r\n%b%b\r\n" % (b" ".join(words), sizes, block, data))

    def _headers(self, block: bytes) -> dict[str, str] | None:
        first, _, lines = block.partition(b"\r\n")
        headers = self._parse_header_lines(lines)
        if status := first.decode(errors="replace").split(maxsplit=2)[1:]:
            headers.update(zip(("Status", "Description"), status, strict=False))
        return headers or None

    @staticmethod
    def _parse_header_lines(raw: bytes) -> dict[str, str]:
        """nats-py checks each character of each name, which is most of what a read costs."""
        lines = (line.partition(":") for line in raw.decode(errors="replace").split("\r\n"))
        return {name.strip(): value.strip() for name, colon, value in lines if colon}

    def _build_message(self, sid: int, *parts: Any) -> Msg | None:
        """Over a WebSocket, call back as a message is parsed, and so in the order of arrival."""
        message: Msg = super()._build_message(sid, *parts)
        if direct := getattr(getattr(self._subs.get(sid), "_cb", None), "direct", None):
            direct(message)
            return None
        return message


@dataclass(slots=True)
class _NatsSubscription:
    client: Client
    subscription: nats.aio.subscription.Subscription

    async def unsubscribe(self, *, finish: bool = False) -> None:
        with contextlib.suppress(nats.errors.Error):
            if finish and self.client.is_connected:
                await self.subscription.drain()  # type: ignore[no-untyped-call]
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError  # nats-py swallowed it
            else:
                await self.subscription.unsubscribe()


class NatsTransport:
    """A `Transport`. Nothing is buffered while it is disconnected."""

    _owner: TransportOwner

    def __init__(self, access: Access) -> None:
        self._access, self.client = access, _DirectClient()
        self.publish, self.flush = self.client.send, self.client.write_now
        self._tried = ""
        self._last_error: Exception | None = None
        self._opened = self._closing = False

    @property
    def connected(self) -> bool:
        return self.client.is_connected

    @property
    def closed(self) -> bool:
        return self.client.is_closed

    @property
    def server(self) -> str:
        url = self.client.connected_url
        return url.netloc if url else ""

    @property
    def server_info(self) -> Mapping[str, Any]:
        return self.client._server_info

    async def connect(self, name: str, owner: TransportOwner) -> None:
        self._owner, self.client._soon = owner, asyncio.get_running_loop().call_soon
        options, wanted = self._access.options(), owner.preferred_server()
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
                f"Cannot join NATS at {self._access!r}: {str(cause) or 'no answer'}. "
                + (_refusal(cause) or "Check the URL, and that the server is running.")
            ) from None
        self._opened = True

    async def subscribe(
        self, subject: str, callback: Callable[[BusMessage], None], queue: str = ""
    ) -> Subscription:
        async def deliver(message: Msg) -> None:
            callback(message)

        deliver.direct = callback  # type: ignore[attr-defined]
        return _NatsSubscription(self.client, await self.client.subscribe(subject, queue, deliver))

    async def leave(self, server: str) -> None:
        if server and server == self.server and len(self.client.servers) > 1:
            self._tried = server
            await self.client.force_reconnect()

    async def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError, nats.errors.Error):
            async with asyncio.timeout(2):
                await self.client.close()

    def _next_server(self, servers: list[Server], info: dict[str, Any]) -> tuple[Server, float]:
        others = [server for server in servers if server.uri.netloc != self._tried] or servers
        wanted = [s for s in others if s.uri.netloc == self._owner.preferred_server()]
        chosen = random.choice(wanted or others)
        self._tried = chosen.uri.netloc
        return chosen, _RETRY_EVERY / len(servers)

    async def _errored(self, error: Exception) -> None:
        news, self._last_error = str(error) != str(self._last_error), error
        if remedy := _refusal(error):
            if not self._opened:
                raise error  # Trying again will not help.
            if news:
                log.error("NATS does not let this process back in: %s. %s", error, remedy)
        if self._opened and "permissions violation" in str(error):
            log.error("NATS refused an operation: %s", error)

    async def _disconnected(self) -> None:
        self._owner.disconnected()

    async def _reconnected(self) -> None:
        self._owner.reconnected()

    async def _closed(self) -> None:
        if self._opened and not self._closing:
            cause = self.client.last_error
            self._owner.failed(BusError(f"NATS at {self._access!r} closed the connection: {cause}"))


def nats_client(transport: Transport) -> Client:
    """The nats-py client under a transport, for libraries that are built on nats-py."""
    assert isinstance(transport, NatsTransport)
    return transport.client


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
