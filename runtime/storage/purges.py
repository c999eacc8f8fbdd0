"""Makes a log's purges hold through a crash of a single server.

When a purge empties one of the server's files but cannot yet remove it, the server does not write
down what it took from that file. A crash before the next compaction brings those entries back. So
each purge is noted first, and the notes are carried out again after the server has restarted.
"""

import asyncio
import contextlib
from collections import deque

import msgspec
from msgspec import Struct

from covey.protocol import BusError, StorageFull
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.direct import StoredMessage
from covey.runtime.storage.reader import Reader
from covey.runtime.storage.writer import Writer
from covey.runtime.storage.writes import DEDUPLICATED_ID, TTL, Write

# The server compacts every two minutes. A process drops the notes from before one of this age.
NEEDED_FOR = 300.0
_DROPS_IN_THAT_TIME = 10
# Those that nobody drops must outlast the server's time away.
_LIFETIME = f"{7 * 86_400}s"


class _PurgeNote(Struct, array_like=True):
    """One with no subject only says that the earlier notes have been repeated on this server."""

    server: str
    subject: str = ""
    before: int | None = None


_read_note = msgspec.json.Decoder(_PurgeNote).decode


class LastingPurges:
    def __init__(
        self, connection: Connection, stream: str, notes: str, reader: Reader, writer: Writer
    ) -> None:
        self._connection, self._stream, self._notes = connection, stream, notes
        self._reader, self._writer = reader, writer
        self._ids = connection.services.system.ids()
        self._repeated_on: str | None = None
        self._repeating = asyncio.Lock()
        self._marks = deque[tuple[float, int]]()  # When this process wrote some notes, and where.
        connection.on_reconnect(self._reconnected)

    async def purge(self, subject: str, before: int | None) -> int:
        """Erase the messages on a subject, or those before a sequence. Returns how many."""
        if before is not None and before <= 1:
            return 0
        if not self._connection.replicated and await self._reader.last(subject):
            server = await self.repeat()
            with contextlib.suppress(StorageFull):  # A purge is how a full store gets room.
                noted = await self._note(_PurgeNote(server, subject, before))
                before = min(before or noted, noted)
                await self._drop_old_notes(noted)
        return await jetstream.purge(self._connection, self._stream, subject, before)

    async def repeat(self) -> str:
        """Carry out the notes again, unless someone has since the server began. Gives its id."""
        async with self._repeating:
            server = str(self._connection.server_info.get("server_id"))
            if server != self._repeated_on and not self._connection.replicated:
                last = await self._reader.last(self._notes)
                if last and _read_note(last.data).server != server:
                    await self._repeat_all()
                    with contextlib.suppress(StorageFull):
                        await self._note(_PurgeNote(server))
                self._repeated_on = server
            return server

    def _reconnected(self) -> None:
        async def repeat() -> None:
            with contextlib.suppress(BusError):  # The next reconnection or purge tries again.
                await self.repeat()

        if self._repeated_on:
            self._connection.services.spawn(repeat())

    async def _repeat_all(self) -> None:
        async with contextlib.aclosing(self._reader.pages(self._notes)) as pages:
            async for page in pages:
                await asyncio.gather(*map(self._repeat_if_undone, page))

    async def _repeat_if_undone(self, message: StoredMessage) -> None:
        """Few purges are undone, and a read costs the server far less than a purge."""
        note = _read_note(message.data)
        before = min(note.before or message.sequence, message.sequence)
        first = await self._reader.next(note.subject, after=0) if note.subject else None
        if first and first.sequence < before:
            await jetstream.purge(self._connection, self._stream, note.subject, before)

    def _note(self, note: _PurgeNote) -> asyncio.Future[int]:
        done: asyncio.Future[int] = self._connection.services.loop.create_future()
        headers = {DEDUPLICATED_ID: next(self._ids), TTL: _LIFETIME}
        give_up = self._connection.now() + jetstream.PATIENCE
        data = msgspec.json.encode(note)
        self._writer.submit(Write(self._notes, data, headers, None, give_up, done))
        return done

    async def _drop_old_notes(self, noted: int) -> None:
        now, marks, before = self._connection.now(), self._marks, 0
        while marks and now > marks[0][0] + NEEDED_FOR:
            before = marks.popleft()[1]
        if not marks or now > marks[-1][0] + NEEDED_FOR / _DROPS_IN_THAT_TIME:
            marks.append((now, noted))
        if before:
            await jetstream.purge(self._connection, self._stream, self._notes, before)
