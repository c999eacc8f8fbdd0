"""Creates a stream on a server from a snapshot."""

import asyncio
from collections.abc import Iterator
from typing import Any

from covey.protocol import BusError
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection, NoResponders
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.durations import backoff

_CHUNK = 256 * 1024
_SILENCE = 15.0
# The server gives up after five seconds of silence.
_KEEP_ALIVE_EVERY = 1.0
_ROUTE_ATTEMPTS = 12
# The server indexes a stream before it answers the last chunk.
_LOAD_WITHIN = 600.0


async def upload(
    connection: Connection,
    config: dict[str, Any],
    state: dict[str, Any],
    snapshot: Iterator[bytes],
    filler: bytes = b"",
) -> None:
    """`filler` is what may come between any two pieces. It is sent while one is slow to make."""
    stream, size = config["name"], min(_CHUNK, connection.max_message)
    piece = await asyncio.to_thread(next, snapshot, b"")
    request = {"config": config, "state": state}
    begun = await jetstream.api(connection, f"STREAM.RESTORE.{stream}", request)
    subject = begun["deliver_subject"]
    while piece:
        for start in range(0, len(piece), size):
            reply = await _send(connection, subject, piece[start : start + size])
            if refusal := reply.data.decode(errors="replace"):
                raise BusError(f"The server refused {stream}: {refusal}.")
        making = asyncio.get_running_loop().run_in_executor(None, next, snapshot, b"")
        while filler and not (await asyncio.wait([making], timeout=_KEEP_ALIVE_EVERY))[0]:
            await _send(connection, subject, filler)
        piece = await making
    loaded = jetstream.parse_reply((await connection.request(subject, timeout=_LOAD_WITHIN)).data)
    found = loaded["state"]
    if found["last_seq"] < state["last_seq"] or (
        found["messages"] < state["messages"] and not _drops_messages(config)
    ):
        raise BusError(
            f"The server loaded only {found['messages']:,} of the {state['messages']:,} records "
            f"of {stream}. See its log, or use another backup."
        )


async def _send(connection: Connection, subject: str, chunk: bytes) -> BusMessage:
    """On a cluster, the subject may be given out before our server has a route to it."""
    for attempt in range(1, _ROUTE_ATTEMPTS):
        try:
            return await connection.request(subject, chunk, timeout=_SILENCE)
        except NoResponders:
            await asyncio.sleep(backoff(attempt, first=0.01, longest=0.5))
    return await connection.request(subject, chunk, timeout=_SILENCE)


def _drops_messages(config: dict[str, Any]) -> bool:
    """Whether a stream may rightly hold less than was loaded into it."""
    is_capped = config.get("max_bytes", 0) > 0 or config.get("max_msgs", 0) > 0
    expires = config.get("max_age") or config.get("allow_msg_ttl")
    return bool(expires or (is_capped and config.get("discard") != "new"))
