"""Fails nested calls that are deadlocked, by collecting the wait-for graph from other members."""

import asyncio

from covey.protocol import CoveyError, Deadlock
from covey.runtime.core.job import Job
from covey.runtime.durable.actors.host import ActorHost
from covey.runtime.membership.node import Node
from covey.runtime.worker.executor import Executor
from covey.runtime.worker.responder import Responder
from covey.runtime.worker.wait_graph import Waits, Work, cycle_of_keys, cycle_through, stuck

_CHECK_EVERY = 0.25
_ACTOR = "actor "  # No request's id begins so.


class DeadlockDetector:
    def __init__(
        self, node: Node, executor: Executor, responder: Responder, actors: ActorHost | None
    ) -> None:
        self._actors = actors
        self._node, self._executor, self._responder = node, executor, responder
        self._blocked: set[Work] = set()
        node.commands.register("waits", lambda _: self._waits())

    async def run(self) -> None:
        while True:
            await self._responder.until_busy()
            await asyncio.sleep(_CHECK_EVERY)
            await self._break_deadlock()

    def _waits(self) -> Waits:
        running = {
            job.request.correlation_id: [(m, n.id) for n in job.nested or () for m in n.awaited()]
            for job in self._executor.running
            if job.slots
        }
        me, keyed = self._node.me, dict[str, list[Work]]()
        for name, holder, current, nested in self._actors.waits() if self._actors else ():
            actor = _ACTOR + name
            if current:
                keyed[actor] = [(me, current.request.correlation_id)]
            elif holder:
                keyed[actor] = [(holder, actor)]
            keyed |= {job.request.correlation_id: [(me, actor)] for job in nested}
        return Waits(running, [job.request.correlation_id for job in self._executor.queued], keyed)

    async def _break_deadlock(self) -> None:
        before = self._blocked
        self._blocked = set()
        executor = self._executor
        needs_slot = any(job.request.chain for job in executor.queued) and all(
            job.nested for job in executor.running if job.slots
        )
        if not needs_slot and not self._needing_keys():
            return
        waits = await self._collect_graph()
        # The graph is not a consistent snapshot, so work must be blocked in two in a row.
        self._blocked = stuck(waits)
        blocked = self._blocked & before
        if not self._break_cycles_of_keys(waits, blocked) and needs_slot:
            self._break_cycle_of_slots(waits, blocked)

    def _needing_keys(self) -> list[Job]:
        """The nested calls whose actors are held by something that may be waiting too."""
        waits = self._actors.waits() if self._actors else ()
        return [
            job
            for _, holder, current, jobs in waits
            if holder or (current and current.nested)
            for job in jobs
        ]

    def _break_cycles_of_keys(self, waits: dict[str, Waits], blocked: set[Work]) -> bool:
        found = False
        for job in self._needing_keys():
            work = self._node.me, job.request.correlation_id
            cycle = cycle_of_keys(work, waits, blocked) if work in blocked else []
            actors = [id.removeprefix(_ACTOR) for _, id in cycle if id.startswith(_ACTOR)]
            calls = [
                (m, id) for m, id in cycle if id in waits[m].keyed and not id.startswith(_ACTOR)
            ]
            # Every member on the cycle sees it, and they agree on the one call that fails.
            if cycle and work == max(calls):
                names = " -> ".join([*dict.fromkeys(actors), actors[0]])
                error = Deadlock(
                    f"Actors wait on each other's keys: {names}. A turn holds its key while it "
                    "awaits, so use `ctx.send`, or call a handler that is `read_only`."
                )
                self._executor.fail(job, error)
                found = True
        return found

    def _break_cycle_of_slots(self, waits: dict[str, Waits], blocked: set[Work]) -> None:
        me, executor = self._node.me, self._executor
        if cycle := cycle_through(me, waits, blocked):
            error = Deadlock(
                f"Agents wait on each other with no free slot: {' -> '.join(cycle)}. "
                "Raise their `concurrency`, or break the cycle of calls."
            )
            for job in executor.queued:
                if job.request.chain and (me, job.request.correlation_id) in blocked:
                    executor.fail(job, error)

    async def _collect_graph(self) -> dict[str, Waits]:
        waits = {self._node.me: self._waits()}
        while (
            unasked := {
                member
                for jobs in waits.values()
                for needs in (*jobs.running.values(), *jobs.keyed.values())
                for member, _ in needs
            }
            - waits.keys()
        ):
            waits.update(zip(unasked, await asyncio.gather(*map(self._ask, unasked)), strict=True))
        return waits

    async def _ask(self, member: str) -> Waits:
        try:
            waits: Waits = await self._node.command(member, "waits", returns=Waits)
        except CoveyError:
            return Waits({}, [])
        return waits
