"""Serving a gateway on a port."""

import asyncio
import contextlib
import gc
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from urllib.parse import quote

import uvicorn

from covey.gateway import metrics, synadia
from covey.gateway.access import OPERATE, Authenticator, Principal, Tokens
from covey.gateway.app import Gateway
from covey.gateway.connections import LimitedConnection
from covey.gateway.settings import DEFAULT_PORT, LOOPBACK, Settings
from covey.protocol import BusError, LaunchError
from covey.runtime import Fleet
from covey.runtime.core.open_files import allow_open_files

TOKEN_VARIABLE = "COVEY_GATEWAY_TOKEN"
_BACKLOG, _SPARE_FILES = 2048, 1024


@dataclass(frozen=True)
class Serving:
    """Where a running gateway can be reached.

    Attributes:
        url: Its base URL.
        token: The operator's token, if one was generated. A token that was given is left out, so
            that it is not repeated into logs.
    """

    url: str
    token: str = field(default="", repr=False)

    @property
    def link(self) -> str:
        """The console's URL. The token is in the fragment, which a browser never sends."""
        return f"{self.url}/#token={quote(self.token)}" if self.token else f"{self.url}/"


@contextlib.asynccontextmanager
async def serve(
    fleet: Fleet,
    *,
    host: str = LOOPBACK,
    port: int | None = None,
    authenticate: Authenticator | None = None,
    settings: Settings | None = None,
    token: str = "",
) -> AsyncIterator[Serving]:
    """Serve a fleet over HTTP for the length of an `async with` block.

    Args:
        fleet: The fleet to serve.
        host: The address to listen on.
        port: The port. The default is 8420, or any free port if that is taken.
        authenticate: Returns the principal of each request. Without it there is one operator, whose
            token is `COVEY_GATEWAY_TOKEN` or else a new one.
        settings: Limits, allowed origins and the roles to offer over other protocols.
        token: The operator's token, in place of a new one.

    Yields:
        The gateway's URL, and the token if one was generated.

    Raises:
        LaunchError: The address cannot be listened on.
        ConfigError: `COVEY_GATEWAY_TOKEN` is not a valid token.
        UnknownTarget: A role to offer does not exist.
        UnknownMethod: A role to offer has no `ask` handler.
    """
    given = os.environ.get(TOKEN_VARIABLE, "").strip()
    fresh = "" if authenticate or given else token or new_token()
    authenticate = authenticate or Tokens({given or fresh: Principal("operator", scopes={OPERATE})})
    gateway = Gateway(fleet, authenticate, settings)
    settings = gateway.settings
    for role in (*settings.a2a, *settings.synadia):
        fleet.view.workers(role, "ask")  # raises if the role is unknown, or cannot be asked
    async with (
        _listening(gateway, host, port) as url,
        synadia.offered(gateway.state),
    ):
        try:
            yield Serving(url, fresh)
        finally:
            gateway.close()


def new_token() -> str:
    return secrets.token_urlsafe(24)


async def serve_until_signalled(
    fleet: Fleet,
    serving: contextlib.AbstractAsyncContextManager[Serving],
    on_ready: Callable[[Serving], None],
) -> None:
    stopping, failure = asyncio.Event(), fleet.services.failure
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
    failure.add_done_callback(lambda _: stopping.set())
    async with serving as served:
        tune_gc()
        on_ready(served)
        await stopping.wait()
    if failure.done():
        raise BusError(f"The gateway failed: {failure.result()}")


def tune_gc() -> None:
    """Collect garbage less often. Call it only in a process that runs nothing but a gateway."""
    gc.freeze()
    gc.set_threshold(50_000)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The program that embeds the gateway handles signals.


@contextlib.asynccontextmanager
async def _listening(gateway: Gateway, host: str, port: int | None) -> AsyncIterator[str]:
    settings, stats = gateway.settings, gateway.fleet.stats
    allow_open_files(settings.max_connections + _SPARE_FILES)
    config = uvicorn.Config(
        gateway.app,
        http=type("Connection", (LimitedConnection,), {"settings": settings, "stats": stats}),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
    )
    server = _Server(config)
    connections = server.server_state.connections

    def count() -> None:
        stats.set(metrics.CONNECTIONS, to=len(connections))

    with _bind(host, port) as listener:
        # Connections inherit these. Without the first, asyncio's own loop delays each answer by
        # 40 ms; without the second, a client whose host has vanished could be waited on for ever.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        serving = asyncio.create_task(server.serve([listener]))
        stop_counting = stats.on_read(count)
        try:
            host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await asyncio.wait([serving], timeout=settings.grace + 1)
            for stalled in list(connections):
                stalled.transport.abort()
            await serving
            stop_counting()
            count()


def _bind(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = host, DEFAULT_PORT if port is None else port
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if port is None:
            return _bind(host, 0)
        raise LaunchError(
            f"The gateway cannot listen on {host}:{port}: {error.strerror}. Choose another address."
        ) from None
