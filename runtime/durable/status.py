"""What users are shown of tasks and queues."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, cast, get_args

from msgspec import Struct

from covey.protocol import ConfigError, suggest
from covey.runtime.durable.records import TaskAttempt, WorkRecord
from covey.runtime.membership.view import View

State = Literal["queued", "delayed", "running", "done", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
SETTLED: tuple[State, ...] = ("done", "cancelled")


class TaskStatus(Struct, frozen=True):
    """A dead letter's state is "failed". Times are Unix times by the server's clock."""

    id: str
    role: str
    method: str
    state: State
    attempts: int  # including one that is running
    member: str  # who runs it, or last did
    submitted: float
    due: float | None
    finished: float | None
    error: str  # of the last attempt
    history: tuple[TaskAttempt, ...]
    priority: int = 0
    tenant: str = ""


class QueueStatus(Struct):
    """How much work one method of a role has in each state."""

    role: str
    method: str
    workers: int  # ready replicas that have the method
    paused: bool
    queued: int = 0
    delayed: int = 0
    running: int = 0
    failed: int = 0
    oldest_age: float = 0.0  # how long the first queued task has been ready
    tenants: int = 0  # how many have work that is queued or, for tasks, running
    waiting: int = 0  # runs that rest until a time or a signal
    loaded: int = 0  # actors that are in a replica's memory


def state_of(record: WorkRecord, view: View, *, now: float) -> State:
    if record.claim and record.claim.is_lost(view, now=now):
        return "queued"
    return "delayed" if record.state == "queued" and record.due > now else cast(State, record.state)


def status_of(key: str, record: WorkRecord, view: View, *, now: float) -> TaskStatus:
    last = record.history[-1] if record.history else None
    runner = record.claim or last
    return TaskStatus(
        record.id or key,
        record.role,
        record.method,
        state_of(record, view, now=now),
        record.attempts + bool(record.claim),
        runner.member if runner else "",
        record.submitted,
        record.due or None,
        record.finished or None,
        _error_of(record),
        record.history,
        record.options.priority,
        record.options.tenant,
    )


def _error_of(record: WorkRecord) -> str:
    failure = record.history[-1].failure if record.history else None
    return f"{failure.type}: {failure.message}" if failure else ""


@dataclass(frozen=True, kw_only=True)
class Filter:
    """`error` is text to find in the last error, in any case. Ages are seconds since submission."""

    ids: Collection[str] | None = None
    prefix: str | None = None
    role: str | None = None
    method: str | None = None
    state: State | None = None
    tenant: str | None = None
    error: str | None = None
    older_than: float | None = None
    newer_than: float | None = None

    def __post_init__(self) -> None:
        if self.state is not None and self.state not in STATES:
            raise ConfigError(f"No task is {self.state!r}. {suggest(self.state, STATES)}")

    @cached_property
    def _id_set(self) -> frozenset[str]:
        return frozenset(self.ids or ())

    def admits(self, key: str, record: WorkRecord, view: View, *, now: float) -> bool:
        id, age = record.id or key, now - record.submitted
        return (
            id.startswith(self.prefix or "")
            and (self.ids is None or id in self._id_set)
            and self.role in (None, record.role)
            and self.method in (None, record.method)
            and self.tenant in (None, record.options.tenant)
            and (self.state is None or self.state == state_of(record, view, now=now))
            and (self.error is None or self.error.casefold() in _error_of(record).casefold())
            and (self.older_than is None or age > self.older_than)
            and (self.newer_than is None or age < self.newer_than)
        )


@dataclass
class QueueCounter:
    """Counts open tasks and dead letters. It is told only of the pages that have changed."""

    revision: int = 0
    # By page: how many records are alike in all that the counts depend on.
    _pages: dict[str, tuple[tuple[WorkRecord, int], ...]] = field(default_factory=dict)

    def note(self, page: str, revision: int, records: list[WorkRecord]) -> None:
        alike = Counter(
            (r.role, r.method, r.state, r.due or r.submitted, r.claim, r.finished)
            for r in records
            if r.state not in SETTLED
        )
        self.revision = revision
        self._pages.pop(page, None)
        if alike:
            self._pages[page] = tuple(
                (
                    WorkRecord(
                        role, method, b"", 0, state=state, due=due, claim=claim, finished=end
                    ),
                    n,
                )
                for (role, method, state, due, claim, end), n in alike.items()
            )

    def queues(self, view: View, *, now: float) -> list[QueueStatus]:
        queues = {}
        for role, methods in sorted(view.tasks.queues.items()):
            ready = [member for member in view.roles.get(role, ()) if member.state == "ready"]
            for method in methods:
                workers = sum(member.offers(method) for member in ready)
                queues[role, method] = QueueStatus(role, method, workers, role in view.tasks.paused)
        for page, kinds in list(self._pages.items()):
            kept = [(r, n) for r, n in kinds if not 0 < r.finished < now - view.tasks.keep]
            if not kept:
                del self._pages[page]
            for record, count in kept:
                if queue := queues.get((record.role, record.method)):
                    state = state_of(record, view, now=now)
                    setattr(queue, state, getattr(queue, state) + count)
                    if state == "queued":
                        queue.oldest_age = max(queue.oldest_age, now - record.due)
        return list(queues.values())


@dataclass
class SettledCounter:
    """Counts done and cancelled tasks, as `QueueCounter` does the rest.

    It holds a number for each task that is kept, so only a process that is asked fills one.
    """

    revision: int = 0
    # For each role and state, by page: when its tasks finished, in order.
    _finished: dict[tuple[str, str], dict[str, "array[float]"]] = field(default_factory=dict)

    def note(self, page: str, revision: int, records: list[WorkRecord]) -> None:
        self.revision = revision
        for pages in self._finished.values():
            pages.pop(page, None)
        alike = defaultdict[tuple[str, str], list[float]](list)
        for record in records:
            if record.state in SETTLED:
                alike[record.role, record.state].append(record.finished)
        for kind, times in alike.items():
            self._finished.setdefault(kind, {})[page] = array("d", sorted(times))

    def counts(self, *, expired_before: float) -> dict[tuple[str, str], int]:
        """How many each role has in each state."""
        for pages in self._finished.values():
            for page in [page for page, times in pages.items() if times[0] < expired_before]:
                del pages[page][: bisect_left(pages[page], expired_before)]
                if not pages[page]:
                    del pages[page]
        return {kind: sum(map(len, pages.values())) for kind, pages in self._finished.items()}
