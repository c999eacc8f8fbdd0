"""How much a fleet has stored, and how much it may."""

from typing import Any

from covey.runtime.bus import jetstream
from covey.runtime.membership.node import Node
from covey.runtime.storage import budgets

# The bytes in use, and the size at which writes are refused, or 0 if there is none.
Usage = dict[str, tuple[int, int]]


async def streams(node: Node) -> dict[str, dict[str, Any]]:
    """JetStream's description of each of the fleet's stores, by name. It does not retry."""
    return await budgets.describe(node.connection, node.subjects, patience=0)


async def usage(node: Node) -> Usage:
    quotas, found = await jetstream.quotas(node.connection, patience=0), await streams(node)
    used = {"(account)": (quotas.used_bytes, quotas.bytes)}
    kinds = budgets.StorageUsage.of(found)
    limits = kinds.limits(node.registry.view.tasks)
    used |= {kind: limits[kind] for kind in kinds.used}
    for store, stream in found.items():
        # A budget stands for its streams, unless one has a cap of its own.
        if store not in used and (budgets.refused_at(stream) or not budgets.kind_of(store)):
            used[store] = stream["state"]["bytes"], budgets.refused_at(stream)
    return used
