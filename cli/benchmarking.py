"""What the `covey bench` commands share: their options, and one way to print results."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import distributions
from typing import Any

import click

from covey.bench.harness import Row, environment
from covey.cli.common import F, asynchronous, json_option, number_option, print_json, print_table

# Each table's title and rows, as soon as it has been measured.
Tables = AsyncIterator[tuple[str, list[Row]]]
# How to measure each part of a benchmark, by its name.
Parts = dict[str, Callable[[], Awaitable[list[Row]]]]


def rounds_option(default: int = 5) -> Callable[[F], F]:
    return number_option("--rounds", default, "Samples of each.")


def seconds_option(default: float = 1.0) -> Callable[[F], F]:
    return number_option("--seconds", default, "Of each sample.", least=0.01)


def benchmark(*peers: str) -> Callable[[Callable[..., Tables]], Callable[..., None]]:
    """Add --json, and print the tables. JSON also has the version of each installed peer."""

    def decorate(measure: Callable[..., Tables]) -> Callable[..., None]:
        @json_option
        @asynchronous
        @functools.wraps(measure)
        async def run(as_json: bool, **options: Any) -> None:
            tables = {}
            async for title, rows in measure(**options):
                tables[title] = rows
                if rows and not as_json:
                    _print(title, rows)
            if as_json:
                installed = [peer for peer in peers if any(distributions(name=peer))]
                print_json({"environment": environment(*installed), **tables})

        return run

    return decorate


def _print(title: str, rows: list[Row]) -> None:
    columns = dict.fromkeys(column for row in rows for column in row)
    header = [column.replace("_", " ") for column in columns]
    print_table(header, [[_cell(row.get(column)) for column in columns] for row in rows], title)
    click.echo()


def _cell(value: object) -> str:
    """A number keeps its whole part, and at least three significant digits."""
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, float) and abs(value) < 99.95:
        return f"{value:#.3g}"
    if isinstance(value, int | float):
        return f"{value:,.0f}"
    return "" if value is None else str(value)
