"""A worker's own metrics. The heartbeat's thread serves them, even if the main loop is blocked."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from covey.protocol import Failure
from covey.runtime.core.job import Job
from covey.runtime.core.services import log
from covey.runtime.core.timers import Alarm
from covey.runtime.durable.keyed_records import ACTORS
from covey.runtime.durable.turns import WorkTurn
from covey.runtime.membership.node import Node
from covey.runtime.observability import metrics, readings
from covey.runtime.observability.inspection import Inspector
from covey.runtime.observability.logs import about
from covey.runtime.observability.tail import Taps
from covey.runtime.worker.executor import Executor

# A lag shows for this long, so that a scrape every 15 s misses none.
LAG_SHOWS_FOR = 15.0
_WATCHED_FOR = 120.0
_FAILURES_EVERY = 10.0
_LONGEST_MESSAGE = 500


class Vitals:
    def __init__(self, node: Node, executor: Executor) -> None:
        self._node, self._executor = node, executor
        self._monotonic = node.services.clock.monotonic
        self._lags: deque[tuple[float, float]] = deque(maxlen=64)
        self._probed_at = math.inf
        self._read_at = -math.inf
        inspector = Inspector(executor)
        self.commands: dict[str, Callable[[Any], Any]] = {
            "stats": lambda _: readings.read(node),
            "inspect": lambda _: inspector.inspect(now=self._monotonic()),
        }
        node.stats.on_read(self._set_gauges)
        node.commands.register("tap", Taps(node).open)
        self._failures = FailureLog(node)
        executor.on_failure(self._failures.note)

    def close(self, launcher: str) -> None:
        self._failures.flush()
        readings.push(self._node, launcher, readings.read(self._node))

    def beat(self, now: float) -> None:
        """Measure the main loop's lag. This is done seldom while it is idle and not scraped."""
        wanted = self._executor.running or now - self._read_at < _WATCHED_FOR
        due = not self._lags or now - self._lags[-1][0] > LAG_SHOWS_FOR
        if (wanted or due) and self._probed_at == math.inf:
            self._probed_at = now
            self._node.services.loop.call_soon_threadsafe(self._turned)

    def blocked_for(self, now: float) -> float:
        return max(0, now - self._probed_at)

    def _turned(self) -> None:
        now = self._monotonic()
        self._lags.append((now, now - self._probed_at))
        self._probed_at = math.inf

    def _set_gauges(self) -> None:
        stats, executor = self._node.stats, self._executor
        self._read_at = now = self._monotonic()
        running = executor.running.copy()
        lags = [lag for at, lag in self._lags.copy() if now - at < LAG_SHOWS_FOR]
        stats.set(metrics.LOOP_LAG, to=max([self.blocked_for(now), *lags]))
        stats.set(metrics.RUNNING, to=len(running))
        stats.set(metrics.QUEUED, to=len(executor.queued))
        stats.set(metrics.SLOTS, to=executor.concurrency)
        stats.set(metrics.SLOTS_USED, to=executor.used)
        # A run may rightly last for hours, as may a loaded actor and a handler that only waits for
        # a run. So runs are judged by their progress, and those others not at all.
        began = [
            j.began or now for j in running if not (isinstance(j, WorkTurn) or j.handler.passive)
        ]
        turns = [j for j in running if isinstance(j, WorkTurn) and j.began]
        moved = [
            max(t.began, t.progressed_at) for t in turns if not t.address.kind.startswith(ACTORS)
        ]
        stats.set(metrics.RUNNING_AGE, to=now - min(began, default=now))
        stats.set(metrics.RUN_STALL, to=now - min(moved, default=now))


class FailureLog:
    """A method's first failure is logged and stored at once, and later ones in batches."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._unreported: dict[str, tuple[int, Job, Failure]] = {}
        self._alarm = Alarm(node.services, lambda now: self.flush())

    def note(self, job: Job, failure: Failure) -> None:
        method = job.handler.name
        if earlier := self._unreported.get(method):
            self._unreported[method] = earlier[0] + 1, job, failure
        else:
            self._report(1, job, failure)

    def flush(self) -> None:
        unreported, self._unreported = self._unreported, {}
        for count, job, failure in unreported.values():
            if count:
                self._report(count, job, failure)

    def _report(self, count: int, job: Job, failure: Failure) -> None:
        method, error = job.handler.name, f"{failure.type}: {failure.message}"[:_LONGEST_MESSAGE]
        self._unreported[method] = 0, job, failure
        self._alarm.set(self._node.services.clock.monotonic() + _FAILURES_EVERY)
        times = f" {count} times, last with" if count > 1 else ""
        log.warning(
            "%s failed%s: %s", method, times, failure.traceback.rstrip() or error, extra=about(job)
        )
        self._node.events.emit(
            "failed", member=self._node.me, count=count, error=error, **about(job)
        )
