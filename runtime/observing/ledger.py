"""Adds up many processes' readings, so that a counter never falls when its process restarts."""

from collections.abc import Iterable

from msgspec.structs import replace

from covey.runtime.observing.readings import Reading
from covey.runtime.stats import Table, Tally

MOST_SERIES = 20_000
COUNTS, GAUGES = ("counter", "histogram"), ("gauge",)


class Ledger:
    def __init__(self) -> None:
        self.totals = Tally(Table(MOST_SERIES))
        self._latest: dict[str, tuple[Reading, Table]] = {}
        self._roles: dict[str, str] = {}

    def record(self, role: str, member: str, reading: Reading) -> None:
        """`reading` has all that its process has counted since it started."""
        last, known = self._latest.get(member) or (None, Table())
        if last and reading.at <= last.at:
            return
        table = reading.table()
        self._latest[member], self._roles[member] = (reading, table), role
        news = table.since(known) if last and last.pid == reading.pid else table
        _merge(self.totals.table, news, role, member, kinds=COUNTS)

    def add(self, role: str, member: str, news: Table, kinds: tuple[str, ...]) -> None:
        """`news` has only what is new. Its gauges stand until they are set again."""
        _merge(self.totals.table, news, role, member, kinds=kinds)

    def statement(self, present: Iterable[str]) -> Table:
        """The totals, and the gauges of the members that are `present`."""
        table = self.totals.table.copied(MOST_SERIES)
        for member in present:
            _merge(table, self._latest[member][1], self._roles[member], member, kinds=GAUGES)
        return table


def _merge(totals: Table, news: Table, role: str, member: str, *, kinds: tuple[str, ...]) -> None:
    for metric, series in news.items():
        if metric.kind not in kinds:
            continue
        added = {k: v for k, v in (("role", role), ("member", member)) if k not in metric.labels}
        merged = totals[replace(metric, labels=(*metric.labels, *added))]
        for labels, numbers in series.items():
            total = merged[(*labels, *added.values())]
            total[:] = (
                numbers if metric.kind == "gauge" else map(sum, zip(total, numbers, strict=True))
            )
