"""What commands share: reaching a fleet, running a coroutine, and printing."""

import functools
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

import click
import msgspec
import uvloop

from covey.cli import terminal
from covey.protocol import ConfigError, InvalidPayload, decode
from covey.protocol.escaping import printable as printable
from covey.protocol.escaping import printable_json
from covey.protocol.writing import dump_foreign
from covey.runtime import connect
from covey.runtime.core.durations import parse_duration

F = TypeVar("F", bound=Callable[..., Any])
AsyncCommand = Callable[..., Coroutine[Any, Any, None]]

url_option = click.option(
    "--url", help="The NATS server, or several with commas between. Default: COVEY_URL."
)
fleet_option = click.option("--fleet", help="The fleet's name, if the server has several.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
topology_option = click.option(
    "--topology",
    type=click.Choice(
        ["mesh", "star", "hierarchical", "chain", "random", "small-world"], case_sensitive=False
    ),
    help="How the agents are connected.",
)


def number_option(
    name: str, default: float, help: str, *, least: float = 1, most: float | None = None
) -> Callable[[F], F]:
    """An option that takes a number within limits. It must be whole if `default` is an int."""
    limits: Any = click.IntRange if isinstance(default, int) else click.FloatRange
    return click.option(
        name, type=limits(least, most), default=default, show_default=True, help=help
    )


class Duration(click.ParamType[float]):
    """Seconds, from 90, 90s, 15m, 2h, 7d, 1h30m or "2 hours"."""

    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return parse_duration(value)
        except ConfigError as error:
            self.fail(str(error), param, ctx)


def asynchronous(command: AsyncCommand) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*args: Any, **options: Any) -> None:
        uvloop.run(command(*args, **options))

    return run


def connected(command: AsyncCommand) -> Callable[..., None]:
    """Add --url and --fleet, and pass the fleet as the first argument.

    With neither, it is the fleet that is up in this folder.
    """

    @url_option
    @fleet_option
    @asynchronous
    @functools.wraps(command)
    async def run(url: str | None, fleet: str | None, **options: Any) -> None:
        async with connect(url, fleet=fleet) as client:
            await command(client, **options)

    return run


def read_payload(argument: str) -> Any:
    try:
        return decode(sys.stdin.buffer.read() if argument == "-" else argument.encode())
    except InvalidPayload as error:
        raise click.BadParameter(
            f'{error}. Text needs quotes: \'"hello"\'. An object reads \'{{"key": "value"}}\', '
            "and a file is given as `- < FILE`.",
            param_hint="JSON",
        ) from None


def local_time(moment: float | None, format: str = "%Y-%m-%d %H:%M:%S") -> str:
    """A Unix time in this machine's zone. It is empty if there is no time."""
    return time.strftime(format, time.localtime(moment)) if moment else ""


def print_json(value: Any, *, indent: int = -1) -> None:
    """Print JSON as UTF-8 in any locale, on one line unless `indent` is given."""
    text = msgspec.json.format(
        msgspec.json.encode(value, enc_hook=dump_foreign), indent=indent
    ).decode()
    click.echo(printable_json(text).encode())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Cells are printed as text, whatever markup or control characters they hold."""
    from rich.table import Table
    from rich.text import Text

    heading = Text(printable(title), "table.title") if title else None
    table = Table(box=None, title=heading, title_justify="left", pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = terminal.console()
    console.width = console.width if console.is_terminal else 10_000
    console.print(table)
