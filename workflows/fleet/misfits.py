"""Finds the unfinished threads that a graph could not go on with."""

import asyncio
from collections.abc import AsyncIterator

from covey.runtime import Fleet
from covey.runtime.migration.steps import has_store
from covey.runtime.worker.misfits import Misfit
from covey.workflows.engine.recorder import Recorder
from covey.workflows.errors import GraphMismatch
from covey.workflows.fleet.saver import KIND, JetStreamSaver
from covey.workflows.graph.plan import Blueprint
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import TOP
from covey.workflows.log.thread import call_name

_AT_ONCE = 256


async def thread_misfits(graph: Blueprint, fleet: Fleet, role: str) -> AsyncIterator[Misfit]:
    """Each thread is loaded as it would be to resume it, but no node runs."""
    if not await has_store(fleet, "threads"):
        return
    saver = JetStreamSaver(fleet)

    async def problem_of(thread_id: str) -> str:
        journal = Journal(saver, thread_id)
        await journal.refresh()
        try:
            _load(graph, journal, TOP)
        except GraphMismatch as mismatch:
            return mismatch.problem
        return ""

    for state in ("running", "paused"):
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
    """A graph that a node calls from its own code is unknown until then, and is not checked."""
    recorder, frame = Recorder(graph, journal, name), journal.thread.frames[name]
    values = recorder.values(frame)
    recorder.work(frame)
    if name == TOP:
        recorder.check_new_fields(values)
    for node in graph.nodes.values() if frame.children else ():
        if subgraph := getattr(node.action.function, "blueprint", None):
            for child in frame.children:
                if child.rpartition(":")[0] == call_name(name, node.name, 0, "").rpartition(":")[0]:
                    _load(subgraph, journal, child)
