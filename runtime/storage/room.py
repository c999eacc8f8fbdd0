"""Finds out how much a server can store for a fleet."""

from typing import Any

from covey.protocol import StorageFull
from covey.protocol.limits import MIB
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection

_MOST, _LEAST = 1 << 40, MIB
_SUBJECTS_OVERLAP = 10065


async def measure_room(connection: Connection, stream: str, neighbour: str) -> int:
    """What can be stored besides what `stream` reserves.

    An account tells its limit, but a server tells its own only by refusing to reserve more. So
    `stream` asks for more, and for the subjects of `neighbour`. The server checks the size first
    and then refuses the overlap, so nothing changes. A real reservation would hide the room from
    others, and NATS counts two that race twice, after which it has no room until it restarts.
    """

    async def config_of(name: str) -> Any:
        return (await jetstream.api(connection, f"STREAM.INFO.{name}"))["config"]

    account, config = await jetstream.quotas(connection), await config_of(stream)
    reserved: int = config["max_bytes"]
    if account.bytes:
        room = account.bytes // account.copies
        return max(room - reserved, room // 2)
    if account.max_bytes_required or account.stream_bytes:
        return _MOST  # Each stream has a cap of its own, and may not ask for more.
    config["subjects"] += (await config_of(neighbour))["subjects"]

    async def fits(room: int) -> bool:
        larger = config | {"max_bytes": reserved + room}
        try:
            await jetstream.api(connection, f"STREAM.UPDATE.{stream}", larger)
        except StorageFull:
            return False
        except jetstream.Refused as error:
            if error.code != _SUBJECTS_OVERLAP:
                raise
        return True

    room = _MOST
    while room > _LEAST and not await fits(room):
        room = room * 3 // 4
    return room
