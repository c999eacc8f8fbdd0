"""A copy of streams that are still being written, kept on disk so that memory stays flat."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from covey.runtime.backup.records import SavedMessage, SavedStream, portable
from covey.runtime.backup.snapshot import stored_size
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.storage.reader import Reader

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE messages (stream, sequence, subject, size, message);
CREATE UNIQUE INDEX by_sequence ON messages (stream, sequence);
CREATE INDEX by_subject ON messages (subject, sequence);
"""
_KEEP_NEWEST = """
DELETE FROM messages WHERE rowid IN (
    SELECT id FROM (
        SELECT rowid AS id, row_number() OVER (PARTITION BY subject ORDER BY sequence DESC) AS age
        FROM messages WHERE stream = ?
    ) WHERE age > ?
)
"""
_decode = msgspec.msgpack.Decoder(SavedMessage).decode


class StreamCopy:
    """Each stream is read until nothing is left, so no key is missed for being overwritten.

    The copy then holds all that the stream held at that instant, and perhaps some messages that
    were erased after they had been read.
    """

    def __init__(self, connection: Connection, path: Path) -> None:
        self._connection = connection
        self._configs: dict[str, dict[str, Any]] = {}
        self._read_to: dict[str, int] = {}
        # A thread writes the copy out, and nothing else uses it meanwhile.
        self._rows = sqlite3.connect(path, check_same_thread=False)
        self._rows.executescript(_SCHEMA)

    def close(self) -> None:
        self._rows.close()

    @property
    def streams(self) -> list[str]:
        return list(self._configs)

    async def add(self, stream: str) -> None:
        self._configs[stream] = (await self._info(stream))["config"]
        self._read_to[stream] = 0
        self._read_to[stream] = await self.refresh(stream, ">")

    async def refresh(self, stream: str, subject: str) -> int:
        """Add what has been written on `subject` since `add`. Returns the last sequence read."""
        after = self._read_to[stream]
        if self._configs[stream].get("allow_direct"):
            async for page in Reader(self._connection, stream).pages(subject, after=after):
                for one in page:
                    after, time, headers = one.sequence, one.exact_time(), one.written_headers()
                    self._keep(stream, SavedMessage(one.subject, after, time, headers, one.data))
            return after
        # The queue takes no direct gets, and nor does a store that only covey 0.1 has opened.
        messages = jetstream.read(self._connection, stream, subject, after=after, overwritten=True)
        async with contextlib.aclosing(messages):
            async for after, _, found in messages:
                time = int(found.reply.split(".")[-2])
                headers = found.headers or {}
                self._keep(stream, SavedMessage(found.subject, after, time, headers, found.data))
        return after

    def latest(self, subject: str) -> SavedMessage | None:
        query = "SELECT message FROM messages WHERE subject = ? ORDER BY sequence DESC LIMIT 1"
        row = self._rows.execute(query, (subject,)).fetchone()
        return _decode(row[0]) if row else None

    def subjects(self, prefix: str) -> Iterator[str]:
        """Yield the subjects that begin with `prefix`, in order. The copy may change meanwhile."""
        subject, query = prefix, "SELECT min(subject) FROM messages WHERE subject > ?"
        while subject := self._rows.execute(query, (subject,)).fetchone()[0]:
            if not subject.startswith(prefix):
                return
            yield subject

    def messages(self, stream: str) -> Iterator[SavedMessage]:
        query = "SELECT message FROM messages WHERE stream = ? ORDER BY sequence"
        return (_decode(row[0]) for row in self._rows.execute(query, (stream,)))

    async def describe(self, stream: str) -> SavedStream:
        """Call this last, so that a restored stream reuses no sequence that a value mentions."""
        if (most := self._configs[stream]["max_msgs_per_subject"]) > 1:
            self._rows.execute(_KEEP_NEWEST, (stream, most))
        query = "SELECT count(*), total(size), max(sequence) FROM messages WHERE stream = ?"
        count, size, last = self._rows.execute(query, (stream,)).fetchone()
        last = max(last or 0, (await self._info(stream))["state"]["last_seq"])
        state = {"messages": count, "bytes": int(size), "last_seq": last}
        return SavedStream(portable(self._configs[stream]), state)

    async def _info(self, stream: str) -> dict[str, Any]:
        return await jetstream.api(self._connection, f"STREAM.INFO.{stream}")

    def _keep(self, stream: str, message: SavedMessage) -> None:
        """Store a message, and drop those that it displaced on the server."""
        subject, rollup = message.subject, message.headers.get("Nats-Rollup")
        row = stream, message.sequence, subject, stored_size(message)
        self._rows.execute(
            "INSERT OR IGNORE INTO messages VALUES (?, ?, ?, ?, ?)",
            (*row, msgspec.msgpack.encode(message)),
        )
        if rollup == "all":
            self._rows.execute("DELETE FROM messages WHERE stream = ? AND sequence < ?", row[:2])
        elif rollup or self._configs[stream]["max_msgs_per_subject"] == 1:
            query = "DELETE FROM messages WHERE subject = ? AND sequence < ?"
            self._rows.execute(query, (subject, message.sequence))
