"""HTTP clients that do almost nothing, since they share the machine with what they measure."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

from covey.protocol import CoveyError

_LENGTH = re.compile(rb"content-length: (\d+)")
_TOKEN = re.compile(rb'"text":"([\d.]+)"')


@dataclass(frozen=True)
class HttpTarget:
    url: str
    token: str

    def request(self, method: str, path: str, body: bytes = b"") -> bytes:
        head = f"{method} {path} HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer {self.token}\r\n"
        return b"%bcontent-length: %d\r\n\r\n%b" % (head.encode(), len(body), body)

    @contextlib.asynccontextmanager
    async def connected(self, clients: list[Any]) -> AsyncIterator[None]:
        address, loop = urlsplit(self.url), asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            for client in clients:
                connecting = loop.create_connection(
                    lambda made=client: made,  # type: ignore[misc]
                    address.hostname or "",
                    address.port or 0,
                )
                stack.callback((await connecting)[0].close)
            yield


class _HttpConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self.write = transport.write

    def finish(self, problem: str = "") -> None:
        if not self.done.done():
            self.problem = problem
            self.done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.finish("the connection was lost")

    async def finished(self) -> None:
        await self.done
        if self.problem:
            raise CoveyError(f"The benchmark failed: {self.problem}. Run it on a quiet machine.")


class _Repeater(_HttpConnection):
    """Sends a request again as soon as it is answered."""

    def start(self, request: bytes, until: float) -> None:
        self._request, self._until, self._awaited, self.answers = request, until, 0, 0
        self.write(request)

    def data_received(self, data: bytes) -> None:
        if not self._awaited:
            if not data.startswith(b"HTTP/1.1 200") or not (length := _LENGTH.search(data)):
                self.finish(repr(data[:300]))
                return
            self._awaited = data.index(b"\r\n\r\n") + 4 + int(length[1])
        self._awaited -= len(data)
        if not self._awaited:
            self.answers += 1
            if monotonic() < self._until:
                self.write(self._request)
            else:
                self.finish()


async def requests_per_second(
    site: HttpTarget, request: bytes, connections: int, seconds: float
) -> float:
    clients = [_Repeater() for _ in range(connections)]
    async with site.connected(clients):
        began = monotonic()
        for client in clients:
            client.start(request, began + seconds)
        for client in clients:
            await client.finished()
        return sum(client.answers for client in clients) / (monotonic() - began)


class StreamReader(_HttpConnection):
    """Follows a run, and notes how old each token is as it arrives."""

    def __init__(self) -> None:
        super().__init__()
        self.delays: list[float] = []
        self._rest = b""

    def data_received(self, data: bytes) -> None:
        now = monotonic()
        whole, _, self._rest = (self._rest + data).rpartition(b"\n\n")
        self.delays += [now - float(written) for written in _TOKEN.findall(whole)]
        if b'"error":{' in data:
            self.finish(repr(data[-300:]))
        elif b"event: end" in whole:
            self.finish()
