"""A TCP proxy that simulates network partitions and dropped connections."""

import asyncio
import contextlib


class Proxy:
    """A TCP proxy to a port on loopback. While `port` is 0, callers wait a moment for one."""

    def __init__(self, port: int = 0, *, host: str = "127.0.0.1") -> None:
        self.port, self._host = port, host
        self._open = asyncio.Event()
        self._open.set()
        self._writers: set[asyncio.StreamWriter] = set()

    async def __aenter__(self) -> "Proxy":
        self._server = await asyncio.start_server(self._serve, self._host, 0)
        self.url = f"nats://{self._host}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self.heal()
        self.drop()

    def cut(self) -> None:
        """Hold all bytes until `heal`, and close nothing."""
        self._open.clear()

    def heal(self) -> None:
        self._open.set()

    def drop(self) -> None:
        """Close every connection, losing whatever was on its way."""
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            async with asyncio.timeout(1):
                while not self.port:
                    await asyncio.sleep(0.01)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await self._open.wait()
                if writer.is_closing():
                    break
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)
