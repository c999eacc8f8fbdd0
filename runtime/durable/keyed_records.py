"""Keyed work, and the changes that only its records go through. No I/O.

A task has one turn. Keyed work, such as a workflow's thread, has one record for each key and any
number of turns. Between turns it is at rest: it holds no lease, slot or memory. Its inbox and its
state are kept elsewhere, by the code that runs its turns.
"""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from covey.protocol import key_token
from covey.protocol.members import TURN
from covey.runtime.durable.records import TaskOptions, WorkRecord

RestState = Literal["done", "paused", "waiting", "failed", "cancelled"]

# With a role's name, this is the kind of keyed work that the role's actors are.
ACTORS = "actors-"

# A turn that raises has met an outage or a fault in covey, so it is never given up.
_OPTIONS = TaskOptions(retries=1_000_000, backoff=0.1)
# Alarms are rounded up to a fraction of a second, so that neighbours share a ticket.
_ALARMS_A_SECOND = 50
# The ticket of an alarm that is nearer than this many seconds may already have been used.
_FAR_OFF = 5.0
# An index entry spells out the start of its key in tokens, which the server can match.
_PREFIX_BYTES, _TOKEN_BYTES = 24, 2


class Address(Struct, frozen=True, array_like=True, gc=False):
    """A key is unique within its kind. Work that no role serves has an empty `role`."""

    kind: str
    key: str
    role: str
    owner: str = ""
    # Work keeps the last priority and tenant that it was given.
    priority: int | None = None
    tenant: str | None = None

    @property
    def id(self) -> str:
        return f"{self.kind}/{self.key}"

    @property
    def method(self) -> str:
        return TURN + self.kind


class Rest(Struct, frozen=True):
    """How a turn leaves its work."""

    state: RestState | None = "done"  # None erases the record.
    alarm: float | None = None  # A turn runs at this server time, and perhaps also sooner.
    more: bool = False  # There is more to do now.
    address: Address | None = None  # If the work turned out to have another role or owner.


def address_of(id: str, record: WorkRecord) -> Address:
    kind, _, key = id.partition("/")
    return Address(kind, key, record.role, record.owner)


def blank(address: Address, *, now: float) -> WorkRecord:
    """A new record, at rest. Its turn is not 0, which on a ticket stands for an alarm."""
    record = WorkRecord(address.role, address.method, b"", now, options=_OPTIONS)
    return replace(record, owner=address.owner, state="done", finished=now)


def options_for(record: WorkRecord, address: Address) -> TaskOptions:
    options = record.options
    if address.priority is not None:
        options = replace(options, priority=address.priority)
    if address.tenant is not None:
        options = replace(options, tenant=address.tenant)
    return options


def woken(record: WorkRecord, address: Address, *, now: float) -> WorkRecord:
    """With a turn still to begin, after whatever has been put in the inbox so far."""
    options = options_for(record, address)
    if record.claim:
        return replace(record, woken=True, options=options)
    if not record.finished and record.due <= now and options == record.options:
        return record
    return queued(replace(_moved(record, address), options=options))


def queued(record: WorkRecord) -> WorkRecord:
    turn = record.turn + 1
    return replace(record, state="queued", turn=turn, due=0.0, finished=0.0, claim=None)


def rested(record: WorkRecord, rest: Rest, *, now: float) -> WorkRecord:
    """After a turn that ended well. Earlier failures and crashes are forgotten."""
    address = rest.address or Address(
        record.method.removeprefix(TURN), "", record.role, record.owner
    )
    fresh = replace(blank(address, now=now), turn=record.turn, token=record.token)
    fresh = replace(fresh, listed=record.listed, alarm=record.alarm, options=record.options)
    if rest.more or record.woken:
        return queued(fresh)
    return replace(fresh, state=rest.state or "erased", alarm=_alarm(record, rest.alarm, now))


def noted(
    record: WorkRecord,
    address: Address,
    state: RestState | Literal["running"],
    alarm: float | None,
    *,
    now: float,
) -> WorkRecord:
    """Work that is driven elsewhere is at rest as far as the queue is concerned."""
    if not record.finished:
        return record
    kept = record.alarm if state == "running" else _alarm(record, alarm, now)
    return replace(_moved(record, address), state=state, finished=now, alarm=kept)


def _moved(record: WorkRecord, address: Address) -> WorkRecord:
    return replace(record, role=address.role or record.role, owner=address.owner or record.owner)


def _alarm(record: WorkRecord, wanted: float | None, now: float) -> float:
    """An earlier alarm that is still far off is kept, so busy work does not pile up timers."""
    if wanted is None:
        return 0.0
    if now + _FAR_OFF < record.alarm <= wanted:
        return record.alarm
    return math.ceil(wanted * _ALARMS_A_SECOND) / _ALARMS_A_SECOND


def needs_alarm_ticket(record: WorkRecord, old: WorkRecord | None, *, now: float) -> bool:
    if not (record.alarm and record.finished):
        return False
    if not old or (record.alarm, record.role) != (old.alarm, old.role):
        return True
    return not old.finished and record.alarm <= now + _FAR_OFF


def index_stem(id: str, record: WorkRecord) -> str:
    """The key of the record's index entry, without the token that makes each entry unique."""
    kind, _, key = id.partition("/")
    state = record.state if record.finished else "running"
    phase = "idle" if record.finished else "held" if record.claim else "queued"
    spelled = spell(key)
    return f"index.{kind}.{_token(record.role)}.{state}.{phase}.{_token(record.owner)}.{spelled}."


def index_pattern(
    kind: str,
    *,
    role: str = "",
    state: str = "",
    phase: str = "",
    owner: str = "",
    prefix: str = "",
) -> str:
    """It may match more keys than `prefix` does, since only whole tokens can be matched."""
    spelled = spell_prefix(prefix)
    filters = [key_token(value) if value else "*" for value in (role, state, phase, owner)]
    return ".".join(filter(None, ["index", kind, *filters, spelled, ">"]))


def spell(key: str) -> str:
    """The start of a key, in tokens."""
    return key.encode(errors="surrogatepass")[:_PREFIX_BYTES].hex(".", -_TOKEN_BYTES) or "="


def spell_prefix(prefix: str) -> str:
    """The tokens that every key with this prefix is spelled with first."""
    start = prefix.encode(errors="surrogatepass")[:_PREFIX_BYTES]
    return start[: len(start) - len(start) % _TOKEN_BYTES].hex(".", -_TOKEN_BYTES)


def _token(text: str) -> str:
    return key_token(text) if text else "="
