"""The stored form of a thread: batches of records, in MessagePack, with values as JSON inside.

A thread is the fold of its records. Values are stored as differences between their JSON texts,
so a thread can be read without its graph, and no reducer is ever run twice.
"""

from typing import Literal

import msgspec
from msgspec import Raw, Struct, field

from covey.protocol.errors import Escaped
from covey.protocol.splice import Splice
from covey.protocol.tracebacks import message_of
from covey.workflows.errors import WorkflowError

# Format 1 lacks `Replaced` and some fields that have defaults, so it is read as it is.
# The values of format 1 may hold keys that their types never declared, so there such a key does
# not show that a type has changed.
FORMAT = 2

# A request's `ttl` when it is the role's, which only the role's replicas know.
ROLE_TTL = 0.0

# A thread's own graph runs in the frame with this name. Each subgraph call gets another.
TOP = ""

Source = Literal["input", "loop", "update", "fork"]
Ending = Literal["done", "paused", "failed", "cancelled"]
WaitKind = Literal["sleep", "signal", "retry"]


class Stored(Struct, array_like=True):
    """Stored by position. Later formats may add fields with defaults, at the end."""


class TaskFailure(Stored):
    """The task `index` of the step that the checkpoint `epoch` planned has raised."""

    frame: str
    epoch: int
    index: int
    error: str
    traceback: str


class StoredFailure(Stored):
    type_name: str
    message: str
    tasks: list[TaskFailure] = field(default_factory=list)
    traceback: str = ""  # It is kept only if no task failed.

    @classmethod
    def of(cls, error: BaseException) -> "StoredFailure":
        """An error that already stands for another is stored as that one."""
        name, message = getattr(error, "type_name", None), getattr(error, "message", None)
        if not (isinstance(name, str) and isinstance(message, str)):
            name, message = type(error).__name__, message_of(error)
        elif isinstance(error, Escaped):  # Its own text says whose code it was.
            message = str(error)
        return cls(name, message.encode(errors="replace")[:10_000].decode(errors="ignore"))


class Sent(Stored, tag=0):
    node: str
    arg: bytes | dict[str, bytes]
    # The keys that were stored as their declared types. The empty key is the whole argument.
    typed: list[str] = field(default_factory=list)


class Recovering(Stored, tag=1):
    node: str
    failed: str
    failure: StoredFailure


StoredTask = str | Sent | Recovering


class Requested(Stored, tag=0):
    """A run joins the thread's queue. One served by a role carries all it needs to be adopted."""

    run: str
    driver: str
    ttl: float | None = None
    role: str = ""
    owner: str = ""
    input: bytes = b""
    settings: bytes = b""
    replaces_pause: bool = False
    at: float = 0.0  # For an answer, the saver's time when it came, which decides if it was late.

    @property
    def resumes(self) -> bool:
        """Whether a served run goes on with the thread's work, and is not a new input."""
        return self.input == b"null" or self.input.startswith(b'{"__covey__"')


class Adopted(Stored, tag=1):
    """A replica takes a served run. From here on, a lower fencing `token` is refused."""

    run: str
    driver: str
    token: int = 0
    takeover: bool = True  # It is False for a run's first driver.


class Began(Stored, tag=2):
    """The run's input has been accepted. It lifts any breakpoint."""

    run: str
    fields: list[str]


class Ended(Stored, tag=3):
    run: str
    status: Ending
    failure: StoredFailure | None = None


class Cancelled(Stored, tag=4):
    """A request to stop one run, or with no name every run and pause of the thread."""

    run: str = ""


class Deleted(Stored, tag=5):
    """The thread starts again from nothing."""


class StepRecord(Stored, tag=6):
    """A checkpoint. One that `amends` edits the values and keeps the step's unfinished work."""

    frame: str
    source: Source
    step: int
    changes: dict[str, Splice]
    next: list[StoredTask]
    waiting: dict[str, list[str]]
    nodes: list[str]
    duration: float = 0.0
    held: bool = False
    amends: bool = False
    parent: int = 0
    metadata: bytes = b""  # of the run's config, as JSON


class ResultRecord(Stored, tag=7):
    """One task of the current step has finished. A splice is against the field's value."""

    frame: str
    index: int
    node: str
    updates: list[dict[str, bytes | Splice]]
    goto: list[StoredTask]
    duration: float
    failed: bool


class Memo(Stored, tag=8):
    """A durable call inside a node has finished."""

    frame: str
    key: str
    value: bytes


class Paused(Stored, tag=9):
    frame: str
    index: int
    node: str
    id: str
    value: bytes
    choices: bytes = b"null"
    place: str = ""  # Which of its node's questions it is, by order. It is the `id` if empty.
    until: float | None = None  # When it times out, by the saver's clock.
    schema: bytes = b"null"  # The answer's JSON Schema, unless there are `choices`.


class Answered(Stored, tag=10):
    frame: str
    id: str
    value: bytes


class Emitted(Stored, tag=11):
    frame: str
    node: str
    attempt: int
    mode: str
    data: bytes


class Replaced(Stored, tag=12):
    """New input has taken the place of the pauses with these ids, or of a breakpoint."""

    ids: list[str]


class Waited(Stored, tag=20):
    """A node waits until a time by the saver's clock, or for the signal `name`, or for either."""

    frame: str
    index: int
    node: str
    id: str
    kind: WaitKind
    name: str
    until: float | None = None


class TimedOut(Stored, tag=21):
    """The deadline of a wait or a pause has passed. It counts only if that is still open."""

    frame: str
    id: str


class Signalled(Stored, tag=22):
    name: str
    value: bytes
    key: str  # An idempotency key, or empty.
    at: float  # By the saver's clock.


class Suspended(Stored, tag=23):
    """All that is left of the run's step waits, so none of its code is running."""

    run: str


class Woke(Stored, tag=24):
    run: str


class BackedOff(Stored, tag=25):
    """An attempt at a node or a durable call failed, and the next is due at `until`."""

    frame: str
    key: str
    attempt: int
    until: float


Record = (
    Requested
    | Adopted
    | Began
    | Ended
    | Cancelled
    | Deleted
    | StepRecord
    | ResultRecord
    | Memo
    | Paused
    | Answered
    | Emitted
    | Replaced
    | Waited
    | TimedOut
    | Signalled
    | Suspended
    | Woke
    | BackedOff
)


class LogBatch(Stored):
    """One append. Reading can start at revision `base`, or here if there is a `snapshot`."""

    format: int
    time: float
    base: int
    records: list[Record]
    snapshot: Raw = field(default_factory=lambda: Raw(b"\xc0"))  # of the thread before `records`

    @property
    def has_snapshot(self) -> bool:
        return len(self.snapshot) > 1


class _Versioned(Stored):
    format: int


pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(LogBatch).decode
_version = msgspec.msgpack.Decoder(_Versioned).decode


def unpack(data: bytes) -> LogBatch:
    if (version := _version(data).format) > FORMAT:
        raise WorkflowError(
            f"This thread is stored in format {version}; this covey reads {FORMAT}. Upgrade covey."
        )
    return _unpack(data)
