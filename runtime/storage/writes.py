"""One write, and how to repeat it so that it takes effect once and its outcome is true."""

import asyncio
from dataclasses import dataclass

from covey.protocol import Conflict
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection, Unanswered
from covey.runtime.storage.reader import Reader

EXPECT = "Nats-Expected-Last-Subject-Sequence"
# The server drops a repeat of this id, and pays for that by remembering it for two minutes.
DEDUPLICATED_ID = "Nats-Msg-Id"
# This id is only for its writer to recognise.
PLAIN_ID = "Covey-Write"
TTL = "Nats-TTL"


class InDoubt(Unanswered):
    """A write was either refused, or stored and then replaced. Nothing is left that tells which."""


@dataclass(slots=True, eq=False)
class Write:
    subject: str
    data: bytes
    headers: dict[str, str]
    expect: int | None
    give_up: float
    done: asyncio.Future[int]
    # Whether some try may have been stored without an acknowledgement.
    doubted: bool = False
    # Whether the connection was lost meanwhile, so that the server may have restarted.
    disconnected: bool = False


def write_id(headers: dict[str, str]) -> str:
    return headers.get(DEDUPLICATED_ID) or headers.get(PLAIN_ID, "")


class Repeater:
    """Sees a write through after its first try has failed."""

    def __init__(self, connection: Connection, reader: Reader, void: str) -> None:
        self._connection, self._reader, self._void = connection, reader, void

    async def repeat(self, write: Write) -> int:
        """Returns the write's revision."""
        connection = self._connection

        def doubt() -> None:
            write.doubted = True
            write.disconnected |= not connection.connected

        while True:
            patience = write.give_up - connection.now()
            try:
                ack = await jetstream.persist(
                    connection, write.subject, write.data, write.headers, patience, doubt
                )
                revision = int(ack["seq"])
            except Conflict:
                # The server checks the revision before the id, so a repeat conflicts with itself.
                if not write.doubted or (found := await self._find(write)) is None:
                    raise
                revision = found
            if revision:
                return revision
            if patience < 0:
                raise Unanswered(f"A write to {write.subject} was not committed in time.")
            await asyncio.sleep(0.02)

    async def _find(self, write: Write) -> int | None:
        """The revision of an earlier try: None if there was none, and 0 if it is too soon."""
        expect, reader = write.expect or 0, self._reader
        successor = await reader.from_leader(next_by_subj=write.subject, seq=expect + 1)
        if successor and write_id(successor.headers) == write_id(write.headers):
            return successor.sequence
        if not successor:
            last = await reader.from_leader(last_by_subj=write.subject)
            if (last.sequence if last else 0) >= expect and (last or not expect):
                return 0  # A cluster also refuses a write while another is being committed.
        elif successor.headers.get(EXPECT) == str(expect) and expect:
            return None
        if DEDUPLICATED_ID not in write.headers:
            return None
        # It may have been stored and replaced. Sent to a subject that nobody reads, its id is
        # either called a duplicate, or used up so that no delayed try can still be stored.
        void = {DEDUPLICATED_ID: write_id(write.headers), TTL: "1s"}
        ack = await jetstream.persist(self._connection, self._void, b"", void)
        if ack.get("duplicate"):
            found = await reader.from_leader(seq=ack["seq"]) if ack["seq"] else None
            return None if found and found.subject == self._void else int(ack["seq"])
        lost_race = successor and successor.headers.get(EXPECT) == str(expect)
        if write.disconnected and not lost_race:  # A restart forgets the ids of replaced writes.
            raise InDoubt(
                f"The connection was lost during a write to {write.subject}, which has changed "
                "since. Read it to learn whether the write took effect."
            )
        return None
