"""Ways to break the runtime on purpose, inside one process, to show that the checker notices."""

from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

from covey.runtime.calls.caller import Caller
from covey.runtime.tasks.depot import Depot
from covey.runtime.tasks.ledger import Records


def _skip_fencing() -> None:
    """A worker writes a task's record whether or not the task is still its own."""
    write = Depot.write

    async def unfenced(depot: Depot, planned: Records, before: Records) -> Records:
        if before and all(record.claim for record in before.values()):
            before = await depot.ledger.read(before)
        return await write(depot, planned, before)

    patch.object(Depot, "write", unfenced).start()


def _skip_storing() -> None:
    """One task in each hundred is accepted and never stored."""
    write = Depot.write

    async def leaky(depot: Depot, planned: Records, before: Records) -> Records:
        kept = {id: record for id, record in planned.items() if before or not id.endswith("-99")}
        return planned | await write(depot, kept, before)

    patch.object(Depot, "write", leaky).start()


def _skip_failover() -> None:
    """A call whose replica is lost is never sent again."""

    def stranded(caller: Caller, call: Any, *_: Any, **__: Any) -> bool:
        caller._lift(call)
        return False

    patch.object(Caller, "_reassign", stranded).start()


BREAKS: dict[str, Callable[[], None]] = {
    "storing": _skip_storing,
    "fencing": _skip_fencing,
    "failover": _skip_failover,
}


def sabotage(names: Iterable[str]) -> None:
    for name in names:
        BREAKS[name]()
