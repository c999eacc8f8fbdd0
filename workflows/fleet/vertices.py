"""A vertex program over a role's replicas: one partition each, with a driver at the barrier.

Partitions live in the replicas' memory and are checkpointed every few supersteps. When one is
lost, all go back to the last checkpoint, and the living share out the work.
"""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

import msgspec
from msgspec import Struct

from covey.protocol import Conflict, CoveyError, Member, key_token, suggest
from covey.protocol.losses import first_loss
from covey.runtime import Agent, Context, Fleet, Store
from covey.runtime.core.bridge import either_way
from covey.workflows.engine.runtime import get_runtime, in_run
from covey.workflows.errors import (
    GraphMismatch,
    GraphRecursionError,
    InvalidGraph,
    InvalidValue,
    Superseded,
    WorkflowError,
)
from covey.workflows.vertex.local import MAX_SUPERSTEPS
from covey.workflows.vertex.program import (
    Adjacency,
    Edges,
    Id,
    Partition,
    Program,
    Superstep,
    adjacency_of,
    declared_types,
    merge_aggregates,
    split,
)

MAX_ROLLBACKS = 10  # to one checkpoint
_FORGET_AFTER = 3600.0  # seconds until a replica drops a partition whose driver has vanished


def _pack(value: Any) -> bytes:
    """MessagePack, since vertex ids are numbers and distances may be infinite."""
    try:
        return msgspec.msgpack.encode(value)
    except (TypeError, OverflowError) as error:
        raise InvalidValue(
            f"A vertex value or message cannot be sent: {error}. "
            "Use numbers, text, containers, dataclasses or structs."
        ) from None


def _unpack(data: bytes, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise InvalidValue(
            f"A vertex value or message does not fit Vertex[Value, Message]: {error}."
        ) from None


async def _store(fleet: Fleet) -> Store:
    return await fleet.stores.open("vertices", format=1, history=True)  # so that erasing is final


class _SuperstepRequest(Struct):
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


class _PartitionReport(Struct):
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


class _PartitionHost:
    def __init__(self, fleet: Fleet, programs: Mapping[str, Program]) -> None:
        self._fleet, self._programs = fleet, programs
        self._held: dict[tuple[str, int], _Held] = {}

    async def obey(self, order: _SuperstepRequest) -> _PartitionReport | None:
        """None if the partition is not here: this replica has restarted."""
        if order.program not in self._programs:
            known = suggest(order.program, self._programs)
            raise InvalidGraph(f"{self._fleet.id} has no program {order.program!r}. {known}")
        store, place = await _store(self._fleet), (order.attempt, order.partition)
        if order.restore:
            self.forget(order.job, keep=order.attempt)
            self._held[place] = _Held(order.job, await self._load(store, order))
        if (held := self._held.get(place)) is None:
            return None
        held.used = monotonic()
        report = await asyncio.to_thread(_work, held.partition, order)
        if order.save:
            state = _checkpoint(held.partition)
            report.saved = await store.put(
                f"{order.job}.state.{order.save}.{order.partition}", state
            )
        return report

    async def _load(self, store: Store, order: _SuperstepRequest) -> Partition:
        edges = await store.get(f"{order.job}.edges.{order.partitions}.{order.partition}")
        state = await store.get(f"{order.job}.state.{order.restore}.{order.partition}")
        if not (edges and state):
            raise Superseded(order.job)
        program = self._programs[order.program]
        values, awake = _restored(state.value, program)
        return Partition(program, _unpack(edges.value, Adjacency), values, awake)

    def forget(self, job: str, keep: str = "") -> None:
        stale = monotonic() - _FORGET_AFTER
        for place, held in list(self._held.items()):
            if (held.job == job and place[0] != keep) or 0 < held.used < stale:
                del self._held[place]


def _restored(state: bytes, program: Program) -> Any:
    """A partition's values, and the vertices that are awake."""
    value = declared_types(program)[0]
    return _unpack(state, tuple[dict[Id, value | None], list[Id]])  # type: ignore[valid-type]


def _checkpoint(partition: Partition) -> bytes:
    """The partition's state. It goes on with the values that a rollback would give it."""
    state = _pack((partition.values, partition.awake))
    values = _restored(state, partition.program)[0]
    if lost := first_loss(partition.values, values):
        _, was, becomes = lost
        raise InvalidValue(
            f"A vertex holds {was!r:.80}, which would come back from a checkpoint as "
            f"{becomes!r:.80}. Declare its type in Vertex[Value, Message], or use plain values."
        )
    partition.values = values
    return state


def _work(partition: Partition, order: _SuperstepRequest) -> _PartitionReport:
    if not order.round:
        return _PartitionReport(values=_pack(partition.values))
    message = declared_types(partition.program)[1]
    mail = dict[Id, message if partition.program.combine else list[message]]  # type: ignore[valid-type, misc]
    deliveries = [_unpack(part, mail) for part in order.mail]
    outbox, aggregates = partition.step(_unpack(order.round, Superstep), deliveries)
    parts = [_pack(part) if part else b"" for part in split(outbox, order.partitions)]
    return _PartitionReport(parts, _pack(aggregates), bool(partition.awake))


def vertex_agent(role: str, *programs: Program) -> Agent:
    """Return an agent for `role`, whose replicas hold partitions for the Vertex `programs`."""
    agent = Agent(role)

    @agent.on_start
    async def prepare(ctx: Context) -> None:
        ctx.state.vertices = _PartitionHost(ctx.fleet, {p.__name__: p for p in programs})

    @agent.handler
    async def superstep(order: _SuperstepRequest, ctx: Context) -> _PartitionReport | None:
        replica: _PartitionHost = ctx.state.vertices
        return await replica.obey(order)

    @agent.handler
    async def forget(job: str, ctx: Context) -> None:
        ctx.state.vertices.forget(job)

    return agent


class _JobCheckpoint(Struct):
    """A checkpoint: the name of the partitions' saved states, and what was in flight."""

    fingerprint: str
    states: str
    mail: list[list[bytes]]  # for each partition
    superstep: int = 0
    aggregated: dict[str, Any] = {}


class _PartitionLost(Exception):
    pass


def _is_serving(now: Member | None, then: Member) -> bool:
    return now is not None and (now.state, now.incarnation) == ("ready", then.incarnation)


@dataclass
class _VertexCoordinator:
    fleet: Fleet
    store: Store
    role: str
    program: Program
    job: str
    parameters: Any
    vertex_count: int
    checkpoint_every: int
    recursion_limit: int
    revision: int = 0

    async def begin(self, adjacency: Adjacency, values: dict[Id, Any]) -> _JobCheckpoint:
        """The job's last checkpoint, or else its first, which is stored now."""
        given = _pack((self.program.__name__, self.parameters, adjacency, values))
        fingerprint = hashlib.sha256(given).hexdigest()
        if stored := await self.store.get(f"{self.job}.progress"):
            progress: _JobCheckpoint = _unpack(stored.value, _JobCheckpoint)
            if progress.fingerprint != fingerprint:
                raise GraphMismatch(self.job, "it was begun with another program or input.")
            self.revision = stored.revision
            return progress
        count = len(await self._replicas())
        progress = _JobCheckpoint(fingerprint, os.urandom(8).hex(), [[] for _ in range(count)])
        parts = zip(split(adjacency, count), split(values, count), strict=True)
        for index, (edges, first) in enumerate(parts):
            await self.store.put(f"{self.job}.edges.{count}.{index}", _pack(edges))
            state = _pack((first, list(edges)))
            await self.store.put(f"{self.job}.state.{progress.states}.{index}", state)
        await self._commit(progress)
        return progress

    async def _commit(self, progress: _JobCheckpoint) -> None:
        key = f"{self.job}.progress"
        try:
            self.revision = await self.store.put(key, _pack(progress), expect=self.revision)
        except Conflict:
            raise Superseded(self.job) from None
        await self.store.purge(key, before=self.revision)
        self.saved = progress

    async def _replicas(self) -> list[Member]:
        return await self.fleet.workers(self.role, "superstep", timeout=None)

    async def run(self, progress: _JobCheckpoint) -> dict[Id, Any]:
        self.saved, rollbacks = progress, 0
        while True:
            start = self.saved
            try:
                return await self._attempt(start, await self._replicas())
            except _PartitionLost:
                rollbacks = rollbacks + 1 if self.saved is start else 1
                self.fleet.emit(
                    "vertices_rolled_back", job=self.job, superstep=self.saved.superstep
                )
                if rollbacks > MAX_ROLLBACKS:
                    raise WorkflowError(
                        f"Replicas of {self.role} were lost {rollbacks} times after superstep "
                        f"{start.superstep}. Look in their logs for what the program does to them."
                    ) from None

    async def _attempt(self, progress: _JobCheckpoint, replicas: list[Member]) -> dict[Id, Any]:
        count = len(progress.mail)
        blank = _SuperstepRequest(self.program.__name__, self.job, os.urandom(8).hex(), 0, count)
        restore = progress.states
        for superstep in range(progress.superstep, self.recursion_limit):
            due = (superstep + 1) % self.checkpoint_every == 0
            order = msgspec.structs.replace(
                blank,
                round=_pack(
                    Superstep(superstep, self.vertex_count, self.parameters, progress.aggregated)
                ),
                restore=restore,
                save=f"{blank.attempt}-{superstep}" if due else "",
            )
            reports, restore = await self._ask(replicas, order, progress.mail), ""
            mail = [[r.mail[index] for r in reports if r.mail[index]] for index in range(count)]
            if not any(mail) and not any(report.awake for report in reports):
                kind = dict[Id, declared_types(self.program)[0] | None]  # type: ignore[valid-type, misc]
                parts = await self._ask(replicas, blank, mail)
                return {id: v for part in parts for id, v in _unpack(part.values, kind).items()}
            progress = _JobCheckpoint(progress.fingerprint, order.save, mail, superstep + 1)
            for report in reports:
                merge_aggregates(self.program, progress.aggregated, _unpack(report.aggregates, Any))
            if due:
                await self._commit(progress)
                oldest = min(report.saved for report in reports)
                await self.store.purge(f"{self.job}.state.*.*", before=oldest)
        raise GraphRecursionError(self.recursion_limit, [self.program.__name__])

    async def _ask(
        self, replicas: list[Member], order: _SuperstepRequest, mail: list[list[bytes]]
    ) -> list[_PartitionReport]:
        """The barrier: every partition's report, unless a replica is lost first."""
        calls: asyncio.Future[Any] = asyncio.gather(
            *(
                self.fleet.call(
                    replicas[index % len(replicas)].id,
                    "superstep",
                    msgspec.structs.replace(order, partition=index, mail=letters),
                    returns=_PartitionReport | None,
                )
                for index, letters in enumerate(mail)
            ),
            return_exceptions=True,
        )
        serving = replicas[: len(mail)]
        lost: asyncio.Future[Any] = asyncio.ensure_future(
            self.fleet.until(
                lambda view: not all(_is_serving(view.members.get(m.id), m) for m in serving)
            )
        )
        try:
            await asyncio.wait([calls, lost], return_when=asyncio.FIRST_COMPLETED)
            if lost.done() or None in calls.result():
                raise _PartitionLost
        finally:
            calls.cancel()
            lost.cancel()
        reports: list[Any] = calls.result()
        for error in reports:
            if isinstance(error, BaseException):
                raise error
        return reports

    async def clear(self) -> None:
        await self.store.purge(f"{self.job}.progress")
        await self.store.purge(f"{self.job}.>")
        with contextlib.suppress(CoveyError):
            await self.fleet.gather(self.role, "forget", self.job, timeout=5)


@either_way
async def run_vertices_on(
    fleet: Fleet,
    role: str,
    program: Program,
    edges: Edges,
    *,
    values: Mapping[Id, Any] | None = None,
    parameters: Any = None,
    directed: bool = True,
    recursion_limit: int = MAX_SUPERSTEPS,
    checkpoint_every: int = 10,
    job: str = "",
) -> dict[Id, Any]:
    """Run a vertex program over a role's replicas. Other arguments are as for `run_vertices`.

    Args:
        fleet: The fleet that the role belongs to.
        role: A role made by `vertex_agent`.
        checkpoint_every: The number of supersteps between checkpoints.
        job: A name by which the same call resumes from the last checkpoint if the caller dies.
            Inside a node the job is named for you.

    Raises:
        InvalidGraph: The edges or `checkpoint_every` are invalid.
        InvalidValue: A value or message cannot be stored as its declared type.
        GraphMismatch: The job was begun with another program or input.
        GraphRecursionError: The program reached `recursion_limit`.
        Superseded: Another caller took the job over.
        WorkflowError: Replicas were lost too many times after one checkpoint.
    """
    if checkpoint_every < 1:
        raise InvalidGraph(f"`checkpoint_every` is {checkpoint_every}. Use 1 or more.")
    adjacency = await asyncio.to_thread(adjacency_of, edges, values or (), directed=directed)
    job = job or (get_runtime().key_for("<vertices>") if in_run() else "")
    driver = _VertexCoordinator(
        fleet,
        await _store(fleet),
        role,
        program,
        key_token(job or os.urandom(16).hex()),
        parameters,
        len(adjacency),
        checkpoint_every,
        recursion_limit,
    )
    try:
        result = await driver.run(await driver.begin(adjacency, dict(values or {})))
    except BaseException:
        if not job:  # with no name, nobody can come back for it
            with contextlib.suppress(CoveyError):
                await driver.clear()
        raise
    await driver.clear()
    return result
