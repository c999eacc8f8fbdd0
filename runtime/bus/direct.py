"""JetStream's gets, which read a stream without a consumer.

A direct get is cheap and can return many messages, but any replica may answer it, even one that
lags. It gets one try. The leader's get returns one message, is never stale, and is patient.
"""

from base64 import b64decode
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection, Unanswered
from covey.runtime.bus.transport import BusMessage

MOST_MESSAGES = 1000
_MOST_BYTES = 4 << 20
# The server counts each message's subject and headers toward the bytes of a batch.
_OVERHEAD = 2048
_TIMEOUT = 2.0
_ADDED = frozenset(
    f"Nats-{name}"
    for name in ("Stream", "Subject", "Sequence", "Time-Stamp", "Num-Pending", "Last-Sequence")
)


class StoredMessage(msgspec.Struct, gc=False):
    subject: str
    sequence: int
    time: float
    headers: dict[str, str]
    data: bytes

    def exact_time(self) -> int:
        """When it was stored, in nanoseconds."""
        seconds, _, fraction = self.headers["Nats-Time-Stamp"].removesuffix("Z").partition(".")
        whole = int(datetime.fromisoformat(f"{seconds}Z").timestamp())
        return whole * jetstream.SECOND + int(fraction.ljust(9, "0"))

    def written_headers(self) -> dict[str, str]:
        """The headers without those that a get adds."""
        return {name: value for name, value in self.headers.items() if name not in _ADDED}


class MessageBatch(NamedTuple):
    messages: list[StoredMessage]
    complete: bool  # Nothing more matched when the server sent the last of them.
    pending: int  # How many more the server counted.


async def ask_leader(connection: Connection, stream: str, **query: Any) -> StoredMessage | None:
    if not (found := await jetstream.get_message(connection, stream, **query)):
        return None
    lines = b64decode(found.get("hdrs", "")).decode().splitlines()
    headers = dict(line.split(": ", 1) for line in lines if ": " in line)
    headers["Nats-Time-Stamp"] = found["time"]  # As a direct get gives it.
    time, data = datetime.fromisoformat(found["time"]).timestamp(), found.get("data", "")
    return StoredMessage(found["subject"], found["seq"], time, headers, b64decode(data))


async def get(connection: Connection, stream: str, **query: Any) -> StoredMessage | None:
    """One message. Raises Unanswered."""
    subject, request = f"$JS.API.DIRECT.GET.{stream}", msgspec.json.encode(query)
    reply = await connection.request(subject, request, timeout=_TIMEOUT)
    status = (reply.headers or {}).get("Status")
    if status and status != "404":
        raise _failed(stream)
    return None if status else _stored(reply)


async def get_next(
    connection: Connection, stream: str, subject: str, *, after: int, limit: int
) -> MessageBatch:
    """The first messages on a subject past a sequence. Raises Unanswered."""
    query = {"next_by_subj": subject, "seq": after + 1, "batch": limit}
    messages, pending = await _get_many(connection, stream, query, "Message Not Found")
    # The server's count is taken before it reads, so only a batch that stops short proves the end.
    size = sum(len(message.data) + _OVERHEAD for message in messages)
    return MessageBatch(messages, len(messages) < limit and size < _MOST_BYTES, pending)


async def get_last(
    connection: Connection, stream: str, subjects: list[str], *, after: int = 0
) -> MessageBatch:
    """The last message of each subject, if it is past a sequence. Raises Unanswered."""
    query = {"multi_last": subjects, "seq": after + 1}
    messages, _ = await _get_many(connection, stream, query, "No Results")
    return MessageBatch(messages, sum(len(m.data) + _OVERHEAD for m in messages) < _MOST_BYTES, 0)


async def _get_many(
    connection: Connection, stream: str, query: dict[str, Any], nothing: str
) -> tuple[list[StoredMessage], int]:
    subject, request = f"$JS.API.DIRECT.GET.{stream}", query | {"max_bytes": _MOST_BYTES}
    *replies, end = await connection.request_many(
        subject, msgspec.json.encode(request), timeout=_TIMEOUT
    )
    status = end.headers or {}
    if not replies and status["Status"] == "404" and status.get("Description") == nothing:
        return [], 0
    messages, previous = [_stored(reply) for reply in replies], 0
    # Each reply names the one before it, so one that was lost on the way is noticed.
    for message in messages:
        if int(message.headers["Nats-Last-Sequence"]) != previous:
            raise _failed(stream)
        previous = message.sequence
    if status["Status"] != "204" or int(status["Nats-Last-Sequence"]) != previous:
        raise _failed(stream)
    return messages, int(status["Nats-Num-Pending"])


def _stored(reply: BusMessage) -> StoredMessage:
    headers = reply.headers or {}
    time = datetime.fromisoformat(headers["Nats-Time-Stamp"]).timestamp()
    return StoredMessage(
        headers["Nats-Subject"], int(headers["Nats-Sequence"]), time, headers, reply.data
    )


def _failed(stream: str) -> Unanswered:
    return Unanswered(f"A direct get from {stream} was not answered in full.")
