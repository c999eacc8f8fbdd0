"""Finds the unfinished threads that a graph could not go on with."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial

from covey.protocol import CoveyError
from covey.runtime import Agent, Context, Fleet
from covey.runtime.migration.steps import has_store
from covey.runtime.worker.misfits import Misfit
from covey.workflows.engine.recorder import Recorder
from covey.workflows.errors import GraphMismatch
from covey.workflows.fleet.outline import Outline, outline_of, subgraphs
from covey.workflows.fleet.saver import KIND, JetStreamSaver
from covey.workflows.graph.plan import Blueprint
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import TOP
from covey.workflows.log.thread import UNFINISHED, call_name

_AT_ONCE = 256


def check_before_rolls(agent: Agent, graph: Blueprint) -> None:
    """A served graph is checked when it is the new code, and gives its outline as the old."""

    async def tell_outline(ctx: Context) -> None:
        ctx.fleet.commands.register("outline", lambda _: outline_of(graph))

    agent.on_start(tell_outline)
    agent.misfit_finders.append(partial(_misfits, graph))


async def _loses_nothing(graph: Blueprint, fleet: Fleet, role: str) -> bool:
    """Most rolls only change what nodes do, and then no thread has to be read."""
    versions = {m.code_version: m.id for m in fleet.members(role) if m.state == "ready"}
    asks = (fleet.command(id, "outline", returns=Outline, timeout=3) for id in versions.values())
    try:
        running = await asyncio.gather(*asks)
    except CoveyError:
        return False
    return bool(running) and all(map(outline_of(graph).covers, running))


async def _misfits(graph: Blueprint, fleet: Fleet, role: str) -> AsyncIterator[Misfit]:
    """Each thread is loaded as it would be to resume it, but no node runs."""
    if not await _loses_nothing(graph, fleet, role):
        async for misfit in thread_misfits(partial(_load, graph, name=TOP), fleet, role):
            yield misfit


async def thread_misfits(
    check: Callable[[Journal], None], fleet: Fleet, role: str
) -> AsyncIterator[Misfit]:
    """The role's unfinished threads for which `check` raises GraphMismatch."""
    if not await has_store(fleet, "threads"):
        return
    saver = JetStreamSaver(fleet)

    async def problem_of(thread_id: str) -> str:
        journal = await Journal.read(saver, thread_id)
        try:
            check(journal)
        except GraphMismatch as mismatch:
            return mismatch.problem
        return ""

    for state in UNFINISHED:
        cursor = ""
        while True:
            page, cursor = await fleet.work.page(
                KIND, role=role, state=state, cursor=cursor, limit=_AT_ONCE
            )
            ids = [listed.address.key for listed in page]
            for id, problem in zip(ids, await asyncio.gather(*map(problem_of, ids)), strict=True):
                if problem:
                    yield Misfit(f"{state} thread", id, problem)
            if not cursor:
                break


def _load(graph: Blueprint, journal: Journal, name: str) -> None:
    recorder, frame = Recorder(graph, journal, name), journal.thread.frames[name]
    values = recorder.values(frame)
    recorder.work(frame)
    if name == TOP:
        recorder.check_new_fields(values)
    for node, subgraph in subgraphs(graph) if frame.children else ():
        calls = call_name(name, node, 0, "").rpartition(":")[0]
        for child in frame.children:
            if child.rpartition(":")[0] == calls:
                _load(subgraph, journal, child)
