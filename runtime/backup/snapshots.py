"""One stream, to and from the server's own snapshot format, which keeps sequences and times."""

import asyncio
from typing import IO, Any

from nats.aio.msg import Msg

from covey.protocol import BusError
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection

_CHUNK = 256 * 1024
_SILENCE = 15.0
# The server indexes a stream before it answers the last chunk.
_LOAD_WITHIN = 600.0


class SnapshotBroken(BusError):
    """Part of a snapshot is missing. Another try may succeed."""


async def download(connection: Connection, stream: str, file: IO[bytes]) -> dict[str, Any]:
    """Write a stream's messages to `file`, and return its `config` and `state`.

    Consumers are left out: what they had delivered was delivered to processes that will be gone.
    """
    chunks: asyncio.Queue[Msg] = asyncio.Queue()
    inbox = connection.new_inbox()
    subscription = await connection.subscribe(inbox, chunks.put_nowait)
    try:
        request = {"deliver_subject": inbox, "no_consumers": True, "chunk_size": _CHUNK}
        # One try, since a second would mix its chunks with the first's.
        found = await jetstream.api(connection, f"STREAM.SNAPSHOT.{stream}", request, patience=0)
        index = 0
        while (chunk := await asyncio.wait_for(chunks.get(), _SILENCE)).data:
            if chunk.reply.rpartition(".")[2] != str(index := index + 1):
                raise SnapshotBroken(f"A part of {stream} was lost on its way.")
            file.write(chunk.data)
            connection.publish(chunk.reply)
    except TimeoutError:
        raise SnapshotBroken(f"The server stopped sending {stream}.") from None
    finally:
        await connection.unsubscribe(subscription)
    ending = chunk.headers or {}
    if ending.get("Status", "204") != "204" or not index:
        raise SnapshotBroken(f"The server cut {stream} short: {ending.get('Description')}.")
    return found


async def upload(
    connection: Connection, config: dict[str, Any], state: dict[str, Any], file: IO[bytes]
) -> None:
    """Create a stream from what `download` gave."""
    stream, request = config["name"], {"config": config, "state": state}
    subject = (await jetstream.api(connection, f"STREAM.RESTORE.{stream}", request))[
        "deliver_subject"
    ]
    while chunk := file.read(min(_CHUNK, connection.max_message)):
        if refusal := (await connection.request(subject, chunk, timeout=_SILENCE)).data:
            raise BusError(f"The server refused {stream}: {refusal.decode(errors='replace')}.")
    loaded = jetstream.parse_reply((await connection.request(subject, timeout=_LOAD_WITHIN)).data)
    if loaded["state"]["last_seq"] < state["last_seq"]:
        raise SnapshotBroken(f"The backup lacks the end of {stream}. Use another backup.")
