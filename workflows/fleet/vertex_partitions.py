"""The partitions of vertex programs that one replica holds in memory, and their checkpoints."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

import msgspec
from msgspec import Struct

from covey.protocol import suggest
from covey.protocol.losses import first_loss
from covey.runtime import Fleet, Store
from covey.workflows.errors import InvalidGraph, InvalidValue, Superseded
from covey.workflows.vertex.program import (
    Adjacency,
    Id,
    Partition,
    Program,
    Superstep,
    declared_types,
    split,
)

_FORGET_AFTER = 3600.0  # seconds until a replica drops a partition whose driver has vanished


def pack(value: Any) -> bytes:
    """MessagePack, since vertex ids are numbers and distances may be infinite."""
    try:
        return msgspec.msgpack.encode(value)
    except (TypeError, OverflowError) as error:
        raise InvalidValue(
            f"A vertex value or message cannot be sent: {error}. "
            "Use numbers, text, containers, dataclasses or structs."
        ) from None


def unpack(data: bytes, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise InvalidValue(
            f"A vertex value or message does not fit Vertex[Value, Message]: {error}."
        ) from None


async def vertex_store(fleet: Fleet) -> Store:
    return await fleet.stores.open("vertices", format=1, history=True)  # so that erasing is final


class SuperstepRequest(Struct):
    """To one partition. `attempt` is new after each rollback; with no `round`, send the values."""

    program: str
    job: str
    attempt: str
    partition: int
    partitions: int
    round: bytes = b""
    mail: list[bytes] = []
    restore: str = ""
    save: str = ""
    # For a job that may be crashing replicas: the key under which to note that it is computing.
    suspect: str = ""


class PartitionReport(Struct):
    mail: list[bytes] = []  # by the partition it is for
    aggregates: bytes = b""
    awake: bool = False
    values: bytes = b""
    saved: int = 0  # the revision


@dataclass
class _Held:
    job: str
    partition: Partition
    used: float = 0.0


class PartitionHost:
    def __init__(self, fleet: Fleet, programs: Mapping[str, Program]) -> None:
        self._fleet, self._programs = fleet, programs
        self._held: dict[tuple[str, int], _Held] = {}
        self._entry, self._computing = asyncio.Lock(), set[asyncio.Future[PartitionReport]]()

    async def obey(self, order: SuperstepRequest) -> PartitionReport | None:
        """None if the partition is not here: this replica has restarted."""
        if order.program not in self._programs:
            known = suggest(order.program, self._programs)
            raise InvalidGraph(f"{self._fleet.id} has no program {order.program!r}. {known}")
        store, place = await vertex_store(self._fleet), (order.attempt, order.partition)
        if order.restore:
            self.forget(order.job, keep=order.attempt)
            self._held[place] = _Held(order.job, await self._load(store, order))
        if (held := self._held.get(place)) is None:
            return None
        held.used = monotonic()
        report = await self._compute(store, held.partition, order)
        if order.save:
            state = _checkpoint(held.partition)
            report.saved = await store.put(
                f"{order.job}.state.{order.save}.{order.partition}", state
            )
        return report

    async def _compute(
        self, store: Store, partition: Partition, order: SuperstepRequest
    ) -> PartitionReport:
        """A suspect computes alone, so that a crash meanwhile can only be its own doing."""
        async with self._entry:
            if order.suspect:
                if self._computing:
                    await asyncio.wait(self._computing)
                await store.put(key := f"{order.suspect}.{order.partition}", b"computing")
                try:
                    return await asyncio.to_thread(_work, partition, order)
                finally:
                    await store.purge(key)
            computing = asyncio.ensure_future(asyncio.to_thread(_work, partition, order))
            self._computing.add(computing)
            computing.add_done_callback(self._computing.discard)
        return await computing

    async def _load(self, store: Store, order: SuperstepRequest) -> Partition:
        edges = await store.get(f"{order.job}.edges.{order.partitions}.{order.partition}")
        state = await store.get(f"{order.job}.state.{order.restore}.{order.partition}")
        if not (edges and state):
            raise Superseded(order.job)
        program = self._programs[order.program]
        values, awake = _restored(state.value, program)
        return Partition(program, unpack(edges.value, Adjacency), values, awake)

    def forget(self, job: str, keep: str = "") -> None:
        stale = monotonic() - _FORGET_AFTER
        for place, held in list(self._held.items()):
            if (held.job == job and place[0] != keep) or 0 < held.used < stale:
                del self._held[place]


def _restored(state: bytes, program: Program) -> Any:
    """A partition's values, and the vertices that are awake."""
    value = declared_types(program)[0]
    return unpack(state, tuple[dict[Id, value | None], list[Id]])  # type: ignore[valid-type]


def _checkpoint(partition: Partition) -> bytes:
    """The partition's state. It goes on with the values that a rollback would give it."""
    state = pack((partition.values, partition.awake))
    values = _restored(state, partition.program)[0]
    if lost := first_loss(partition.values, values):
        _, was, becomes = lost
        raise InvalidValue(
            f"A vertex holds {was!r:.80}, which would come back from a checkpoint as "
            f"{becomes!r:.80}. Declare its type in Vertex[Value, Message], or use plain values."
        )
    partition.values = values
    return state


def _work(partition: Partition, order: SuperstepRequest) -> PartitionReport:
    if not order.round:
        return PartitionReport(values=pack(partition.values))
    message = declared_types(partition.program)[1]
    mail = dict[Id, message if partition.program.combine else list[message]]  # type: ignore[valid-type, misc]
    deliveries = [unpack(part, mail) for part in order.mail]
    outbox, aggregates = partition.step(unpack(order.round, Superstep), deliveries)
    parts = [pack(part) if part else b"" for part in split(outbox, order.partitions)]
    return PartitionReport(parts, pack(aggregates), bool(partition.awake))
