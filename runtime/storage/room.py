"""Finds out how much a server can store for a fleet."""

import contextlib

from covey.protocol import StorageFull
from covey.protocol.limits import MIB
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection

_MOST, _LEAST = 1 << 40, MIB


async def measure_room(connection: Connection, stream: str, reserved: int) -> int:
    """An account tells its limit, but a server tells its own only by refusing to reserve more.

    So `stream`, which is meant to reserve `reserved` bytes, briefly asks for more. Its cap is only
    ever raised by this, so it drops nothing.
    """
    account = await jetstream.quotas(connection)
    if account.bytes:
        room = account.bytes // account.copies
        return max(room - reserved, room // 2)
    if account.max_bytes_required or account.stream_bytes:
        return _MOST  # Each stream has a cap of its own, and may not ask for more.
    config = (await jetstream.api(connection, f"STREAM.INFO.{stream}"))["config"]
    reserved = min(reserved, config["max_bytes"])  # Another process may be measuring too.

    async def reserve(size: int) -> None:
        await jetstream.api(connection, f"STREAM.UPDATE.{stream}", config | {"max_bytes": size})

    room = _MOST
    try:
        while room > _LEAST:
            with contextlib.suppress(StorageFull):
                await reserve(reserved + room)
                break
            room = room * 3 // 4
    finally:
        await reserve(reserved)
    return room
