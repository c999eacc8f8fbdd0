"""Commands that start a fleet and look at it."""

from pathlib import Path

import click

from covey.cli.common import (
    asynchronous,
    connected,
    fleet_option,
    json_option,
    number_option,
    print_json,
    print_table,
    read_payload,
    topology_option,
    url_option,
)
from covey.protocol import RemoteError
from covey.runtime import Fleet, RoleConfig
from covey.runtime.launcher import launch, starter
from covey.runtime.launcher.config import DEFAULT_CONCURRENCY
from covey.runtime.launcher.foreground import until_signalled
from covey.runtime.launcher.launcher import Launcher
from covey.runtime.launcher.reloading import with_reload
from covey.runtime.launcher.starting_points import STARTING_POINTS
from covey.topologies import mermaid, outline


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option(
    "--kind",
    type=click.Choice(list(STARTING_POINTS)),
    help="A plain agent (the default), an actor, a workflow with an approval, or a model agent.",
)
def init(folder: Path, kind: str | None) -> None:
    """Write a working fleet.toml, an agent and its test into FOLDER.

    If FOLDER has a langgraph.json, and no kind is given, write the fleet.toml that serves its
    graphs.
    """
    for path in starter.write(folder, kind):
        click.echo(f"wrote {path}")
    click.echo(f"\n{starter.next_steps(folder, kind)}")


@click.command()
@click.argument("file", type=click.Path(path_type=Path), default="fleet.toml")
@url_option
@topology_option
@click.option("--console", is_flag=True, help="Also serve HTTP and the console, on loopback.")
@click.option("--port", type=click.IntRange(0, 65535), help="The console's. It implies --console.")
@click.option("--reload", is_flag=True, help="Roll each role whose code or settings change.")
@asynchronous
async def up(
    file: Path, url: str | None, topology: str | None, console: bool, port: int | None, reload: bool
) -> None:
    """Run the fleet in FILE until Ctrl-C, on a private NATS server unless given a URL."""
    running = launch.up(file, url=url, topology=topology, owns_terminal=True)
    if reload:
        running = with_reload(running)
    if console or port is not None:
        from covey.cli.gateway import with_console

        running = with_console(running, port)
    await until_signalled(running, _announce)


@click.command()
@click.argument("agent", metavar="MODULE:AGENT")
@url_option
@fleet_option
@click.option("--role", help="Serve under this role instead of the agent's own.")
@number_option("--replicas", 1, "Processes to start.", most=1000)
@number_option(
    "--concurrency", DEFAULT_CONCURRENCY, "Handlers that may run at once in each.", most=100_000
)
@asynchronous
async def run(
    agent: str,
    url: str | None,
    fleet: str | None,
    role: str | None,
    replicas: int,
    concurrency: int,
) -> None:
    """Join a running fleet with replicas of one agent, until Ctrl-C."""
    settings = RoleConfig(run=agent, replicas=replicas, concurrency=concurrency)
    await until_signalled(launch.join(settings, role=role, url=url, fleet=fleet), _announce)


def _announce(launcher: Launcher) -> None:
    node = launcher.node
    launcher.say(
        "covey",
        f"ready: {len(launcher.replicas)} in fleet {node.subjects.fleet} "
        f"({node.registry.view.topology.kind}) on {node.connection.access!r}",
    )
    if launcher.metrics_url:
        launcher.say("covey", f"metrics at {launcher.metrics_url}")


@click.command()
@json_option
@connected
async def ps(fleet: Fleet, as_json: bool) -> None:
    """List the members."""
    members = fleet.members()
    if as_json:
        print_json(members)
    else:
        print_table(
            ["MEMBER", "ROLE", "STATE", "HOST", "PID", "VERSION", "NOTE"],
            [(m.id, m.role, m.state, m.host, m.pid, m.code_version, m.cause) for m in members],
        )


@click.command(context_settings={"ignore_unknown_options": True})  # so that -1 is a payload
@click.argument("role")
@click.argument("method")
@click.argument("payload", metavar="[JSON]", default="null")
@click.option("--timeout", type=click.FloatRange(0), help="Seconds. Default: 600.")
@click.option("--key", help="The actor to call. On other roles, it pins calls to one replica.")
@json_option
@connected
async def call(
    fleet: Fleet,
    role: str,
    method: str,
    payload: str,
    timeout: float | None,
    key: str | None,
    as_json: bool,
) -> None:
    """Call a handler, and print its result or each of its chunks. JSON of - is read from stdin."""
    value = read_payload(payload)
    try:
        async for result in fleet.stream(role, method, value, timeout=timeout, key=key):
            print_json(result, indent=-1 if as_json else 2)
    except RemoteError as error:
        click.echo(error.traceback, err=True, nl=False)
        raise


@click.command()
@click.option("--mermaid", "as_mermaid", is_flag=True, help="Print a Mermaid diagram.")
@json_option
@connected
async def topology(fleet: Fleet, as_mermaid: bool, as_json: bool) -> None:
    """Show who talks to whom."""
    routes, kind = fleet.routes, fleet.topology.kind
    if as_json:
        print_json(
            {"kind": kind, "hub": routes.entry, "members": routes.members, "edges": routes.edges()}
        )
    elif as_mermaid:
        click.echo(mermaid(routes))
    else:
        click.echo(f"{kind}, {len(routes.members)} ready\n{outline(routes)}")
