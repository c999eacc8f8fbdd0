"""`covey actors`."""

import click

from covey.cli.common import (
    connected,
    json_option,
    local_time,
    number_option,
    print_json,
    print_table,
    printable,
)
from covey.protocol import UnknownActor
from covey.runtime import Fleet


@click.group()
def actors() -> None:
    """List, read and delete actors."""


@actors.command("list")
@click.argument("role")
@click.option("--prefix", default="", help="Only keys that begin so.")
@click.option("--cursor", default="", help="Go on from where a listing stopped.")
@number_option("--limit", 100, "The most to list.")
@json_option
@connected
async def list_(
    fleet: Fleet, role: str, prefix: str, cursor: str, limit: int, as_json: bool
) -> None:
    """List a role's actors, the longest unchanged first."""
    page, cursor = await fleet.actors.page(role, prefix=prefix, cursor=cursor, limit=limit)
    if as_json:
        print_json(page)
    else:
        rows = [(actor.key, f"{actor.size:,}", local_time(actor.changed)) for actor in page]
        print_table(["KEY", "BYTES", "CHANGED"], rows)
    if cursor:
        click.echo(f"There are more. Add --cursor {cursor}, or raise --limit.", err=True)


@actors.command()
@click.argument("role")
@click.argument("key")
@json_option
@connected
async def show(fleet: Fleet, role: str, key: str, as_json: bool) -> None:
    """Print an actor's state and its timers."""
    actor = await fleet.actors.get(role, key)
    if as_json:
        print_json(actor)
        return
    print_json(actor.state, indent=2)
    if actor.timers:
        print_table(
            ["TIMER", "DUE"], [(name, local_time(due)) for name, due in actor.timers.items()]
        )
    if actor.unsent:
        click.echo(f"Sends in its outbox: {actor.unsent:,}")


@actors.command()
@click.argument("role")
@click.argument("keys", nargs=-1, required=True)
@connected
async def delete(fleet: Fleet, role: str, keys: tuple[str, ...]) -> None:
    """Erase the state and the timers of the actors with these KEYS."""
    missing = []
    for key in keys:
        if await fleet.actors.delete(role, key):
            click.echo(printable(f"Deleted {key}."))
        else:
            missing.append(key)
    if missing:
        raise UnknownActor(role, missing[0])
