"""Adds up many processes' readings, so that a counter never falls when its process restarts."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from covey.runtime.core.counters import Counters, Metric, MetricTable
from covey.runtime.observability.readings import Reading

MOST_SERIES = 20_000
_CLIENT = "client"
# A client counts as gone this many seconds after its last report.
_GONE_AFTER = 5.0


class MetricsAggregator:
    def __init__(self) -> None:
        self.totals = Counters(MetricTable(MOST_SERIES))
        self._latest: dict[str, tuple[Reading, MetricTable]] = {}
        self._roles: dict[str, str] = {}
        self._shares: dict[str, tuple[float, MetricTable]] = {}

    def record(self, role: str, member: str, reading: Reading) -> None:
        """`reading` has all that its process has counted since it started."""
        last, known = self._latest.get(member) or (None, MetricTable())
        if last and reading.at <= last.at:
            return
        table = reading.table()
        self._latest[member], self._roles[member] = (reading, table), role
        delta = table.since(known) if last and last.pid == reading.pid else table
        _merge(self.totals.table, delta, _is_count, role, member)

    def add_counts(self, delta: Reading) -> None:
        """Add what a client has counted since its last report."""
        _merge(self.totals.table, delta.table(), _is_count)

    def set_gauges(self, delta: Reading, *, now: float) -> None:
        """Keep a gauge's last value. A summed gauge has one share for each live client."""
        table = delta.table()
        _merge(self.totals.table, table, lambda metric: _is_gauge(metric) and not metric.summed)
        self._shares = self._live_shares(now)
        if any(metric.summed for metric in table):
            self._shares[delta.source] = now, table

    def snapshot(self, present: Iterable[str], *, now: float) -> MetricTable:
        """The totals, and the gauges of live clients and of the members that are `present`."""
        table = self.totals.table.copied(MOST_SERIES)
        for member in present:
            _merge(table, self._latest[member][1], _is_gauge, self._roles[member], member)
        for _, share in self._live_shares(now).values():
            _merge(table, share, lambda metric: metric.summed)
        return table

    def _live_shares(self, now: float) -> dict[str, tuple[float, MetricTable]]:
        return {id: share for id, share in self._shares.items() if now - share[0] < _GONE_AFTER}


def _is_gauge(metric: Metric) -> bool:
    return metric.kind == "gauge"


def _is_count(metric: Metric) -> bool:
    return metric.kind != "gauge"


def _merge(
    totals: MetricTable,
    delta: MetricTable,
    wanted: Callable[[Metric], bool],
    role: str = _CLIENT,
    member: str = _CLIENT,
) -> None:
    for metric, series in delta.items():
        if not wanted(metric):
            continue
        replaces = _is_gauge(metric) and not metric.summed
        added = {k: v for k, v in (("role", role), ("member", member)) if k not in metric.labels}
        merged = totals[replace(metric, labels=(*metric.labels, *added))]
        for labels, numbers in series.items():
            total = merged[(*labels, *added.values())]
            total[:] = numbers if replaces else map(sum, zip(total, numbers, strict=True))
