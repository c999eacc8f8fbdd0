"""The record of a piece of durable work, and every change that it can go through. No I/O.

A record's `turn` grows whenever the task goes to the back of its queue. A ticket names the turn
that it stands for, and is stored before the record reaches that turn, so that no task ever waits
without a ticket.

A record's key is its task's id. But unrelated ids would each need a page, so tasks that are stored
together under such ids get neighbouring keys, and each id holds only an alias of its key.
"""

import contextlib
import hashlib
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from covey.protocol import (
    ConfigError,
    CoveyError,
    CrashLimit,
    Failure,
    InvalidPayload,
    OutcomeUnknown,
)
from covey.protocol.limits import DEFAULT_TIMEOUT, MAX_KEY
from covey.protocol.marks import without_zones
from covey.protocol.members import TURN
from covey.protocol.names import check_unicode
from covey.runtime.calls.ordering import check_key
from covey.runtime.core.durations import backoff
from covey.runtime.core.job import MOST_CRASHES, SUSPECT_CRASHES
from covey.runtime.durable.errors import TaskCancelled
from covey.runtime.durable.leases import Holder
from covey.runtime.membership.view import View

# Ids that end in neighbouring numbers share a page, and so share their writes.
PAGE = 32
LONGEST_WAIT = 10 * 365 * 86_400
LONGEST_BACKOFF = 600.0
KEPT_ATTEMPTS = 20
_LONGEST_MESSAGE, _LONGEST_TRACEBACK = 1000, 4000
# No view stays this far behind, so an owner that it still lacks belongs to an earlier bus.
_VIEW_LAG = 30.0


# Only keyed work is "paused", "waiting" or "erased".
RecordState = Literal[
    "queued", "running", "done", "failed", "cancelled", "paused", "waiting", "erased"
]


Priority = Annotated[int, Meta(ge=-1000, le=1000)]
Tenant = Annotated[str, Meta(max_length=256)]


class OptionsGiven(TypedDict, total=False):
    retries: int  # further attempts after an exception, a timeout or a crash
    backoff: float  # seconds before the first retry, doubling after each
    timeout: float  # seconds for each attempt
    delay: float  # seconds before the first attempt
    priority: int  # higher goes first
    key: str | None  # the actor that it is a turn of
    tenant: str  # whose work it is, for fair shares and caps
    cells: bool  # the payload is a row of text, to be read as the handler's annotation says


class TaskOptions(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    retries: Annotated[int, Meta(ge=0, le=1_000_000)] = 3
    backoff: Annotated[float, Meta(ge=0, le=LONGEST_WAIT)] = 1.0
    timeout: Annotated[float, Meta(gt=0, le=LONGEST_WAIT)] = DEFAULT_TIMEOUT
    delay: Annotated[float, Meta(ge=0, le=LONGEST_WAIT)] = 0.0
    cells: bool = False
    priority: Priority = 0
    tenant: Tenant = ""
    key: Annotated[str, Meta(max_length=MAX_KEY)] | None = None

    @classmethod
    def of(cls, given: OptionsGiven) -> "TaskOptions":
        try:
            options = msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"An option is wrong: {error}. `retries` is a count, and `backoff`, "
                "`timeout` and `delay` are seconds. `priority` is a whole number from -1,000 to "
                "1,000, `tenant` is text of up to 256 characters, and `key` of up to 1,024."
            ) from None
        if options.tenant:
            check_unicode(options.tenant, "a tenant")
        if options.key:
            check_key(options.key)
        return options


class Blob(Struct, frozen=True, gc=False):
    """Where a value that is too large for a page is kept."""

    key: str
    revision: int
    size: int


class Lease(Struct, frozen=True, array_like=True, gc=False):
    member: str
    incarnation: str
    view: int  # a view this recent knows the incarnation
    token: str
    at: float
    at_most_once: bool

    def is_lost(self, view: View, *, now: float) -> bool:
        owner = view.members.get(self.member)
        unknown = not owner or owner.incarnation != self.incarnation
        holder = Holder(self.member, self.incarnation, self.view)
        return holder.is_lost_in(view) or (unknown and now - self.at > _VIEW_LAG)


class TaskAttempt(Struct, frozen=True, omit_defaults=True, gc=False):
    member: str
    started: float
    ended: float
    failure: Failure | None = None
    crashed: bool = False


class WorkRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """Times are by the server's clock."""

    role: str
    method: str
    digest: bytes
    submitted: float
    payload: bytes | Blob = b""
    options: TaskOptions = TaskOptions()
    trace: str = ""
    state: RecordState = "queued"
    turn: int = 1
    due: float = 0.0
    claim: Lease | None = None
    begun: bool = False  # written only for suspects, which may wait a long time for their slots
    attempts: int = 0  # those that have ended
    # Since it was submitted, or last retried by hand.
    failures: int = 0
    crashes: int = 0
    history: tuple[TaskAttempt, ...] = ()
    result: bytes | Blob = b""
    finished: float = 0.0
    id: str = ""  # if that is not its key
    alias_of: str = ""  # a key; an alias has nothing else
    after: str = ""  # the key of the task that it follows on its actor
    # The rest are for keyed work. Its `finished` is when it came to rest.
    owner: str = ""
    token: int = 0  # A fencing token, which grows with each lease.
    woken: bool = False  # Input came while it was leased.
    interrupted: bool = False  # Its last turn was lost, or was handed over.
    alarm: float = 0.0
    listed: str = ""  # The key of its index entry.

    @property
    def keyed(self) -> bool:
        return self.method.startswith(TURN)

    def suspicion(self, *, more: int = 0) -> int:
        """The deaths that it answers for, after any `more`. A suspect's last attempt is alone."""
        crashes = self.crashes + more
        is_last = crashes >= SUSPECT_CRASHES and self.failures + more >= self.options.retries
        return max(crashes, MOST_CRASHES - 1) if is_last else crashes

    def error(self, key: str) -> CoveyError:
        """Why a finished task has no result."""
        id = self.id or key
        if self.state == "cancelled":
            return TaskCancelled(id)
        last = self.history[-1]
        assert last.failure
        if last.crashed and last.failure.type != OutcomeUnknown.__name__:
            return CrashLimit(f"The task {id!r}", [a.member for a in self.history if a.crashed])
        return last.failure.error(last.member)


def alias(key: str) -> WorkRecord:
    return WorkRecord("", "", b"", 0, alias_of=key)


def claimed(record: WorkRecord, claim: Lease, view: View) -> WorkRecord:
    """A ready task under a new claim, unless the loss of its last owner has finished it."""
    if lost := record.claim:
        owner = view.members.get(lost.member)
        known = owner if owner and owner.incarnation == lost.incarnation else None
        was_waiting = record.crashes >= SUSPECT_CRASHES and not record.begun
        if was_waiting or (known and known.state == "stopped"):
            record = released(record, begun=not was_waiting, now=claim.at)
        else:
            record = _crashed(record, known.cause if known else "", now=claim.at)
    if record.keyed:
        # The time keeps tokens growing even if the record is erased and made again.
        token, interrupted = (
            max(record.token + 1, int(claim.at * 1000)),
            bool(lost) or record.interrupted,
        )
        record = replace(record, finished=0.0, woken=False, token=token, interrupted=interrupted)
    return record if record.finished else replace(record, state="running", claim=claim)


def succeeded(record: WorkRecord, result: bytes | Blob, *, now: float) -> WorkRecord:
    return _ended(record, None, now, state="done", payload=b"", result=result, finished=now)


def failed(record: WorkRecord, failure: Failure, *, now: float) -> WorkRecord:
    """After an exception or a timeout: back off, or become a dead letter."""
    assert record.claim
    failures, options = record.failures + 1, record.options
    hopeless = failure.type == InvalidPayload.__name__ and not failure.traceback
    if hopeless or record.claim.at_most_once or failures > options.retries:
        return _ended(record, failure, now, state="failed", failures=failures, finished=now)
    pause = backoff(failures, first=options.backoff, longest=max(options.backoff, LONGEST_BACKOFF))
    return _ended(
        record,
        failure,
        now,
        state="queued",
        failures=failures,
        turn=record.turn + 1,
        due=now + pause,
    )


def released(record: WorkRecord, *, begun: bool, now: float) -> WorkRecord:
    """Handed back. It keeps its place, and this is not an attempt."""
    assert record.claim
    if begun and record.claim.at_most_once:
        return failed(record, _unknown(record.claim), now=now)
    if record.keyed:  # Its ticket was thrown away when it was leased.
        record = replace(record, turn=record.turn + 1, interrupted=True)
    return replace(record, state="queued", claim=None, begun=False)


def cancelled(record: WorkRecord, *, now: float) -> WorkRecord:
    return replace(record, state="cancelled", claim=None, payload=b"", finished=now)


def retried(record: WorkRecord, *, now: float) -> WorkRecord:
    """A dead letter, back in its queue with all its retries."""
    return replace(
        record, state="queued", turn=record.turn + 1, due=now, failures=0, crashes=0, finished=0.0
    )


def rescheduled(record: WorkRecord, *, due: float) -> WorkRecord:
    """Its turn moves on, so that the ticket for its old time finds nothing."""
    return replace(record, turn=record.turn + 1, due=due)


def _crashed(record: WorkRecord, cause: str, *, now: float) -> WorkRecord:
    """A death is an attempt, but ends a task only once the task has caused one all alone."""
    assert record.claim
    failures, crashes, once = record.failures + 1, record.crashes + 1, record.claim.at_most_once
    failure = _unknown(record.claim) if once else Failure("Crash", cause or "its agent was lost")
    over = once or (failures > record.options.retries and crashes > SUSPECT_CRASHES)
    return _ended(
        record,
        failure,
        now,
        crashed=True,
        state="failed" if over else "queued",
        failures=failures,
        crashes=crashes,
        finished=now if over else 0.0,
    )


def _unknown(claim: Lease) -> Failure:
    return Failure(
        OutcomeUnknown.__name__,
        f"The task was bound to {claim.member}, which was lost, so it may or may not have run. "
        "Check its effect before you retry it.",
    )


def _ended(
    record: WorkRecord, failure: Failure | None, now: float, crashed: bool = False, **changes: Any
) -> WorkRecord:
    assert record.claim
    if failure:
        message, traceback = failure.message, failure.traceback
        failure = Failure(failure.type, message[:_LONGEST_MESSAGE], traceback[-_LONGEST_TRACEBACK:])
    attempt = TaskAttempt(record.claim.member, record.claim.at, now, failure, crashed)
    history = (*record.history[1 - KEPT_ATTEMPTS :], attempt)
    return replace(
        record, claim=None, begun=False, attempts=record.attempts + 1, history=history, **changes
    )


def place(id: str) -> tuple[str, int]:
    """The name of an id's page, and its position there."""
    stem = id.rstrip("0123456789")
    if not 0 < len(id) - len(stem) <= 18:
        return id, -1
    page, position = divmod(int(id[len(stem) :]), PAGE)
    return f"{stem}{page}", position


def may_hold(page: str, prefix: str) -> bool:
    """Whether the page with this name has a place for an id that begins with `prefix`."""
    stem = prefix.rstrip("0123456789")
    if not page.startswith(stem):
        return False
    number, digits = page[len(stem) :], prefix[len(stem) :].lstrip("0")
    if page.startswith(prefix) or not (number.isascii() and number.isdigit()):
        return page.startswith(prefix)
    first = int(number) * PAGE
    return any(str(n).startswith(digits) for n in range(first, first + PAGE))


def digest(payload: bytes) -> bytes:
    """The same for equal payloads, whatever the order of their keys."""
    payload = without_zones(payload)  # as 0.1 stored it
    if payload[0] in b"[{":
        with contextlib.suppress(ValueError, msgspec.DecodeError):  # raw JSON, such as [1e999]
            payload = msgspec.json.encode(msgspec.json.decode(payload), order="sorted")
    return hashlib.blake2b(payload, digest_size=12).digest()
