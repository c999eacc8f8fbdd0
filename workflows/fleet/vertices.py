"""A vertex program over a role's replicas: the role's agent, and the call that starts a job."""

import asyncio
import contextlib
import hashlib
import math
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from covey.protocol import Conflict, CoveyError, key_token
from covey.protocol.limits import MIB
from covey.runtime import Agent, Context, Fleet, Store
from covey.runtime.core.bridge import either_way
from covey.runtime.durable.keyed import Address, Rest, WorkTurn
from covey.workflows.engine.runtime import get_runtime, in_run
from covey.workflows.errors import (
    GraphMismatch,
    GraphRecursionError,
    InvalidGraph,
    Superseded,
    WorkflowError,
)
from covey.workflows.fleet.vertex_driver import KIND, JobCall, JobCheckpoint, drive
from covey.workflows.fleet.vertex_partitions import (
    PartitionHost,
    PartitionReport,
    SuperstepRequest,
    pack,
    unpack,
    vertex_store,
)
from covey.workflows.vertex.local import MAX_SUPERSTEPS
from covey.workflows.vertex.program import Edges, Id, Program, adjacency_of, declared_types

_INPUT_PART = 16 * MIB


def vertex_agent(role: str, *programs: Program) -> Agent:
    """Return an agent for `role`, whose replicas hold partitions for the Vertex `programs`."""
    agent, by_name = Agent(role), {program.__name__: program for program in programs}

    async def run_job(turn: WorkTurn, ctx: Context) -> Rest:
        return await drive(by_name, turn, ctx)

    agent.keyed(KIND, run_job)

    @agent.on_start
    async def prepare(ctx: Context) -> None:
        ctx.state.vertices = PartitionHost(ctx.fleet, by_name)

    @agent.handler
    async def superstep(order: SuperstepRequest, ctx: Context) -> PartitionReport | None:
        replica: PartitionHost = ctx.state.vertices
        return await replica.obey(order)

    @agent.handler
    async def forget(job: str, ctx: Context) -> None:
        ctx.state.vertices.forget(job)

    return agent


async def _accept(fleet: Fleet, store: Store, job: str, call: JobCall, given: bytes) -> None:
    """Store a call, unless the same one is under way or has a result. A failed one begins again."""
    while True:
        entry, progress = await store.get(f"{job}.call"), await store.get(f"{job}.progress")
        earlier: JobCall | None = unpack(entry.value, JobCall) if entry else None
        begun = unpack(progress.value, JobCheckpoint) if progress else earlier
        if begun and begun.fingerprint != call.fingerprint:
            raise GraphMismatch(job, "it was begun with another program or input.")
        if earlier and (not earlier.outcome or earlier.outcome.partitions):
            return
        if not progress:
            await fleet.budgets.admit("vertices", len(given))
            for part in range(call.input_parts):
                data = given[part * _INPUT_PART : (part + 1) * _INPUT_PART]
                await store.put(call.input_key(job, part), data)
        with contextlib.suppress(Conflict):
            await store.put(f"{job}.call", pack(call), expect=entry.revision if entry else 0)
            return


async def _ended(store: Store, job: str) -> tuple[JobCall, int]:
    """The call once it has an outcome, and its revision."""
    changed = asyncio.Event()
    unwatch = store.watch(f"{job}.call", changed.set)
    try:
        while entry := await store.get(f"{job}.call"):
            if (call := unpack(entry.value, JobCall)).outcome:
                return call, entry.revision
            await changed.wait()
            changed.clear()
    finally:
        unwatch()
    raise Superseded(job)


async def _values(store: Store, job: str, call: JobCall, program: Program) -> dict[Id, Any]:
    assert call.outcome
    if call.outcome.out_of_supersteps:
        raise GraphRecursionError(call.recursion_limit, [call.program])
    if call.outcome.gave_up:
        raise WorkflowError(call.outcome.gave_up)
    if call.outcome.raised:
        member, failure = call.outcome.raised
        raise failure.error(member)
    kind = dict[Id, declared_types(program)[0] | None]  # type: ignore[valid-type, misc]
    values: dict[Id, Any] = {}
    for index in range(call.outcome.partitions):
        if not (entry := await store.get(f"{job}.result.{index}")):
            raise Superseded(job)
        values |= unpack(entry.value, kind)
    return values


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
    """Run a vertex program over a role's replicas.

    Args:
        fleet: The fleet that the role belongs to.
        role: A role made by `vertex_agent`.
        program: A subclass of `Vertex` that the role was made with.
        edges: As for `run_vertices`.
        values: Initial values by id. It may add vertices that have no edge.
        parameters: What every vertex reads as `self.parameters`.
        directed: If false, each edge also leads back.
        recursion_limit: The most supersteps to run.
        checkpoint_every: The number of supersteps between checkpoints.
        job: A name by which the same call finds the job again, if its caller died or it failed.
            Inside a node the job is named for you.

    Raises:
        InvalidGraph: The edges or `checkpoint_every` are invalid.
        InvalidValue: A value or message cannot be stored as its declared type.
        GraphMismatch: The job was begun with another program or input.
        GraphRecursionError: The program reached `recursion_limit`.
        Superseded: Another caller collected the result first.
        StorageFull: The fleet's budget for vertex programs is used up.
        WorkflowError: Replicas were lost too many times after one checkpoint.
    """
    if checkpoint_every < 1:
        raise InvalidGraph(f"`checkpoint_every` is {checkpoint_every}. Use 1 or more.")
    adjacency = await asyncio.to_thread(adjacency_of, edges, values or (), directed=directed)
    job = job or (get_runtime().key_for("<vertices>") if in_run() else "")
    fleet.view.workers(role, "superstep")  # This raises if the role is unknown, or of another kind.
    given = pack((program.__name__, parameters, adjacency, dict(values or {})))
    call = JobCall(
        hashlib.sha256(given).hexdigest(),
        program.__name__,
        pack(parameters),
        len(adjacency),
        math.ceil(len(given) / _INPUT_PART),
        checkpoint_every,
        recursion_limit,
    )
    store, key = await vertex_store(fleet), key_token(job or os.urandom(16).hex())
    address = Address(kind=KIND, key=key, role=role)
    try:
        await fleet.work.deliver(address, partial(_accept, fleet, store, key, call, given))
        call, revision = await _ended(store, key)
        result = await _values(store, key, call, program)
    except BaseException:
        if not job:  # With no name, nobody can come back for it.
            with contextlib.suppress(CoveyError):
                await fleet.work.erase(address)
                await store.purge(f"{key}.>")
                await fleet.gather(role, "forget", key, timeout=1)
        raise
    await fleet.work.erase(address)
    await store.purge(f"{key}.>", before=revision + 1)
    return result
