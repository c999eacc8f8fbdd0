"""How much a fleet has stored, and how much it may."""

from typing import Any

from covey.runtime.bus import jetstream
from covey.runtime.membership.node import Node

# The bytes in use, and the size at which writes are refused, or 0 if there is none.
Usage = dict[str, tuple[int, int]]


async def streams(node: Node) -> dict[str, dict[str, Any]]:
    """JetStream's description of each of the fleet's stores, by name. It does not retry."""
    query = {"subject": f"{node.subjects.prefix}.>"}
    found = (await jetstream.api(node.connection, "STREAM.LIST", query, patience=0))["streams"]
    return {s["config"]["name"].removeprefix(node.subjects.stream("")): s for s in found or ()}


async def usage(node: Node) -> Usage:
    quotas, found = await jetstream.quotas(node.connection, patience=0), await streams(node)
    sizes = {store: stream["state"]["bytes"] for store, stream in found.items()}
    used = {"(account)": (quotas.used_bytes, quotas.bytes)}
    if "tasks" in sizes:  # The limit for tasks also covers their blobs and their queue.
        size = sizes.pop("tasks") + sizes.pop("blobs", 0) + sizes.pop("queue", 0)
        used["tasks"] = size, node.registry.view.tasks.max_bytes
    return used | {store: (size, refused_at(found[store])) for store, size in sizes.items()}


def refused_at(stream: dict[str, Any]) -> int:
    """The size at which a stream refuses writes, or 0. One that drops its oldest never does."""
    config = stream["config"]
    return max(int(config["max_bytes"]), 0) if config["discard"] == "new" else 0
