"""Commands that change a running fleet, and that move its data."""

from pathlib import Path

import click

from covey.cli.common import (
    asynchronous,
    connected,
    fleet_option,
    json_option,
    print_json,
    url_option,
)
from covey.runtime import Fleet
from covey.runtime import backup as backups
from covey.runtime.membership.scaling import READY_WITHIN

ready_option = click.option(
    "--ready-within",
    type=click.FloatRange(0, min_open=True),
    default=READY_WITHIN,
    show_default=True,
    help="Seconds that a new replica has to become ready.",
)
file_argument = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))


@click.command()
@click.argument("member")
@connected
async def drain(fleet: Fleet, member: str) -> None:
    """Let MEMBER finish its work and exit. It is not started again."""
    await fleet.drain(member, report=click.echo)


@click.command(context_settings={"ignore_unknown_options": True})  # so that -1 is a number
@click.argument("role")
@click.argument("replicas", metavar="N", type=int)
@ready_option
@connected
async def scale(fleet: Fleet, role: str, replicas: int, ready_within: float) -> None:
    """Start or drain replicas until ROLE has N, across all of its launchers."""
    await fleet.scale(role, replicas, ready_within=ready_within, report=click.echo)
    click.echo(f"{role} is scaled to {replicas}")


@click.command()
@click.argument("role")
@ready_option
@click.option("--force", is_flag=True, help="Go on even if the new code cannot take some work.")
@connected
async def restart(fleet: Fleet, role: str, ready_within: float, force: bool) -> None:
    """Replace ROLE's replicas one at a time, with the code and settings now on disk.

    It stops first if that code could not take a queued task, or a paused or running thread.
    """
    await fleet.restart(role, ready_within=ready_within, force=force, report=click.echo)
    click.echo(f"{role} is restarted")


@click.command()
@file_argument
@url_option
@fleet_option
@json_option
@asynchronous
async def backup(file: Path, url: str | None, fleet: str | None, as_json: bool) -> None:
    """Write all of a fleet's stored data to FILE."""
    _summarise("saved", await backups.backup(file, url, fleet=fleet), as_json)


@click.command()
@file_argument
@url_option
@json_option
@asynchronous
async def restore(file: Path, url: str | None, as_json: bool) -> None:
    """Load FILE into a server that does not hold its fleet: by default, this folder's own."""
    _summarise("restored", await backups.restore(file, url, report=_progress), as_json)


def _progress(line: str) -> None:
    click.echo(line, err=True)


def _summarise(verb: str, manifest: backups.Manifest, as_json: bool) -> None:
    if as_json:
        print_json(manifest)
    else:
        streams = len(manifest.streams)
        click.echo(
            f"{verb} fleet {manifest.fleet}: {manifest.messages:,} records in {streams} streams"
        )
