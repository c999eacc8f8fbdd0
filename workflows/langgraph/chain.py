"""The stored form of one namespace's checkpoints, and what its records add up to. No I/O.

Each checkpoint holds only how its channels differ from the latest one before it.
"""

# ruff: noqa: RUF012 (a struct copies its empty defaults)

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw, field
from msgspec.structs import replace

from covey.protocol.splice import Splice, apply_changes, splice
from covey.runtime.storage.entries import NewerFormat
from covey.workflows.log.records import Stored

FORMAT = 1

Channels = dict[str, bytearray]


class ChainLink(Stored, tag=0):
    """A checkpoint. Its `body` lacks the channels' values, which `changes` gives."""

    id: str
    parent: str
    body: bytes
    metadata: bytes
    changes: dict[str, Splice] = {}


class TaskWrite(Stored, tag=1):
    """A pending write. One with a negative `index`, such as an error, replaces its forerunner."""

    checkpoint: str
    task: str
    index: int
    path: str
    channel: str
    value: bytes
    run: str = ""  # the hosted run that made it


TaskWrites = dict[str, TaskWrite]


def _add(writes: dict[str, TaskWrites], write: TaskWrite) -> None:
    known, key = writes.setdefault(write.checkpoint, {}), f"{write.task}/{write.index}"
    if write.index < 0 or key not in known:
        known[key] = write


class ChainHead(Stored):
    """The latest checkpoint. Writes may arrive before their checkpoint, so they are kept by id."""

    link: ChainLink | None = None
    values: Channels = {}
    writes: dict[str, TaskWrites] = {}

    def is_passed_by(self, link: ChainLink) -> bool:
        """Ids follow their writer's clock, so a child counts as later whatever its id."""
        return not self.link or link.id >= self.link.id or link.parent == self.link.id

    def apply(self, record: ChainLink | TaskWrite) -> None:
        if isinstance(record, TaskWrite):
            _add(self.writes, record)
        elif self.is_passed_by(record):
            if (old := self.link and self.link.id) and old != record.id:
                least = min(old, record.id)
                self.writes = {id: w for id, w in self.writes.items() if id != old and id >= least}
            apply_changes(self.values, record.changes)
            self.link = replace(record, changes={})

    def changes_to(self, values: Mapping[str, bytes | None]) -> dict[str, Splice]:
        """None stands for a value that is known to be the same."""
        changes = {key: Splice(b"") for key in self.values if key not in values}
        for key, new in values.items():
            old: bytes | bytearray | None = self.values.get(key)
            if new is not None and new != old:
                changes[key] = splice(old, new)
        return changes


class ChainEntry(Stored):
    """One append. Reading can start at revision `base`, or here if there is a `snapshot`."""

    format: int
    thread: str
    namespace: str
    base: int
    salt: str  # of the hosted thread that it belongs to
    fence: int  # the highest fencing token that has written
    records: list[ChainLink | TaskWrite]
    restarts: bool = False  # Whether all before it is void.
    snapshot: Raw = field(default_factory=lambda: Raw(b"\xc0"))  # of the head before `records`

    @property
    def is_base(self) -> bool:
        return self.restarts or len(self.snapshot) > 1

    def head_before(self) -> ChainHead:
        return ChainHead() if self.restarts else _read_head(self.snapshot)


class _EntryFormat(Stored):
    format: int


_read_head = msgspec.msgpack.Decoder(ChainHead).decode
_read_entry = msgspec.msgpack.Decoder(ChainEntry).decode
_read_format = msgspec.msgpack.Decoder(_EntryFormat).decode


def read_entry(data: bytes) -> ChainEntry:
    if (format := _read_format(data).format) > FORMAT:
        raise NewerFormat(
            f"This checkpoint has format {format}; this covey reads {FORMAT}. Upgrade covey."
        )
    return _read_entry(data)


class _Place(NamedTuple):
    link: ChainLink
    depth: int  # how many links had become the head by then
    advanced: bool


class ChainHistory:
    """Every checkpoint. One copy of the values is wound back and forth between them."""

    def __init__(self, records: Iterable[ChainLink | TaskWrite]) -> None:
        self.writes: dict[str, TaskWrites] = {}
        self._places: dict[str, _Place] = {}
        self._steps: list[tuple[dict[str, Splice], dict[str, Splice]]] = []
        head = ChainHead()
        for record in records:
            if isinstance(record, TaskWrite):
                _add(self.writes, record)
                continue
            if advanced := head.is_passed_by(record):
                undo = {
                    key: change.inverse(head.values.get(key, bytearray()))
                    for key, change in record.changes.items()
                }
                self._steps.append((record.changes, undo))
                head.apply(record)
            self._places[record.id] = _Place(record, len(self._steps), advanced)
        self.latest, self._values, self._depth = head.link, head.values, len(self._steps)

    def get(self, id: str) -> ChainLink | None:
        return self._places[id].link if id in self._places else None

    @property
    def links(self) -> list[ChainLink]:
        """Newest first."""
        places = sorted(self._places.values(), key=lambda place: place.link.id, reverse=True)
        if all(place.advanced for place in places):
            places.sort(key=lambda place: place.depth, reverse=True)
        return [place.link for place in places]

    def ancestors(self, link: ChainLink) -> Iterator[ChainLink]:
        seen = {link.id}
        while (parent := self.get(link.parent)) and parent.id not in seen:
            seen.add(parent.id)
            yield (link := parent)

    def values(self, link: ChainLink) -> Channels:
        """They are valid until the next call."""
        _, depth, advanced = self._places[link.id]
        while self._depth > depth:
            self._depth -= 1
            apply_changes(self._values, self._steps[self._depth][1])
        while self._depth < depth:
            apply_changes(self._values, self._steps[self._depth][0])
            self._depth += 1
        if advanced:
            return self._values
        values = {key: value.copy() for key, value in self._values.items()}
        apply_changes(values, link.changes)
        return values

    def only(self, ids: Collection[str]) -> list[ChainLink | TaskWrite]:
        """The records of a chain that has just these checkpoints."""
        head, records = ChainHead(), list[ChainLink | TaskWrite]()
        for link in reversed(self.links):
            if link.id in ids:
                values = {key: bytes(value) for key, value in self.values(link).items()}
                head.apply(link := replace(link, changes=head.changes_to(values)))
                records += [link, *self.writes.get(link.id, {}).values()]
        return records
