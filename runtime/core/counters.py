"""What one process has counted. Plain numbers, since they change on every envelope."""

import builtins
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import isfinite
from operator import sub
from typing import Literal

from msgspec import Struct

from covey.protocol import ConfigError, Envelope
from covey.runtime.core.listeners import Listeners

# The E12 series, from just under 1 ms to just over 10 minutes. No bound is more than 25% above the
# one before, so no quantile is further than that from the truth.
_E12 = (10, 12, 15, 18, 22, 27, 33, 39, 47, 56, 68, 82)
BUCKETS = tuple(float(f"{step}e{power}") for power in range(-5, 2) for step in _E12)[11:-1]
_QUICKEST = BUCKETS[0]
# A metric's series past this many are counted together, with OTHER for each label.
MOST_SERIES, OTHER = 256, "other"
_LONGEST_LABEL = 100
_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_SUFFIXES = ("_total", "_count", "_sum", "_bucket", "_created")
_RESERVED_LABELS = ("fleet", "le", "quantile", "job", "instance")

Labels = tuple[str, ...]
# One number for a counter or gauge. For a histogram: each bucket's count, the rest, and the sum.
Numbers = list[float]

# The series that each process reports before their first count, by the name of their counter.
# Prometheus sees no increase in a series that begins at 1.
FROM_ZERO: dict[str, tuple["Metric", list[Labels]]] = {}


class Metric(Struct, frozen=True, cache_hash=True, array_like=True):
    """Declared once, at the top of a module. Prometheus sees it as covey_NAME.

    Every series also gets the labels `fleet`, `role` and `member`, unless it has its own.

    Raises:
        ConfigError: The name or a label is not snake_case, or is reserved.
    """

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    help: str
    labels: Labels = ()
    buckets: tuple[float, ...] = ()
    summed: bool = False

    @classmethod
    def counter(cls, name: str, help: str, *labels: str, values: Iterable[str] = ()) -> "Metric":
        """Declare a number that only rises. With no labels, it is reported from zero.

        Args:
            name: In snake_case, without a suffix such as `_total`.
            help: What it measures.
            *labels: The names of its labels.
            values: Known values of its one label, whose series are reported from zero.

        Raises:
            ConfigError: A name is not valid, or `values` does not go with exactly one label.
        """
        metric = cls("counter", name, help, labels)
        known: list[Labels] = [(value,) for value in values]
        if known and (len(labels) != 1 or isinstance(values, str)):
            raise ConfigError(f"For `values`, give {name} exactly one label and a list of strings.")
        if known or not labels:
            FROM_ZERO[name] = metric, known or [()]
        return metric

    @classmethod
    def gauge(cls, name: str, help: str, *labels: str, summed: bool = False) -> "Metric":
        """Declare a number that is set.

        Args:
            name: In snake_case, without a suffix such as `_total`.
            help: What it measures.
            *labels: The names of its labels.
            summed: Clients share one series. It is the sum of live ones', not the value last set.

        Raises:
            ConfigError: A name is not valid.
        """
        return cls("gauge", name, help, labels, summed=summed)

    @classmethod
    def histogram(
        cls, name: str, help: str, *labels: str, buckets: Sequence[float] = BUCKETS
    ) -> "Metric":
        """Declare a distribution.

        Args:
            name: In snake_case, without a suffix such as `_total`.
            help: What it measures.
            *labels: The names of its labels.
            buckets: The upper bounds.

        Raises:
            ConfigError: A name is not valid.
        """
        bounds = sorted({float(bound) for bound in buckets if isfinite(bound)})
        return cls("histogram", name, help, labels, tuple(bounds))

    @property
    def width(self) -> int:
        """How many numbers a series has."""
        return len(self.buckets) + 2 if self.kind == "histogram" else 1

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name) or self.name.endswith(_SUFFIXES):
            raise ConfigError(
                f"{self.name!r} is not a metric's name. Write it in snake_case, and leave off "
                f"{', '.join(_SUFFIXES)}, which are added for you."
            )
        for label in self.labels:
            if not _NAME.fullmatch(label) or label in _RESERVED_LABELS:
                raise ConfigError(
                    f"{label!r} cannot be a label of {self.name}. Use a snake_case name other "
                    f"than {', '.join(_RESERVED_LABELS)}."
                )


class MetricSeries(dict[Labels, Numbers]):
    """One metric's numbers, by the values of its labels. Looking a series up creates it."""

    def __init__(self, metric: Metric, most: int = MOST_SERIES) -> None:
        self._metric, self._most = metric, most

    def __missing__(self, given: Labels) -> Numbers:
        metric = self._metric
        if len(given) != len(metric.labels):
            raise ConfigError(
                f"{metric.name} has the labels {metric.labels}, and was given {given}. "
                "Give one value for each."
            )
        labels = tuple(str(v)[:_LONGEST_LABEL].encode(errors="replace").decode() for v in given)
        if labels not in self and len(self) >= self._most:
            labels = (OTHER,) * len(labels)
        return self.setdefault(labels, [0.0] * metric.width)


class MetricTable(dict[Metric, MetricSeries]):
    """The series of many metrics."""

    def __init__(self, most: int = MOST_SERIES) -> None:
        self._most = most

    def __missing__(self, metric: Metric) -> MetricSeries:
        return self.setdefault(metric, MetricSeries(metric, self._most))

    def copied(self, most: int) -> "MetricTable":
        """Safe while another thread counts."""
        table = MetricTable(most)
        for metric, series in self.copy().items():
            table[metric].update((labels, n.copy()) for labels, n in series.copy().items())
        return table

    def since(self, earlier: "MetricTable") -> "MetricTable":
        """The series that have changed: counts by how much, and gauges to what.

        A summed gauge is always included, since it counts only while its process reports it.
        """
        changed = MetricTable(self._most)
        for metric, series in self.items():
            known: dict[Labels, Numbers] = earlier.get(metric) or {}
            for labels, numbers in series.items():
                if (before := known.get(labels, [])) != numbers or metric.summed:
                    counts = before and metric.kind != "gauge"
                    changed[metric][labels] = [*map(sub, numbers, before)] if counts else numbers
        return changed


@dataclass(slots=True)
class Counters:
    """Counts declared metrics, on any thread. NaN and infinity, which JSON lacks, are ignored."""

    table: MetricTable = field(default_factory=MetricTable)

    def add(self, counter: Metric, *labels: str, by: float = 1) -> None:
        if by < 0 and counter.kind == "counter":
            raise ConfigError(f"{counter.name} is a counter, so it cannot fall. Declare a gauge.")
        if isfinite(by):
            self.table[counter][labels][0] += float(by)

    def set(self, gauge: Metric, *labels: str, to: float) -> None:
        if isfinite(to):
            self.table[gauge][labels][0] = float(to)

    def observe(self, histogram: Metric, *labels: str, value: float) -> None:
        if isfinite(value):
            numbers = self.table[histogram][labels]
            numbers[bisect_left(histogram.buckets, value)] += 1
            numbers[-1] += float(value)


@dataclass(slots=True)
class Traffic:
    """What crossed one edge in one direction."""

    messages: int = 0
    envelopes_by_type: Counter[str] = field(default_factory=Counter)
    bytes_by_type: Counter[str] = field(default_factory=Counter)

    @property
    def envelopes(self) -> int:
        return self.envelopes_by_type.total()

    @property
    def bytes(self) -> int:
        return self.bytes_by_type.total()

    def add(self, type: str, envelopes: int, size: int) -> None:
        """Count a message whose envelopes are of one type."""
        self.messages += 1
        self.envelopes_by_type[type] += envelopes
        self.bytes_by_type[type] += size

    def count(self, envelopes: list[Envelope], lines: builtins.bytes) -> None:
        self.messages += 1
        if len(envelopes) == 1 or len({envelope.type for envelope in envelopes}) == 1:
            self.envelopes_by_type[envelopes[0].type] += len(envelopes)
            self.bytes_by_type[envelopes[0].type] += len(lines)
            return
        for envelope, line in zip(envelopes, lines.splitlines(keepends=True), strict=False):
            self.envelopes_by_type[envelope.type] += 1
            self.bytes_by_type[envelope.type] += len(line)


@dataclass(slots=True)
class HandlerTiming:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0.0
    errors: int = 0

    def observe(self, seconds: float) -> None:
        # The handlers that would notice the cost of a search do not need one.
        self.counts[0 if seconds <= _QUICKEST else bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


@dataclass(slots=True)
class Stats(Counters):
    """What the hot path counts has fields of its own."""

    # By neighbour; all outside clients count as "client".
    sent: defaultdict[str, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    from_clients: Traffic = field(default_factory=Traffic)
    handlers: defaultdict[str, HandlerTiming] = field(
        default_factory=lambda: defaultdict(HandlerTiming)
    )
    refused: Counter[str] = field(default_factory=Counter)
    relayed: int = 0
    # Called before each reading, perhaps on another thread, to set gauges.
    on_read: Listeners[[]] = field(default_factory=Listeners)
