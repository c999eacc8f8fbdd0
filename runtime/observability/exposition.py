"""Answers one HTTP request, on its own thread: /metrics, /healthz or /readyz."""

import asyncio
import socket
from collections.abc import Coroutine, Iterable
from http import HTTPStatus
from itertools import accumulate
from typing import Any, TypeVar
from urllib.parse import urlsplit

import prometheus_client
from prometheus_client.utils import floatToGoString

from covey.runtime.core.counters import MetricTable
from covey.runtime.observability.monitor import Monitor

T = TypeVar("T")

_TIMEOUT = 8.0
_SUFFIXES = {"counter": "_total", "gauge": "", "histogram": "_sum"}


def families(table: MetricTable, fleet: str) -> list[prometheus_client.Metric]:
    """If new code has redeclared a metric, the newer wins, because Prometheus refuses repeats."""
    found: dict[str, prometheus_client.Metric] = {}
    shown = set()
    for metric, series in reversed(table.items()):
        name, bounds = f"covey_{metric.name}", [*map(floatToGoString, metric.buckets), "+Inf"]
        family = found.setdefault(name, prometheus_client.Metric(name, metric.help, metric.kind))
        for values, numbers in series.items():
            labels = dict(zip(metric.labels, values, strict=True), fleet=fleet)
            if family.type != metric.kind or (key := (name, frozenset(labels.items()))) in shown:
                continue
            shown.add(key)
            if metric.kind == "histogram":
                for bound, count in zip(bounds, accumulate(numbers), strict=False):
                    family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
                family.add_sample(f"{name}_count", labels, sum(numbers[:-1]))
            family.add_sample(name + _SUFFIXES[metric.kind], labels, numbers[-1])
    return [found[name] for name in sorted(found)]


class ScrapeHandler(prometheus_client.MetricsHandler):
    timeout = _TIMEOUT

    def __init__(
        self,
        client: socket.socket,
        address: Any,
        monitor: Monitor,
        fleet: str,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._monitor, self._fleet, self._loop = monitor, fleet, loop
        self.registry = prometheus_client.CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        super().__init__(client, address, None)  # type: ignore[arg-type]

    def collect(self) -> Iterable[prometheus_client.Metric]:
        return families(self._on_loop(self._monitor.collect()), self._fleet)

    def do_GET(self) -> None:
        try:
            match urlsplit(self.path).path.strip("/").split("/"):
                case ["metrics"]:
                    super().do_GET()
                case ["healthz"]:
                    self._on_loop(asyncio.sleep(0))
                    self._answer(HTTPStatus.OK, "ok")
                case ["readyz", *target]:
                    reasons = self._on_loop(self._monitor.unready("/".join(target)))
                    status = HTTPStatus.SERVICE_UNAVAILABLE if reasons else HTTPStatus.OK
                    self._answer(status, "\n".join(reasons) or "ready")
                case _:
                    self._answer(HTTPStatus.NOT_FOUND, "Try /metrics, /healthz or /readyz.")
        except TimeoutError:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, "the launcher does not answer")

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(_TIMEOUT)

    def _answer(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
