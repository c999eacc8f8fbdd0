"""`covey schedules`."""

from collections.abc import Sequence

import click

from covey.cli.common import connected, json_option, local_time, print_json, print_table
from covey.runtime import Fleet, ScheduleStatus

COLUMNS = "SCHEDULE CALL WHEN NEXT LAST STARTED SKIPPED MISSED ERROR"


class _ListsByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        bare = not args or (args[0].startswith("-") and args[0] != "--help")
        return super().parse_args(ctx, ["list", *args] if bare else args)


@click.group(cls=_ListsByDefault)
def schedules() -> None:
    """List, pause and trigger schedules. With no command, list them."""


def row(schedule: ScheduleStatus) -> Sequence[str]:
    return (
        schedule.name,
        schedule.call,
        schedule.when,
        "paused" if schedule.paused else _local(schedule.next),
        _local(schedule.last),
        *(f"{count:,}" for count in (schedule.started, schedule.skipped, schedule.missed)),
        schedule.error,
    )


def _local(moment: float | None) -> str:
    return local_time(moment, "%Y-%m-%d %H:%M:%S %Z") or "-"


@schedules.command("list")
@json_option
@connected
async def list_(fleet: Fleet, as_json: bool) -> None:
    """List every schedule, with its next and last tick."""
    found = await fleet.schedules.list()
    if as_json:
        print_json(found)
    elif found:
        print_table(COLUMNS.split(), map(row, found))
    else:
        click.echo("There is no schedule. Add [schedules.NAME] to fleet.toml.")


@schedules.command()
@click.argument("name")
@connected
async def pause(fleet: Fleet, name: str) -> None:
    """Stop a schedule from ticking."""
    await fleet.schedules.pause(name)
    click.echo(f"{name} is paused.")


@schedules.command()
@click.argument("name")
@connected
async def resume(fleet: Fleet, name: str) -> None:
    """Let a paused schedule tick again."""
    click.echo(f"{name} next ticks at {_local((await fleet.schedules.resume(name)).next)}.")


@schedules.command()
@click.argument("name")
@connected
async def trigger(fleet: Fleet, name: str) -> None:
    """Submit a schedule's task now, and print its id."""
    click.echo((await fleet.schedules.trigger(name)).id)


@schedules.command()
@click.argument("name")
@connected
async def delete(fleet: Fleet, name: str) -> None:
    """Erase a schedule. One in a fleet file comes back when that file next starts."""
    await fleet.schedules.delete(name)
    click.echo(f"{name} is deleted.")
