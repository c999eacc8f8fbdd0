"""Drives a vertex program, as one turn of keyed work in a replica of its role.

The driver holds the barrier between supersteps. When a partition or the driver is lost, all go back
to the last checkpoint, and the living share out the work. A job's keys in the store are `call`, its
`input` until that is split into `edges` and `state`, `progress`, and at last its `result`.
"""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from covey.protocol import (
    BusError,
    Conflict,
    CoveyError,
    Failure,
    Member,
    RemoteError,
    StorageFull,
    suggest,
)
from covey.runtime import Context, Fleet, Store
from covey.runtime.durable.keyed import Rest, WorkTurn
from covey.workflows.errors import InvalidGraph, Superseded, WorkflowError
from covey.workflows.fleet.vertex_partitions import (
    PartitionReport,
    SuperstepRequest,
    pack,
    unpack,
    vertex_store,
)
from covey.workflows.vertex.program import (
    Adjacency,
    Id,
    Program,
    Superstep,
    merge_aggregates,
    split,
)

KIND = "vertices"
MAX_ROLLBACKS = 10  # to one checkpoint
# After this many, a job computes alone, and only a crash while it computes is counted.
_SUSPECT_ROLLBACKS = 2


class JobOutcome(Struct, omit_defaults=True):
    """How a job ended. At most one of the fields after `time` is set."""

    time: float = 0.0  # By the server's clock.
    partitions: int = 0  # It succeeded, and each of these has stored its values.
    out_of_supersteps: bool = False
    gave_up: str = ""
    raised: tuple[str, Failure] | None = None  # With the member that raised it.


class JobCall(Struct):
    """A job as it was accepted."""

    fingerprint: str
    program: str
    parameters: bytes
    vertex_count: int
    input_parts: int
    checkpoint_every: int
    recursion_limit: int
    outcome: JobOutcome | None = None

    def input_key(self, job: str, part: int) -> str:
        return f"{job}.input.{self.fingerprint}.{part}"


class JobCheckpoint(Struct):
    """A checkpoint: the name of the partitions' saved states, and what was in flight."""

    fingerprint: str
    states: str
    mail: list[list[bytes]]  # for each partition
    superstep: int = 0
    aggregated: dict[str, Any] = {}
    rollbacks: int = 0  # To this one. The count is stored, since the driver may be lost too.


class _PartitionLost(Exception):
    pass


def _is_leaving(member: Member | None) -> bool:
    return member is not None and member.state in ("draining", "stopped")


async def drive(programs: Mapping[str, Program], turn: WorkTurn, ctx: Context) -> Rest:
    fleet, job = ctx.fleet, turn.address.key
    store = await vertex_store(fleet)
    if not (entry := await store.get(f"{job}.call")):
        return Rest(state=None)
    call: JobCall = unpack(entry.value, JobCall)
    revision = entry.revision
    if not (outcome := call.outcome):
        # The supersteps take slots, in this replica too. The driver only waits for them.
        async with turn.waiting():
            if not (outcome := await _VertexDriver(fleet, store, turn, call, programs).finish()):
                return Rest(more=True)
            with contextlib.suppress(CoveyError):
                await fleet.gather(turn.address.role, "forget", job, timeout=5)
            ended = pack(replace(call, outcome=outcome))
            revision = await store.put(entry.key, ended, expect=revision)
    # What its caller has not collected by then is erased, as a finished task is.
    if (expiry := outcome.time + fleet.view.tasks.keep) > fleet.work.now():
        return Rest(state="done" if outcome.partitions else "failed", alarm=expiry)
    await store.purge(f"{job}.>", before=revision + 1)
    return Rest(state=None)


def _split_input(data: bytes, count: int) -> list[tuple[bytes, bytes]]:
    """Each partition's edges and first state. Values are passed on unread."""
    _, _, adjacency, values = unpack(data, tuple[str, Raw, Adjacency, dict[Id, Raw]])
    parts = zip(split(adjacency, count), split(values, count), strict=True)
    return [(pack(edges), pack((first, list(edges)))) for edges, first in parts]


class _VertexDriver:
    def __init__(
        self,
        fleet: Fleet,
        store: Store,
        turn: WorkTurn,
        call: JobCall,
        programs: Mapping[str, Program],
    ) -> None:
        self.fleet, self.store, self.turn, self.call = fleet, store, turn, call
        self.job, self.role, self.programs = turn.address.key, turn.address.role, programs
        self.saved: JobCheckpoint | None = None
        self.revision = 0

    async def finish(self) -> JobOutcome | None:
        """None if this replica is stopping, so that another must go on."""
        try:
            outcome = await self._run()
        except (BusError, Superseded):
            raise  # These are no fault of the job's, so its turn is repeated.
        except RemoteError as error:
            if error.type_name == StorageFull.__name__:
                raise
            failure = Failure(error.type_name, error.message, error.traceback)
            outcome = JobOutcome(raised=(error.member, failure))
        except Exception as error:
            outcome = JobOutcome(raised=(self.fleet.id, Failure.of(error, raised=True)))
        if outcome and self.saved:
            # A driver that has been replaced stops here.
            await self._commit(replace(self.saved, rollbacks=0))
        return outcome and replace(outcome, time=self.fleet.work.now())

    async def _run(self) -> JobOutcome | None:
        if self.turn.convicted:
            await self.turn.progressed()
            return self._give_up("again and again")
        if (name := self.call.program) not in self.programs:
            known = suggest(name, self.programs)
            raise InvalidGraph(f"{self.fleet.id} has no program {name!r}. {known}")
        await self._begin()
        lost = self.turn.adopted and bool(self.turn.record.crashes)
        while not self._is_stopping():
            assert self.saved
            if lost and await self._is_to_blame(self.saved):
                await self._commit(start := replace(self.saved, rollbacks=self.saved.rollbacks + 1))
                self.fleet.emit("vertices_rolled_back", job=self.job, superstep=start.superstep)
                if (count := start.rollbacks) > MAX_ROLLBACKS:
                    return self._give_up(f"{count} times after superstep {start.superstep}")
            replicas = await self._replicas()
            with contextlib.suppress(_PartitionLost):
                return await self._attempt(self.saved, replicas)
            # A deployment is not held against the program.
            lost = not any(_is_leaving(self.fleet.view.members.get(m.id)) for m in replicas)
        return None

    def _suspect_key(self, progress: JobCheckpoint) -> str:
        if progress.rollbacks < _SUSPECT_ROLLBACKS:
            return ""
        return f"{self.job}.computing.{progress.states}-{progress.rollbacks}"

    async def _is_to_blame(self, progress: JobCheckpoint) -> bool:
        key = self._suspect_key(progress)
        return not key or await self.store.get(f"{key}.*") is not None

    def _is_stopping(self) -> bool:
        return self.turn.stopping or _is_leaving(self.fleet.view.members.get(self.fleet.id))

    def _give_up(self, how_often: str) -> JobOutcome:
        remedy = "Look in their logs for what the program does to them."
        return JobOutcome(gave_up=f"Replicas of {self.role} were lost {how_often}. {remedy}")

    async def _begin(self) -> None:
        """Find the last checkpoint, or make the first. Writing it fences any earlier driver."""
        if stored := await self.store.get(f"{self.job}.progress"):
            progress: JobCheckpoint = unpack(stored.value, JobCheckpoint)
            self.revision = stored.revision
        else:
            progress = await self._partition()
        await self._commit(progress)
        await self.store.purge(f"{self.job}.input.*.*")

    async def _partition(self) -> JobCheckpoint:
        data = bytearray()
        for part in range(self.call.input_parts):
            if not (entry := await self.store.get(self.call.input_key(self.job, part))):
                raise WorkflowError("The job's input is no longer stored. Run it again.")
            data += entry.value
        count, states = len(await self._replicas()), os.urandom(8).hex()
        parts = await asyncio.to_thread(_split_input, bytes(data), count)
        for index, (edges, state) in enumerate(parts):
            await self.store.put(f"{self.job}.edges.{count}.{index}", edges)
            await self.store.put(f"{self.job}.state.{states}.{index}", state)
        return JobCheckpoint(self.call.fingerprint, states, [[] for _ in range(count)])

    async def _commit(self, progress: JobCheckpoint) -> None:
        key = f"{self.job}.progress"
        try:
            self.revision = await self.store.put(key, pack(progress), expect=self.revision)
        except Conflict:
            raise Superseded(self.job) from None
        await self.store.purge(key, before=self.revision)
        self.saved = progress

    async def _replicas(self) -> list[Member]:
        return await self.fleet.workers(self.role, "superstep", timeout=None)

    async def _attempt(self, progress: JobCheckpoint, replicas: list[Member]) -> JobOutcome:
        call, count = self.call, len(progress.mail)
        blank = SuperstepRequest(call.program, self.job, os.urandom(8).hex(), 0, count)
        restore, parameters = progress.states, Raw(call.parameters)
        for superstep in range(progress.superstep, call.recursion_limit):
            # A suspect keeps each superstep, since the real culprit may strike before the next.
            suspect = self._suspect_key(progress)
            due = bool(suspect) or (superstep + 1) % call.checkpoint_every == 0
            order = replace(
                blank,
                round=pack(
                    Superstep(superstep, call.vertex_count, parameters, progress.aggregated)
                ),
                restore=restore,
                save=f"{blank.attempt}-{superstep}" if due else "",
                suspect=suspect,
            )
            reports, restore = await self._ask(replicas, order, progress.mail), ""
            mail = [[r.mail[index] for r in reports if r.mail[index]] for index in range(count)]
            if not any(mail) and not any(report.awake for report in reports):
                for index, report in enumerate(await self._ask(replicas, blank, mail)):
                    await self.store.put(f"{self.job}.result.{index}", report.values)
                return JobOutcome(partitions=count)
            progress = JobCheckpoint(progress.fingerprint, order.save, mail, superstep + 1)
            for report in reports:
                aggregates = unpack(report.aggregates, Any)
                merge_aggregates(self.programs[call.program], progress.aggregated, aggregates)
            members = self.fleet.view.members
            draining = self._is_stopping() or any(_is_leaving(members.get(m.id)) for m in replicas)
            if draining and not due:
                progress.states = f"{blank.attempt}-{superstep}"
                reports = await self._ask(replicas, replace(blank, save=progress.states), mail)
            if due or draining:
                await self._commit(progress)
                await self.turn.progressed()
                oldest = min(report.saved for report in reports)
                await self.store.purge(f"{self.job}.state.*.*", before=oldest)
            if draining:
                raise _PartitionLost
        return JobOutcome(out_of_supersteps=True)

    async def _ask(
        self, replicas: list[Member], order: SuperstepRequest, mail: list[list[bytes]]
    ) -> list[PartitionReport]:
        """The barrier: every partition's report, unless a replica is lost first."""
        calls: asyncio.Future[Any] = asyncio.gather(
            *(
                self.fleet.call(
                    replicas[index % len(replicas)].id,
                    "superstep",
                    replace(order, partition=index, mail=letters),
                    returns=PartitionReport | None,
                )
                for index, letters in enumerate(mail)
            ),
            return_exceptions=True,
        )
        serving = replicas[: len(mail)]
        lost: asyncio.Future[Any] = asyncio.ensure_future(
            self.fleet.until(lambda view: not all(map(view.holds, serving)))
        )
        try:
            await asyncio.wait([calls, lost], return_when=asyncio.FIRST_COMPLETED)
            if lost.done() or None in calls.result():
                raise _PartitionLost
        finally:
            calls.cancel()
            calls.add_done_callback(lambda done: done.cancelled() or done.exception())
            lost.cancel()
        reports: list[Any] = calls.result()
        for error in reports:
            if isinstance(error, BaseException):
                raise error
        return reports
