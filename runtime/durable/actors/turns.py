"""Runs one actor's turns in order, on a working copy that is ahead of what is stored."""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from covey.protocol import ActorMismatch, Envelope, Failure, InvalidPayload, encode, key_token
from covey.protocol.guard import failure_of
from covey.protocol.limits import DEFAULT_TIMEOUT
from covey.protocol.members import DELETE_ACTOR
from covey.runtime.core.job import SUSPECT_CRASHES, Job
from covey.runtime.core.waiting import persistently
from covey.runtime.durable.actors.books import (
    ActorTimer,
    Books,
    OutboxTask,
    Outcome,
    TaskAnswer,
    read_books,
)
from covey.runtime.durable.actors.metrics import LATENESS
from covey.runtime.durable.actors.storage import StoredActor
from covey.runtime.durable.actors.surroundings import SEND, TIMER, Surroundings
from covey.runtime.durable.actors.turn import ActorTurn
from covey.runtime.durable.records import TaskOptions
from covey.runtime.durable.running import TaskJob

_NOT_READ: Any = object()
_CHUNKS_LOST = Failure(
    "OutcomeUnknown",
    "The stream's turn committed, but its chunks were lost with its replica. Read the actor.",
)


class TimerJob(Job):
    """The first attempt at a timer. Nobody waits for its outcome."""

    __slots__ = ("name", "timer")
    name: str
    timer: ActorTimer

    def succeed(self, result: bytes) -> None:
        pass

    def fail(self, failure: Failure) -> None:
        pass


class TurnQueue:
    """`changed` is called when there is something to commit, or the queue has come to a stop."""

    def __init__(self, around: Surroundings, key: str, changed: Callable[[], None]) -> None:
        self._around, self.key, self._changed = around, key, changed
        self.waiting: deque[Job] = deque()
        self.current: Job | None = None  # The job that holds the key.
        self.open = False  # Whether a turn may begin.
        self.state, self.books = b"", Books()
        # These outcomes are told once the working copy has been committed.
        self.unanswered: list[tuple[Job, Outcome]] = []
        self.dirty = self.timers_changed = self._advancing = False
        self._value = _NOT_READ  # The state, decoded and untouched by any handler.
        self._ringing: set[str] = set()

    def reset(self, stored: StoredActor) -> None:
        self.state, self.books, self._value = stored.state, read_books(stored.books), _NOT_READ
        self.dirty, self.timers_changed = False, True

    def abandon(self) -> None:
        """The working copy will never be stored, so whatever has seen it must run again."""
        self.open, self._value = False, _NOT_READ
        jobs, self.unanswered = [job for job, _ in self.unanswered], []
        if current := self.current:
            jobs.append(current)
            if current.turn is None:
                self.current = None
            self._around.executor.cancel(current)
        for job in jobs:
            job.give_back()
        self.drop_timers()

    def drop_timers(self) -> None:
        """Timers that wait for their turns are left to the actor's next owner."""
        if self._ringing:
            self.waiting = deque(job for job in self.waiting if type(job) is not TimerJob)
            self._ringing.clear()

    def ring(self, *, suspect: bool) -> None:
        """Queue the timers that are due. A `suspect`'s go to tasks, which isolate crashes."""
        around, now = self._around, self._around.now()
        for name, timer in self.books.due(now=now):
            handler = around.handlers.get(timer.method)
            if name in self._ringing:
                continue
            if suspect or not handler or not handler.on_actor or handler.at_most_once:
                self._retry_as_task(timer, TaskOptions(key=self.key))
                continue
            id, me = next(around.node.ids), around.node.me
            request = Envelope("timers", me, "request", Raw(timer.payload), now, id, timer.method)
            request.key, request.idempotency_key = self.key, _timer_id(self.key, name, timer)
            job = TimerJob(request, handler, 0.0)
            job.name, job.timer = name, timer
            self._ringing.add(name)
            self.waiting.append(job)
        self.advance()

    def advance(self) -> None:
        """Begin the next turn, if the key is free."""
        if self._advancing:
            return
        self._advancing = True
        while self.open and self.current is None and self.waiting:
            job = self.waiting.popleft()
            if job.request.crashes >= SUSPECT_CRASHES and self.unanswered:
                self.waiting.appendleft(job)  # If it crashes, the turns before it must not be lost.
                break
            if (place := job.request.place) is None:
                self._begin_stored(job)
            elif (verdict := self.books.judge(place)) == "early":
                job.give_back()
            elif verdict == "repeat":
                self._answer(job, self.books.answer_to(place))
            elif job.done:
                self.books.record(place, None, deadline=self._deadline_of(job))
            else:
                self._begin(job)
        self._advancing = False
        if self.dirty or self.current is None:
            self._changed()

    def _begin_stored(self, job: Job) -> None:
        around = self._around
        if isinstance(job, TimerJob):
            if self.books.timers.get(job.name) is job.timer:
                around.stats.observe(LATENESS, value=around.now() - job.timer.due)
                job.deadline = around.monotonic() + DEFAULT_TIMEOUT
                self._begin(job)
            else:  # An earlier turn moved it or cancelled it.
                self._ringing.discard(job.name)
                self.timers_changed = True
        elif job.done or around.draining:
            job.give_back()
        else:
            assert isinstance(job, TaskJob)
            id, submitted = _identity(job)
            if (answer := self.books.answer_to_task(id, submitted, now=around.now())) is not None:
                self._answer(job, answer)
            elif id.startswith(TIMER) and self._timer_of(id) is None:
                self._answer(job, b"null")
            else:
                self.current = job
                around.services.spawn(self._begin_task(job))

    async def _begin_task(self, job: TaskJob) -> None:
        """An answer is dropped once its task is done, so a stale attempt must not run."""
        around = self._around
        record = (await persistently(around.tasks.storage.table.read, [job.id])).get(job.id)
        if self.current is not job:
            return
        if job.done or not record or record.claim != job.record.claim:
            self.current = None
            job.give_back()
        else:
            if job.record.crashes < SUSPECT_CRASHES:  # Its time starts now that it has the key.
                job.deadline = around.monotonic() + job.time_limit
            self._begin(job)
        self.advance()

    def _begin(self, job: Job) -> None:
        around, value = self._around, self._value
        self.current, self._value = job, _NOT_READ
        if job.handler.name == DELETE_ACTOR:  # It works even on a state that no longer fits.
            value = bool(self.state)
        elif value is _NOT_READ:
            try:
                value = around.codec.load(self.key, self.state)
            except Exception as error:  # A model's own validators may raise anything.
                job.done = True
                self._cannot_load(job, failure_of(error, raised=False))
                return
        job.turn = ActorTurn(value, around.handlers, self._ended, True)
        around.executor.submit(job)

    def _cannot_load(self, job: Job, failure: Failure) -> None:
        """In a roll, the job is left to the code that wrote the state, and keeps its place."""
        is_misfit = failure.type == ActorMismatch.__name__ and not isinstance(job, TimerJob)
        if not (is_misfit and self._around.runs_elsewhere(self.books.writer)):
            self._ended(job, failure)
            return
        self.current = None
        if isinstance(job, TaskJob):
            job.give_back()
        else:
            job.fail(failure)  # Its caller tries a replica with other code.

    def _ended(self, job: Job, outcome: Outcome | None) -> None:
        """With no outcome the job was cancelled, and has changed nothing."""
        if type(outcome) is bytes:
            outcome = self._apply(job, outcome)
        if place := job.request.place:
            kept = _CHUNKS_LOST if job.handler.streams and type(outcome) is bytes else outcome
            self.books.record(place, kept, deadline=self._deadline_of(job))
        elif isinstance(job, TimerJob):
            self._ringing.discard(job.name)
            self.timers_changed = True
            if type(outcome) is not bytes and (outcome or job.cancelled_at >= job.deadline):
                first = TaskOptions()  # The attempt that has just failed counts as one of these.
                retries, delay = first.retries - 1, first.backoff
                options = TaskOptions(retries, backoff=2 * delay, delay=delay, key=self.key)
                self._retry_as_task(job.timer, options)
        elif isinstance(job, TaskJob) and type(outcome) is bytes:
            id, submitted = _identity(job)
            self.books.tasks[id] = TaskAnswer(submitted, outcome)
        if outcome is None:
            job.dropped()
        else:
            self.unanswered.append((job, outcome))
            self.dirty = True
        self.current = job.turn = None
        self.advance()

    def _apply(self, job: Job, result: bytes) -> Outcome:
        turn, books, around = job.turn, self.books, self._around
        assert isinstance(turn, ActorTurn)
        if turn.deleted:
            self.state, self.timers_changed = b"", True
            books.timers.clear()
        else:
            try:
                # Reading it back proves that it can be loaded, and gives the next turn its copy.
                data = encode(turn.state, whole=True)
                self._value, self.state = around.codec.read(data), data
            except Exception as error:
                problem = f"The actor's state cannot be stored, so nothing changed. {error}"
                return Failure(InvalidPayload.__name__, problem)
            books.writer = around.code_version
            if books.timers or turn.timers:
                self._change_timers(job, turn)
        for send in turn.sends or ():
            books.outbox[around.task_id(SEND)] = send
        return result

    def _change_timers(self, job: Job, turn: ActorTurn) -> None:
        timers = self.books.timers
        if isinstance(job, TimerJob):
            del timers[job.name]
        elif isinstance(job, TaskJob) and (name := self._timer_of(_identity(job)[0])) is not None:
            del timers[name]
        for name, (timer, relative) in (turn.timers or {}).items():
            self.timers_changed = True
            if timer:
                timer.due += self._around.now() if relative else 0.0
                timers[name] = timer
            else:
                timers.pop(name, None)

    def _retry_as_task(self, timer: ActorTimer, options: TaskOptions) -> None:
        """The timer stays in the books, so that moving or cancelling it still stops the task."""
        timer.task, self.dirty = self._around.task_id(TIMER), True
        task = OutboxTask(self._around.role, timer.method, timer.payload, options)
        self.books.outbox[timer.task] = task

    def _timer_of(self, task: str) -> str | None:
        return next((name for name, t in self.books.timers.items() if t.task == task), None)

    def _answer(self, job: Job, outcome: Outcome) -> None:
        job.done = self.dirty = True
        self.unanswered.append((job, outcome))

    def _deadline_of(self, job: Job) -> float:
        left = job.request.time_left
        return self._around.now() + (DEFAULT_TIMEOUT if left is None else left)


def _identity(job: TaskJob) -> tuple[str, float]:
    """A send's id is never used again, and a restore may store its task anew."""
    id = job.record.id or job.id
    return id, 0.0 if id.startswith((SEND, TIMER)) else job.record.submitted


def _timer_id(key: str, name: str, timer: ActorTimer) -> str:
    return f"{TIMER}{key_token(f'{key}/{name}')}-{timer.due:.6f}"
