"""The command that serves a fleet over HTTP."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import click

from covey.cli.common import connected, number_option
from covey.gateway import Settings, serve
from covey.gateway.access import load_authenticator
from covey.gateway.server import new_token, serve_until_signalled
from covey.gateway.settings import DEFAULT_PORT, LOOPBACK
from covey.runtime import Fleet, connect
from covey.runtime.client.home import Home
from covey.runtime.launcher.launcher import Launcher

_TOKEN_FILE = "console-token"


@click.command()
@click.option("--host", default=LOOPBACK, show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), help=f"Default: {DEFAULT_PORT}, if free.")
@click.option("--auth", metavar="MODULE:NAME", help="An authenticator, in place of the one token.")
@click.option("--origin", "origins", multiple=True, help="Another site that may use the gateway.")
@click.option("--a2a", multiple=True, metavar="ROLE", help="Offer a role over A2A.")
@click.option(
    "--synadia", multiple=True, metavar="ROLE", help="Offer a role to NATS agent tooling."
)
@click.option("--sign-out-url", default="", help="Where the console sends whoever signs out.")
@number_option("--max-body", Settings.max_body, "Bytes in a request's body.")
@number_option("--max-connections", Settings.max_connections, "Connections open at once.")
@connected
async def gateway(
    fleet: Fleet, host: str, port: int | None, auth: str | None, **settings: Any
) -> None:
    """Serve a running fleet over HTTP, with the console, until Ctrl-C.

    The token is COVEY_GATEWAY_TOKEN, or a new one that is printed in the console's link.
    """
    authenticate = load_authenticator(auth) if auth else None
    chosen = Settings(**settings)
    await serve_until_signalled(
        fleet,
        serve(fleet, host=host, port=port, authenticate=authenticate, settings=chosen),
        lambda serving: click.echo(
            f"ready: serving {fleet.name}; console: {serving.link}", err=True
        ),
    )


@contextlib.asynccontextmanager
async def with_console(
    running: contextlib.AbstractAsyncContextManager[Launcher], port: int | None
) -> AsyncIterator[Launcher]:
    """For `covey up --console`."""
    async with running as launcher:
        node = launcher.node
        async with (
            connect(node.connection.access, fleet=node.subjects.fleet) as fleet,
            serve(fleet, port=port, token=_lasting_token(Home(launcher.folder))) as serving,
        ):
            launcher.say("covey", f"console: {serving.link}")
            yield launcher


def _lasting_token(home: Home) -> str:
    """The token of the last start here, so that links and open tabs outlast a restart.

    A fleet on a server of its own may have no `.covey/`, and then gets a new token each time.
    """
    if not home.path.is_dir():
        return ""
    if not (token := home.own_secret(_TOKEN_FILE)):
        home.keep_secret(_TOKEN_FILE, token := new_token())
    return token
