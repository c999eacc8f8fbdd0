"""How much a fleet has stored, and how much it may."""

from typing import Any

from covey.protocol import Subjects
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection


async def streams(connection: Connection, subjects: Subjects) -> dict[str, dict[str, Any]]:
    """JetStream's description of each of a fleet's stores, by name. It asks once."""
    query = {"subject": f"{subjects.prefix}.>"}
    found = (await jetstream.api(connection, "STREAM.LIST", query, patience=0))["streams"]
    return {s["config"]["name"].removeprefix(subjects.stream("")): s for s in found or ()}


async def usage(connection: Connection, subjects: Subjects) -> dict[str, tuple[int, int | None]]:
    """The bytes used, and the size at which writes are refused if there is one."""
    account = await jetstream.api(connection, "INFO", patience=0)
    used = {"(account)": (account["storage"], account["limits"]["max_storage"])}
    for store, stream in (await streams(connection, subjects)).items():
        config = stream["config"]  # one that drops its oldest entries is never full
        limit = config["max_bytes"] if config["discard"] == "new" else -1
        used[store] = stream["state"]["bytes"], limit
    return {store: (size, limit if limit > 0 else None) for store, (size, limit) in used.items()}
