"""Patches covey in one process, to plant faults for the checker or to shrink a soak's caches."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from covey.agents.memory import Change, Receipt, SharedMemory
from covey.agents.memory import log as memory_log
from covey.bench.chaos.settings import Tampering
from covey.consensus import records as decisions
from covey.runtime import Store
from covey.runtime.calls.caller import Caller
from covey.runtime.durable import keyed_storage, pages
from covey.runtime.durable.keyed import Rest, WorkTurn
from covey.runtime.durable.pages import Records
from covey.runtime.durable.storage import WorkStorage
from covey.workflows import JetStreamSaver
from covey.workflows.fleet.serving import GraphServer
from covey.workflows.log import recent


def _skip_fencing() -> None:
    """A worker writes to a task or a thread whether or not it is still its own."""
    write, append = WorkStorage.write, JetStreamSaver.append

    async def unfenced(storage: WorkStorage, planned: Records, before: Records) -> Records:
        if before and all(record.claim for record in before.values()):
            before = await storage.table.read(before)
        return await write(storage, planned, before)

    async def appended(saver: JetStreamSaver, thread: str, data: bytes, expect: int | None) -> int:
        return await append(saver, thread, data, None)

    patch.object(WorkStorage, "write", unfenced).start()
    patch.object(JetStreamSaver, "append", appended).start()


def _skip_storing() -> None:
    """One task in each hundred, and every decision and fact, is accepted and never stored."""
    write, put = WorkStorage.write, Store.put

    async def leaky(storage: WorkStorage, planned: Records, before: Records) -> Records:
        kept = {id: record for id, record in planned.items() if before or not id.endswith("-99")}
        return planned | await write(storage, kept, before)

    async def dropped(store: Store, *args: Any, **options: Any) -> int:
        return (
            1 if store.name in ("decisions", "credibility") else await put(store, *args, **options)
        )

    async def forgotten(shared: SharedMemory, change: Change, **_: Any) -> Receipt:
        return (await shared.latest()).write(change)

    patch.object(WorkStorage, "write", leaky).start()
    patch.object(Store, "put", dropped).start()
    patch.object(SharedMemory, "write", forgotten).start()


def _skip_failover() -> None:
    """A call whose replica is lost is never sent again, and a lost driver's run never adopted."""

    def stranded(caller: Caller, call: Any, *_: Any, **__: Any) -> bool:
        caller._detach(call)
        return False

    take_turn = GraphServer.take_turn

    async def unadopted(server: GraphServer, turn: WorkTurn) -> Rest:
        return Rest() if turn.adopted else await take_turn(server, turn)

    patch.object(Caller, "_reassign", stranded).start()
    patch.object(GraphServer, "take_turn", unadopted).start()


BREAKS: dict[str, Callable[[], None]] = {
    "storing": _skip_storing,
    "fencing": _skip_fencing,
    "failover": _skip_failover,
}


def tamper(tampering: Tampering) -> None:
    for name in tampering.broken:
        BREAKS[name]()
    if tampering.keep:
        # These are capped, and would take hours to fill at a soak's pace.
        patch.object(decisions, "KEPT", 200).start()
        patch.object(memory_log, "RECEIPTS", 200).start()
        patch.object(pages, "_CACHE_BYTES", pages._CACHE_BYTES // 10).start()
        # What a crash brings back is otherwise kept for longer than a soak keeps finished work.
        patch.object(keyed_storage, "_ABANDON_AFTER", 15.0).start()
        patch.object(recent, "_BUDGET", recent._BUDGET // 100).start()
