"""A launcher's HTTP port. The HTTP code loads at the first request, so start-up stays quick."""

import asyncio
import contextlib
import os
import re
import socket
import threading
from collections.abc import AsyncIterator
from typing import Any

from covey.protocol import ConfigError, LaunchError
from covey.runtime.observability.monitor import Monitor

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 9464
_MAX_CONNECTIONS = 64
_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[0-9a-f:]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})")

Setting = bool | int | str


@contextlib.asynccontextmanager
async def monitored(monitor: Monitor, setting: Setting) -> AsyncIterator[str]:
    """Serve metrics and probes inside the block. Yields the URL of the metrics, or "" if off."""
    listener = _listen(os.environ.get("COVEY_METRICS") or setting)
    loop = asyncio.get_running_loop()
    if listener is None:
        await monitor.start(scraped=False)
        yield ""
        return
    slots = threading.Semaphore(_MAX_CONNECTIONS)

    def serve(client: socket.socket, address: Any) -> None:
        from covey.runtime.observability.exposition import ScrapeHandler

        with client, contextlib.suppress(OSError):
            try:
                ScrapeHandler(client, address, monitor, monitor.fleet, loop)
            finally:
                slots.release()

    def accept() -> None:
        with contextlib.suppress(OSError):
            client, address = listener.accept()
            if slots.acquire(blocking=False):
                threading.Thread(target=serve, args=(client, address), daemon=True).start()
            else:
                client.close()

    with listener:
        await monitor.start(scraped=True)
        listener.setblocking(False)
        loop.add_reader(listener.fileno(), accept)
        try:
            host, port = listener.getsockname()[:2]
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"
        finally:
            loop.remove_reader(listener.fileno())


def parse_address(setting: Setting) -> tuple[str, int] | bool:
    """A host and port, or True for the default, or False for none."""
    text = str(setting).strip().lower()
    if text in ("true", "on", "false", "off"):
        return text in ("true", "on")
    found = _ADDRESS.fullmatch(text)
    if not found or int(found["port"]) > 65535:
        raise ConfigError(
            f"{setting!r} is not an address for metrics. Give a port, HOST:PORT, or false."
        )
    return found["v6"] or found["host"] or LOOPBACK, int(found["port"])


def _listen(setting: Setting) -> socket.socket | None:
    address = parse_address(setting)
    if isinstance(address, tuple):
        host, port = address
        try:
            return socket.create_server(
                address, family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            raise LaunchError(
                f"Metrics cannot be served on {host}:{port}: {error.strerror}. "
                "Give another address in `metrics` or COVEY_METRICS."
            ) from None
    if not address:
        return None
    try:
        return socket.create_server((LOOPBACK, DEFAULT_PORT))
    except OSError:  # Another fleet has the port, which must not stop this one.
        return socket.create_server((LOOPBACK, 0))
