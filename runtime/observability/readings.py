"""A reading is a process's metrics at one moment. Launchers pull them, and clients push them."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import psutil
from msgspec import Struct

from covey.protocol import CoveyError, encode
from covey.runtime.core.counters import FROM_ZERO, Counters, Labels, Metric, MetricTable, Numbers
from covey.runtime.core.services import log
from covey.runtime.durable.metrics import DEAD_LETTERS, RETRIES, THROTTLED
from covey.runtime.membership.node import Node
from covey.runtime.observability import metrics

# Clients have no launcher of their own. Any one that listens here takes their counts.
ANY_LAUNCHER = "launchers"
ANSWER_WITHIN = 1.0
_REPORT_EVERY = 1.0
_MOST_EDGES = 4096

# This is `Node.command` or `Fleet.command`.
SendCommand = Callable[..., Awaitable[Any]]


class Reading(Struct):
    """Each metric travels with its declaration, since a launcher never imports agents' code."""

    source: str
    pid: int
    at: float  # This is read from the monotonic clock of the source's host.
    families: list[tuple[Metric, list[tuple[Labels, Numbers]]]]

    def __post_init__(self) -> None:
        for metric, series in self.families:
            shape = len(metric.labels), metric.width
            if any((len(labels), len(numbers)) != shape for labels, numbers in series):
                raise ValueError(f"The numbers of {metric.name} do not fit its declaration")

    @classmethod
    def of(cls, source: str, table: MetricTable, *, now: float) -> "Reading":
        families = [(metric, list(series.items())) for metric, series in table.items()]
        return cls(source, os.getpid(), now, families)

    def table(self) -> MetricTable:
        table = MetricTable(_MOST_EDGES)
        for metric, series in self.families:
            table[metric].update(series)
        return table


def read(node: Node) -> Reading:
    """This is safe on any thread, because it copies each dict that the event loop may change."""
    stats, me = node.stats, node.me
    counters = Counters(_declared(node))
    member = node.registry.view.members.get(me)
    for method in member.methods if member else ():
        for counter in (metrics.ERRORS, THROTTLED, RETRIES, DEAD_LETTERS):
            counters.add(counter, method, by=0)  # So that Prometheus sees the first increase.
    edges = [(me, peer, traffic) for peer, traffic in stats.sent.copy().items()]
    for source, target, traffic in [*edges, ("client", me, stats.from_clients)]:
        for kind, size in traffic.bytes_by_type.copy().items():
            counters.add(
                metrics.ENVELOPES, source, target, kind, by=traffic.envelopes_by_type[kind]
            )
            counters.add(metrics.BYTES, source, target, kind, by=size)
    for method, timing in stats.handlers.copy().items():
        counters.table[metrics.DURATION][method,][:] = [*timing.counts, timing.seconds]
        counters.add(metrics.ERRORS, method, by=timing.errors)
    for reason, count in stats.refused.copy().items():
        counters.add(metrics.REFUSED, reason, by=count)
    counters.add(metrics.RELAYED, by=stats.relayed)
    counters.add(metrics.CPU, by=time.process_time())
    counters.set(metrics.MEMORY, to=psutil.Process().memory_info().rss)
    return Reading.of(me, counters.table, now=node.services.clock.monotonic())


def _declared(node: Node) -> MetricTable:
    for refresh in node.stats.on_read:
        try:
            refresh()
        except Exception:
            log.exception("A gauge could not be read.")
    counters = Counters(node.stats.table.copied(_MOST_EDGES))
    for counter, known in FROM_ZERO.copy().values():
        for labels in known:
            counters.add(counter, *labels, by=0)
    return counters.table


async def ask(command: SendCommand, members: Iterable[str]) -> dict[str, Reading]:
    """The readings of those members that answer in time."""

    async def one(member: str) -> Reading | None:
        try:
            reading: Reading = await command(
                member, "stats", returns=Reading, timeout=ANSWER_WITHIN
            )
        except CoveyError:
            return None
        return reading

    return {r.source: r for r in await asyncio.gather(*map(one, members)) if r}


def push(node: Node, launcher: str, reading: Reading) -> None:
    """Send a launcher what it would not get by asking."""
    if len(data := encode(reading)) <= node.connection.max_message:
        node.connection.publish(node.subjects.control(launcher, "counted"), data)


class MetricsReporter:
    """Pushes a client's new counts to a launcher, because the client may exit before a scrape."""

    def __init__(self, node: Node) -> None:
        self._node, self._sent = node, MetricTable()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_EVERY)
            self.flush()

    def flush(self) -> None:
        if self._node.connection.connected:
            earlier, self._sent = self._sent, _declared(self._node)
            if delta := self._sent.since(earlier):
                now = self._node.services.clock.monotonic()
                push(self._node, ANY_LAUNCHER, Reading.of(self._node.me, delta, now=now))
