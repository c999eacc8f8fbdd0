"""What a thread's records add up to. No I/O."""

# ruff: noqa: RUF012 (a struct copies its empty defaults)

from typing import Literal

import msgspec
from msgspec import field

from covey.workflows.log.records import (
    TOP,
    Adopted,
    Answered,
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
    Source,
    StepRecord,
    Stored,
    StoredFailure,
    StoredTask,
)
from covey.workflows.log.splice import Splice, apply_changes

Status = Literal["empty", "running"] | Ending

# A request that is sent twice is recognised while its run is among this many latest.
REMEMBERED_RUNS = 100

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

    @property
    def has_work(self) -> bool:
        return bool(self.results or self.memos or self.pauses or self.answers or self.children)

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
    def status(self) -> Status:
        if self.head:
            return "running"
        return "paused" if self.is_paused else self.ending or "empty"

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
                self.settings = queued_run.request.settings or self.settings
                for frame in self.frames.values():
                    frame.held = False
            case Ended():
                self._end(record)
                self._promote()
            case Cancelled():
                self._cancel(record)
                self._promote()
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
        )
        frame.held = step.held
        if not step.amends:
            self._drop(frame.children)
            frame.epoch, frame.children = self.checkpoints, []
            frame.results, frame.memos, frame.pauses, frame.answers = {}, {}, {}, {}
            frame.answered, frame.places = {}, {}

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
            self.ending, self.failure = ended.status, ended.failure
            if queued_run.cancelled and ended.status != "done":
                self._withdraw_pauses()

    def _cancel(self, cancelled: Cancelled) -> None:
        for run, queued_run in self.queue.items():
            queued_run.cancelled |= cancelled.run in ("", run)
        if not cancelled.run and self.is_paused:
            self._withdraw_pauses()

    def _withdraw_pauses(self) -> None:
        self.ending = "cancelled"
        for frame in self.frames.values():
            frame.held, frame.pauses = False, {}


_read_snapshot = msgspec.msgpack.Decoder(Thread).decode


def snapshot_in(batch: LogBatch) -> Thread:
    """The thread as it stood before the batch at which reading starts."""
    return _read_snapshot(batch.snapshot) if batch.has_snapshot else Thread()
