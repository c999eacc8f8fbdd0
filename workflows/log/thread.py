"""What a thread's records add up to. No I/O."""

# ruff: noqa: RUF012 (a struct copies its empty defaults)

from typing import Literal

import msgspec
from msgspec import field

from covey.protocol.splice import Splice, apply_changes
from covey.workflows.errors import InvalidAnswer
from covey.workflows.log.records import (
    TOP,
    Adopted,
    Answered,
    BackedOff,
    Began,
    Cancelled,
    Deleted,
    Emitted,
    Ended,
    Ending,
    LogBatch,
    Memo,
    Paused,
    Record,
    Replaced,
    Requested,
    ResultRecord,
    Signalled,
    Source,
    StepRecord,
    Stored,
    StoredFailure,
    StoredTask,
    Suspended,
    TaskFailure,
    TimedOut,
    Waited,
    Woke,
)

Status = Literal["empty", "running", "waiting"] | Ending
# A thread with one of these has work left, so it never expires.
UNFINISHED = ("running", "waiting", "paused")

# A request that is sent twice is recognised while its run is among this many latest.
REMEMBERED_RUNS = 100

# A thread buffers this many signals, and remembers twice as many idempotency keys.
MAX_SIGNALS = 1000

# Frames are named by the calls that lead to them. No node name is mistaken for a separator,
# because `call_name` replaces it.
_SEPARATOR = "|"


def call_name(frame: str, node: str, index: int, call: str) -> str:
    return f"{frame}{_SEPARATOR}{node.replace(_SEPARATOR, '_')}:{index}-{call}"


def call_index(frame: str, index: int) -> int:
    """Which task of the top graph a task of `frame` runs inside."""
    return int(path_of(frame)[0].rpartition(":")[2].partition("-")[0]) if frame else index


def path_of(frame: str) -> tuple[str, ...]:
    return tuple(frame.split(_SEPARATOR)[1:])


class Checkpoint(Stored):
    id: int = 0
    parent: int = 0
    source: Source = "input"
    step: int = -1
    time: float = 0.0
    duration: float = 0.0
    nodes: list[str] = []
    run: str = ""
    next: list[StoredTask] = []
    waiting: dict[str, list[str]] = {}
    metadata: bytes = b""


class Frame(Stored):
    """Where one graph stands: its latest checkpoint, and the work done since."""

    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    values: dict[str, bytearray] = {}
    epoch: int = 0  # the checkpoint that planned this step; amendments leave it alone
    held: bool = False
    results: dict[int, ResultRecord] = {}
    memos: dict[str, bytes] = {}
    pauses: dict[str, Paused] = {}
    answers: dict[str, bytes] = {}
    children: list[str] = []
    answered: dict[str, Paused] = {}  # the question behind each answer
    places: dict[str, str] = {}  # the id of the latest question at each place
    lenient: bool = False  # The thread began in format 1, so keys that its types lack are ignored.
    waits: dict[str, Waited] = {}  # Those that are open. A signal's value goes in `answers`.
    deadlines: dict[str, float] = {}  # of the step's waits and pauses, as they were first set
    timed_out: set[str] = set()
    retries: dict[str, BackedOff] = {}

    @property
    def has_work(self) -> bool:
        work = self.results or self.memos or self.pauses or self.answers or self.children
        return bool(work or self.deadlines)

    def expand(self, key: str, write: bytes | Splice) -> bytes:
        if isinstance(write, bytes):
            return write
        value = bytearray(self.values[key])
        write.apply(value)
        return bytes(value)


class QueuedRun(Stored):
    """A run's place in the queue."""

    request: Requested
    driver: str
    since: int  # the revision that holds the request
    waited: bool
    begun: bool = False
    cancelled: bool = False
    adoptions: int = 0  # takeovers since it last stored any work
    claimed: bool = False  # whether any replica has taken it


class Thread(Stored):
    salt: str = ""  # keeps keys apart from those of a deleted thread with the same id
    role: str = ""
    owner: str = ""
    settings: bytes = b""  # of the latest served run
    ttl: float | None = None
    created: float = 0.0
    updated: float = 0.0
    fields: list[str] = []
    checkpoints: int = 0
    frames: dict[str, Frame] = field(default_factory=lambda: {TOP: Frame()})
    queue: dict[str, QueuedRun] = {}
    finished: dict[str, int] = {}  # run: the revision that holds its request
    ending: Ending | None = None
    failure: StoredFailure | None = None
    fence: int = 0  # the highest fencing token that has taken a run
    signals: list[Signalled] = []  # Those that no wait has used, oldest first.
    signal_keys: dict[str, None] = {}
    suspended: bool = False
    woken: bool = False  # A signal has ended a wait, and its node has yet to run again.
    beginnings: int = 0  # How many runs have begun.

    @property
    def top(self) -> Frame:
        return self.frames[TOP]

    @property
    def head(self) -> QueuedRun | None:
        """The run that is under way or due. There is none if all wait behind a pause."""
        first = next(iter(self.queue.values()), None)
        return None if first is None or self._is_held(first) else first

    def _is_held(self, queued_run: QueuedRun) -> bool:
        """New input to a role waits behind an open pause, so that it discards no question."""
        request = queued_run.request
        if queued_run.begun or queued_run.cancelled or not request.role:
            return False
        return self.is_paused and not (request.replaces_pause or request.resumes)

    def _promote(self) -> None:
        """Let the first run that need not wait, such as an answer, overtake those that must."""
        if self.queue and not self.head:
            for run, queued_run in self.queue.items():
                if not self._is_held(queued_run):
                    self.queue = {run: queued_run} | self.queue
                    return

    @property
    def pauses(self) -> list[Paused]:
        pauses = [pause for frame in self.frames.values() for pause in frame.pauses.values()]
        return sorted(pauses, key=lambda pause: (pause.frame, pause.index))

    @property
    def is_paused(self) -> bool:
        return any(frame.held or frame.pauses for frame in self.frames.values())

    @property
    def waits(self) -> list[Waited]:
        return [wait for frame in self.frames.values() for wait in frame.waits.values()]

    def _timed(self) -> list[tuple[float, Waited | Paused]]:
        both: list[Waited | Paused] = [*self.waits, *self.pauses]
        return [(wait.until, wait) for wait in both if wait.until is not None]

    @property
    def deadline(self) -> float | None:
        """The soonest of its open waits and pauses."""
        return min((until for until, _ in self._timed()), default=None)

    def overdue(self, now: float) -> list[TimedOut]:
        return [TimedOut(wait.frame, wait.id) for until, wait in self._timed() if until <= now]

    def is_due(self, now: float) -> bool:
        """Whether a node that waited or paused can go on."""
        return self.woken or bool(self.overdue(now))

    @property
    def waking_run(self) -> str:
        """The id of the run that a role starts when a paused thread is due."""
        return f"wake-{self.beginnings}"

    def alarm(self, now: float) -> float | None:
        """When the role of a thread that waits or is paused must look at it."""
        # If the waking run could not even begin, another would fail in the same way.
        if not self.role or (self.is_paused and self.waking_run in self.finished):
            return None
        return now if self.woken else self.deadline

    def wait_ended_by(self, signal: Signalled) -> Waited | None:
        """A signal that comes after a deadline is kept for a later wait."""
        for wait in self.waits:
            in_time = wait.until is None or signal.at <= wait.until
            if wait.name == signal.name and in_time:
                return wait
        return None

    @property
    def status(self) -> Status:
        if head := self.head:
            return "waiting" if self.suspended and not (self.woken or head.cancelled) else "running"
        return "paused" if self.is_paused else self.ending or "empty"

    def is_unfinished(self, task: TaskFailure) -> bool:
        frame = self.frames.get(task.frame)
        return frame is not None and frame.epoch == task.epoch and task.index not in frame.results

    def knows(self, run: str) -> bool:
        return run in self.queue or run in self.finished

    def apply(self, record: Record, *, revision: int, time: float) -> None:
        self.updated = time
        match record:
            case ResultRecord():
                frame = self.frames[record.frame]
                frame.results[record.index] = record
                for update in record.updates:
                    for key, write in update.items():
                        update[key] = frame.expand(key, write)
                if frame.pauses:  # a rerun need not ask again, once the state has been edited
                    frame.pauses = {
                        k: p for k, p in frame.pauses.items() if p.index != record.index
                    }
                if frame.waits:
                    frame.waits = {k: w for k, w in frame.waits.items() if w.index != record.index}
                self._progress()
            case StepRecord():
                self._step(record, time)
                self._progress()
            case Memo():
                self.frames[record.frame].memos[record.key] = record.value
                self._progress()
            case Emitted() | Replaced():
                pass
            case Paused():
                self._pause(record)
            case Answered():
                frame = self.frames[record.frame]
                frame.answers[record.id] = record.value
                if pause := frame.pauses.pop(record.id, None):
                    frame.answered[record.id] = pause
            case Requested():
                self._request(record, revision, time)
                self._promote()
            case Adopted():
                queued_run = self.queue[record.run]
                queued_run.driver, queued_run.claimed = record.driver, True
                queued_run.adoptions += record.takeover
                self.fence = max(self.fence, record.token)
            case Began():
                queued_run = self.queue[record.run]
                if queued_run is not self.head:  # In format 1, input did not wait behind a pause.
                    self.queue = {record.run: queued_run} | self.queue
                queued_run.begun, self.fields = True, record.fields
                self.beginnings, self.woken = self.beginnings + 1, False
                self.settings = queued_run.request.settings or self.settings
                for frame in self.frames.values():
                    frame.held = False
            case Ended():
                self._end(record)
                self._promote()
            case Cancelled():
                self._cancel(record)
                self._promote()
            case Waited():
                self._wait(record)
            case Signalled():
                self._signal(record)
            case TimedOut():
                frame = self.frames[record.frame]
                if frame.waits.pop(record.id, None) or frame.pauses.pop(record.id, None):
                    frame.timed_out.add(record.id)
            case Suspended():
                # Whoever wakes the run takes it from nobody.
                self.suspended, self.queue[record.run].claimed = True, False
            case Woke():
                self.suspended = self.woken = False
            case BackedOff():
                self.frames[record.frame].retries[record.key] = record
            case Deleted():
                for name, value in msgspec.structs.asdict(Thread()).items():
                    setattr(self, name, value)

    def _pause(self, pause: Paused) -> None:
        """A question takes the place of another that its node asked at the same point before."""
        frame, place = self.frames[pause.frame], pause.place or pause.id
        earlier = frame.pauses.get(frame.places.get(place, place))
        if earlier and (earlier.place or earlier.id) == place:
            del frame.pauses[earlier.id]
        frame.pauses[pause.id], frame.places[place] = pause, pause.id
        frame.answers.pop(pause.id, None)
        if pause.until is not None:
            pause.until = frame.deadlines.setdefault(pause.id, pause.until)

    def _wait(self, wait: Waited) -> None:
        frame = self.frames[wait.frame]
        if wait.id in frame.answers:  # Its signal came while the node was unwinding.
            return
        if wait.until is not None:
            wait.until = frame.deadlines.setdefault(wait.id, wait.until)
        frame.waits[wait.id] = wait
        for position, signal in enumerate(self.signals):
            if signal.name == wait.name:
                self._end_wait(wait, self.signals.pop(position))
                return

    def _signal(self, signal: Signalled) -> None:
        if not self.salt or signal.key in self.signal_keys:
            return
        if signal.key:
            self.signal_keys[signal.key] = None
            if len(self.signal_keys) > 2 * MAX_SIGNALS:
                del self.signal_keys[next(iter(self.signal_keys))]
        if wait := self.wait_ended_by(signal):
            self._end_wait(wait, signal)
        else:
            self.signals.append(signal)

    def _end_wait(self, wait: Waited, signal: Signalled) -> None:
        frame = self.frames[wait.frame]
        frame.answers[wait.id], self.woken = signal.value, True
        del frame.waits[wait.id]

    def _withdraw_waits(self) -> None:
        """Their deadlines are kept for a resume, but no signal is spent on a run that is over."""
        self.woken = False
        for frame in self.frames.values():
            frame.waits, frame.retries = {}, {}

    def _progress(self) -> None:
        for queued_run in self.queue.values():
            queued_run.adoptions = 0
            break

    def _step(self, step: StepRecord, time: float) -> None:
        if (frame := self.frames.get(step.frame)) is None:
            frame = self.frames[step.frame] = Frame()
            self.frames[step.frame.rpartition(_SEPARATOR)[0]].children.append(step.frame)
        apply_changes(frame.values, step.changes)
        self.checkpoints += 1
        frame.checkpoint = Checkpoint(
            self.checkpoints,
            step.parent or frame.checkpoint.id,
            step.source,
            step.step,
            time,
            step.duration,
            step.nodes,
            next(iter(self.queue), ""),
            step.next,
            step.waiting,
            step.metadata,
        )
        frame.held = step.held
        if not step.amends:
            self._drop(frame.children)
            frame.epoch, frame.children = self.checkpoints, []
            frame.results, frame.memos, frame.pauses, frame.answers = {}, {}, {}, {}
            frame.answered, frame.places = {}, {}
            if frame.deadlines or frame.waits or frame.retries:
                frame.waits, frame.deadlines, frame.timed_out, frame.retries = {}, {}, set(), {}
            self.woken = self.woken and step.frame != TOP

    def _drop(self, names: list[str]) -> None:
        for name in names:
            self._drop(self.frames.pop(name).children)

    def _request(self, request: Requested, revision: int, time: float) -> None:
        if self.knows(request.run):
            return
        if not self.salt:
            self.salt, self.owner, self.created = request.driver, request.owner, time
        self.role, self.ttl = self.role or request.role, request.ttl
        self.queue[request.run] = QueuedRun(request, request.driver, revision, bool(self.head))

    def _end(self, ended: Ended) -> None:
        if (queued_run := self.queue.pop(ended.run, None)) is None:
            return
        self.finished[ended.run] = queued_run.since
        if len(self.finished) > REMEMBERED_RUNS:
            del self.finished[next(iter(self.finished))]
        # A run whose input was refused leaves the thread as it found it.
        if queued_run.begun:
            self.ending, self.failure, self.suspended = ended.status, ended.failure, False
            if ended.status in ("failed", "cancelled"):
                self._withdraw_waits()
            if queued_run.cancelled and ended.status != "done":
                self._withdraw_pauses()
        # Why a thread cannot go on matters more than why it stopped. A bad answer is neither.
        elif (
            queued_run.request.resumes
            and ended.failure
            and ended.failure.type_name != InvalidAnswer.__name__
        ):
            self.failure = ended.failure

    def _cancel(self, cancelled: Cancelled) -> None:
        for run, queued_run in self.queue.items():
            queued_run.cancelled |= cancelled.run in ("", run)
        if (head := self.head) and head.begun and head.cancelled:
            self._withdraw_waits()
        if not cancelled.run and self.is_paused:
            self._withdraw_pauses()

    def _withdraw_pauses(self) -> None:
        self.ending = "cancelled"
        self._withdraw_waits()
        for frame in self.frames.values():
            frame.held, frame.pauses = False, {}


_read_snapshot = msgspec.msgpack.Decoder(Thread).decode


def snapshot_in(batch: LogBatch) -> Thread:
    """The thread as it stood before the batch at which reading starts."""
    return _read_snapshot(batch.snapshot) if batch.has_snapshot else Thread()
