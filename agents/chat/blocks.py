"""Tables and charts, which an agent returns beside its text. They are data, checked when made."""

import math
from typing import Literal, get_args

from msgspec import Struct

from covey.protocol import InvalidPayload

MAX_CELLS = 100_000

Cell = str | int | float | bool | None
ChartKind = Literal["bar", "line", "pie"]


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InvalidPayload(f"The block has {cells:,} values; the limit is {MAX_CELLS:,}. Sum up.")


class Table(Struct, frozen=True, tag="table"):
    """A table with a `title`, the names of its `columns`, and `rows` of one cell for each.

    Raises:
        InvalidPayload: It has no columns, a row of the wrong length, or over 100,000 cells.
    """

    columns: list[str]
    rows: list[list[Cell]]
    title: str = ""

    def __post_init__(self) -> None:
        _check_size(len(self.columns) * len(self.rows))
        if not self.columns:
            raise InvalidPayload("The table has no columns. Name at least one.")
        for number, row in enumerate(self.rows, 1):
            if len(row) != len(self.columns):
                raise InvalidPayload(
                    f"Row {number} has {len(row)} cells for {len(self.columns)} columns. "
                    "Give one for each."
                )


class Series(Struct, frozen=True):
    """A named series of a chart, with one value for each of the chart's labels."""

    name: str
    values: list[float]


class Chart(Struct, frozen=True, tag="chart"):
    """A bar, line or pie chart with a `title`, whose `series` have a value for each of `labels`.

    Raises:
        InvalidPayload: It is empty or has over 100,000 values, a series has the wrong length or a
            value that is not finite, or a pie has several series or a negative value.
    """

    kind: ChartKind
    labels: list[str]
    series: list[Series]
    title: str = ""

    def __post_init__(self) -> None:
        _check_size(len(self.labels) * len(self.series))
        if self.kind not in get_args(ChartKind):
            raise InvalidPayload(f"There is no {self.kind!r} chart. Use bar, line or pie.")
        if not (self.labels and self.series):
            raise InvalidPayload("The chart is empty. Give labels, and a series of values.")
        for series in self.series:
            if len(series.values) != len(self.labels) or not all(map(math.isfinite, series.values)):
                raise InvalidPayload(
                    f"{series.name!r} has {len(series.values)} values for {len(self.labels)} "
                    "labels. Give one finite number for each."
                )
        if self.kind == "pie" and (len(self.series) > 1 or min(self.series[0].values) < 0):
            raise InvalidPayload("A pie shows one series, with no negative value. Use bars.")


Block = Table | Chart
"""Anything that an agent can show beside its text."""


def show_table(title: str, columns: list[str], rows: list[list[Cell]]) -> Table:
    """Show the user a table with a `title`. Each of its `rows` has a cell for each of `columns`."""
    return Table(columns, rows, title)


def show_chart(
    kind: ChartKind, title: str, labels: list[str], series: dict[str, list[float]]
) -> Chart:
    """Show the user a chart of one `kind`, with a `title`.

    `series` maps each series' name to one value for each of `labels`.
    """
    return Chart(kind, labels, [Series(name, values) for name, values in series.items()], title)
