"""Durable keyed values and logs, on one JetStream stream each."""

import asyncio
import contextlib
import re
from base64 import b64decode
from collections.abc import AsyncGenerator, Callable, Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct

from covey.protocol import Conflict, CoveyError, InvalidName, LimitExceeded, Subjects
from covey.protocol.limits import MAX_ENVELOPE
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection, Unanswered

_KEY = re.compile(r"[\w=-]+(\.[\w=-]+)*", re.ASCII)
_PATTERN = re.compile(r"(([\w=-]+|\*)\.)*([\w=-]+|\*|>)", re.ASCII)
_LONGEST_KEY = 512
_WRITE, _FORMAT, _PARTS = "Nats-Msg-Id", "Covey-Format", "Covey-Parts"
_EXPECT = "Nats-Expected-Last-Subject-Sequence"


class Entry(Struct, frozen=True):
    """One write to a store.

    Args:
        key: The key that was written.
        value: The bytes that were stored.
        revision: A number that grows with every write to the store.
        time: When it was stored, in Unix time by the server's clock.
        format: The version of the value's format.
    """

    key: str
    value: bytes
    revision: int
    time: float
    format: int


class NewerFormat(CoveyError):
    """Stored data was written by a later version of covey."""


class Store:
    """Keys are tokens joined by dots; a pattern may use `*` for one token and `>` for the rest.

    With `history`, a write appends to its key; without, it replaces. A value too large for one
    message is written as parts, then as an entry that names them, so it appears all at once.
    """

    def __init__(
        self, connection: Connection, subjects: Subjects, name: str, *, format: int, history: bool
    ) -> None:
        self.name, self.format, self.history = name, format, history
        self.stream = subjects.stream(name)
        self._connection, self._subjects = connection, subjects
        self._values = subjects.stored(name, "value.")
        self._parts = subjects.stored(name, "part.")
        self._writes = connection.services.system.ids()

    async def ensure(self, **config: Any) -> dict[str, Any]:
        """Create the stream if it is missing, with any further JetStream settings. Describes it."""
        return await jetstream.ensure_stream(
            self._connection,
            self.stream,
            subjects=[self._subjects.stored(self.name, ">")],
            **{"max_msgs_per_subject": -1 if self.history else 1, **config},
        )

    def watch(self, key: str, listener: Callable[[], object]) -> Callable[[], object]:
        """Call `listener` when the key may have changed. Returns what ends the watch."""

        async def watching() -> None:
            async for _ in self.follow(key):
                listener()

        return self._connection.services.spawn(watching()).cancel

    async def newest(self, pattern: str, *, before: int = 0, limit: int) -> list[Entry]:
        """The latest matching entries older than revision `before`, newest first."""
        found = [e async for e in self.scan(pattern) if not before or e.revision < before]
        return found[::-1][:limit]

    async def count(self, pattern: str = ">") -> int:
        """How many entries match."""
        return len([entry async for entry in self.scan(pattern)])

    async def revision_at(self, time: float) -> int:
        """The first revision written at or after a time."""
        async for entry in self.scan():
            if entry.time >= time:
                return entry.revision
        return int((await self.ensure())["state"]["last_seq"]) + 1

    def discard(self, key: str) -> None:
        """Erase a key soon."""
        self._connection.services.spawn(self.purge(key))

    async def get(self, key: str) -> Entry | None:
        """The latest entry of a key, or of all keys that match a pattern."""
        while found := await self._fetch(last_by_subj=self._values + _checked(key, _PATTERN)):
            if entry := await self._whole(*found):
                return entry
        return None

    async def first(self, *, after: int) -> Entry | None:
        """The oldest entry past revision `after`. A large one comes without its value."""
        found = await self._fetch(next_by_subj=self._values + ">", seq=after + 1)
        return found[0] if found else None

    async def written_since(self, key: str, revision: int) -> bool:
        """Whether the key has an entry past `revision`. Cheap when it has none."""
        subject = self._values + _checked(key, _PATTERN)
        return await self._fetch(next_by_subj=subject, seq=revision + 1) is not None

    async def put(
        self,
        key: str,
        value: bytes,
        *,
        expect: int | None = None,
        patience: float = jetstream.PATIENCE,
    ) -> int:
        """Write, and return the revision. `expect` is the key's last revision, or 0 for none.

        Raises:
            Conflict: The key's last revision is not `expect`.
            InvalidName: The key is malformed.
            LimitExceeded: The value is too large.
            StorageFull: The server has no room for it.
            BusError: The server did not answer within `patience` seconds.
        """
        _checked(key, _KEY)
        headers = {_WRITE: next(self._writes), _FORMAT: str(self.format)}
        if len(value) > self._connection.max_message:
            return await self._put_large(key, value, headers, expect)
        return await self._write(key, value, headers, expect, patience)

    async def try_create(self, values: Mapping[str, bytes]) -> set[str]:
        """One try at each of many small, new keys. Returns those that are known to be written."""
        headers, request = {_FORMAT: str(self.format), _EXPECT: "0"}, self._connection.request
        replies = {
            key: request(self._values + _checked(key, _KEY), value, headers=headers, timeout=2)
            for key, value in values.items()
        }
        written = set()
        for key, reply in replies.items():
            try:
                jetstream.parse_reply((await reply).data)
            except CoveyError:
                continue
            written.add(key)
        return written

    def post(self, key: str, value: bytes) -> None:
        """Write a small value with no promise that it is stored."""
        self._connection.publish(
            self._values + _checked(key, _KEY), value, headers={_FORMAT: str(self.format)}
        )

    async def update(self, key: str, change: Callable[[Entry | None], bytes | None]) -> int | None:
        """Write `change(current)` atomically and return the revision, unless it gives None."""
        while True:
            current = await self.get(key)
            if (value := change(current)) is None:
                return None
            with contextlib.suppress(Conflict):
                return await self.put(key, value, expect=current.revision if current else 0)

    def scan(self, pattern: str = ">", *, after: int = 0) -> AsyncGenerator[Entry, None]:
        """The matching entries past revision `after`, oldest first."""
        return self._read(pattern, after, follow=False)

    def follow(self, pattern: str = ">", *, after: int = 0) -> AsyncGenerator[Entry, None]:
        """As `scan`, and then each new entry as it is stored."""
        return self._read(pattern, after, follow=True)

    async def reaching_back(self, pattern: str = ">") -> AsyncGenerator[int, None]:
        """Ever earlier revisions to `scan` after, ending with 0. A stream reads only forward."""
        last, reach = await self.get(pattern), 64
        while last and last.revision > reach:
            yield last.revision - reach
            reach *= 8
        yield 0

    async def purge(self, pattern: str, *, before: int | None = None) -> None:
        """Erase the matching entries, or those older than revision `before`.

        Without `history`, a crash of the server can bring back a value that these had replaced.
        """
        values = self._values + _checked(pattern, _PATTERN)
        parts = self._parts + pattern + ("" if pattern.endswith(">") else ".*.*")
        doomed = [parts] if before is None else await self._parts_before(values, parts, before)
        await self._purge(values, before)
        for subject in doomed:
            await self._purge(subject)

    async def delete(self, key: str, revision: int, *, size: int) -> None:
        """Erase one write of `size` bytes. Far cheaper than `purge` on a large store."""
        await jetstream.delete_message(self._connection, self.stream, revision)
        if size > self._connection.max_message:
            await self._purge(f"{self._parts}{_checked(key, _KEY)}.*.*", revision)

    async def trim(self, *, before: int) -> None:
        """Erase everything older than `before`, the revision of a value small enough to be whole.

        Unlike `purge`, this makes the server delete the files that held only those entries.
        """
        await self._purge("", before)

    async def _write(
        self, key: str, value: bytes, headers: dict[str, str], expect: int | None, patience: float
    ) -> int:
        subject = self._values + key
        if expect is not None:
            headers[_EXPECT] = str(expect)
        try:
            stored = await jetstream.persist(self._connection, subject, value, headers, patience)
        except Conflict:
            # A repeated write whose first acknowledgement was lost conflicts with itself.
            found = await self._fetch(next_by_subj=subject, seq=(expect or 0) + 1)
            if found and found[1].get(_WRITE) == headers[_WRITE]:
                return found[0].revision
            raise
        revision = int(stored["seq"])
        # A leader notes a write's id before it is committed, so "duplicate" is not yet proof.
        if stored.get("duplicate") and (self.history or not revision):
            if not self.history and expect is None and _PARTS not in headers:  # safe to repeat
                again = headers | {_WRITE: next(self._writes)}
                return await self._write(key, value, again, expect, patience)
            found = await self._fetch(seq=revision) if revision else None
            if not found or found[1].get(_WRITE) != headers[_WRITE]:
                raise Unanswered(f"A write to {self.name} is in doubt. Read it, then retry.")
        return revision

    async def _put_large(
        self, key: str, value: bytes, headers: dict[str, str], expect: int | None
    ) -> int:
        if len(value) > MAX_ENVELOPE:
            raise LimitExceeded(
                "The stored value's size in bytes",
                size=len(value),
                limit=MAX_ENVELOPE,
                remedy="Store it in pieces.",
            )
        replaced = None if self.history else await self._fetch(last_by_subj=self._values + key)
        size, write = self._connection.max_message, headers[_WRITE]
        starts = range(0, len(value), size)
        for index, start in enumerate(starts):
            subject = f"{self._parts}{key}.{write}.{index}"
            await jetstream.persist(self._connection, subject, value[start : start + size])
        headers[_PARTS] = str(len(starts))
        try:
            revision = await self._write(key, b"", headers, expect, jetstream.PATIENCE)
        except Conflict:
            await self._purge(f"{self._parts}{key}.{write}.*")
            raise
        if replaced and expect is not None:
            # Any writer whose parts are this old expects an older revision, and so must fail.
            await self._purge(f"{self._parts}{key}.*.*", replaced[0].revision)
        elif replaced and _PARTS in replaced[1]:
            await self._purge(f"{self._parts}{key}.{replaced[1][_WRITE]}.*")
        return revision

    async def _read(self, pattern: str, after: int, *, follow: bool) -> AsyncGenerator[Entry, None]:
        subject = self._values + _checked(pattern, _PATTERN)
        messages = jetstream.read(
            self._connection,
            self.stream,
            subject,
            after=after,
            follow=follow,
            overwritten=not self.history,
        )
        async with contextlib.aclosing(messages):
            async for revision, time, message in messages:
                headers = message.headers or {}
                head = self._entry(message.subject, message.data, revision, time, headers)
                if entry := await self._whole(head, headers):
                    yield entry

    async def _fetch(self, **query: Any) -> tuple[Entry, dict[str, str]] | None:
        if not (message := await jetstream.get_message(self._connection, self.stream, **query)):
            return None
        lines = b64decode(message.get("hdrs", "")).decode().splitlines()
        headers = dict(line.split(": ", 1) for line in lines if ": " in line)
        time = datetime.fromisoformat(message["time"]).timestamp()
        value = b64decode(message.get("data", ""))
        return self._entry(message["subject"], value, message["seq"], time, headers), headers

    def _entry(
        self, subject: str, value: bytes, revision: int, time: float, headers: dict[str, str]
    ) -> Entry:
        format = int(headers.get(_FORMAT, self.format))
        if format > self.format:
            raise NewerFormat(
                f"The store {self.name!r} holds format {format}, and this covey reads up to "
                f"{self.format}. Upgrade covey."
            )
        return Entry(subject.removeprefix(self._values), value, revision, time, format)

    async def _whole(self, entry: Entry, headers: dict[str, str]) -> Entry | None:
        """The entry with its parts joined, or None if it was replaced or erased meanwhile."""
        if _PARTS not in headers:
            return entry
        subject = f"{self._parts}{entry.key}.{headers[_WRITE]}.*"
        messages = jetstream.read(self._connection, self.stream, subject, after=0, follow=False)
        parts = {message.subject: message.data async for _, _, message in messages}
        if len(parts) < int(headers[_PARTS]):
            await asyncio.sleep(0.01)
            return None
        return Entry(entry.key, b"".join(parts.values()), entry.revision, entry.time, entry.format)

    async def _parts_before(self, values: str, parts: str, before: int) -> list[str]:
        """Parts precede their entry, so which may go is read off the entries, not the revision."""
        found: list[str] = []
        if await self._fetch(next_by_subj=parts, seq=1):
            messages = jetstream.read(self._connection, self.stream, values, after=0, follow=False)
            async with contextlib.aclosing(messages):
                async for revision, _, message in messages:
                    if revision >= before:
                        break
                    if message.headers and _PARTS in message.headers:
                        key = message.subject.removeprefix(self._values)
                        found.append(f"{self._parts}{key}.{message.headers[_WRITE]}.*")
        return found

    async def _purge(self, subject: str, before: int | None = None) -> None:
        if before is None or before > 1:  # to the server, 0 and 1 both mean "everything"
            request = {"filter": subject, "seq": before or 0}
            await jetstream.api(self._connection, f"STREAM.PURGE.{self.stream}", request)


def _checked(key: str, form: re.Pattern[str]) -> str:
    if len(key) > _LONGEST_KEY or not form.fullmatch(key):
        raise InvalidName(f"{key!r:.80} is not a valid key. Pass free text through key_token().")
    return key
