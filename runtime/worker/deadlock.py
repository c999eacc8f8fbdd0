"""Fails nested calls that are deadlocked, by collecting the wait-for graph from other members."""

import asyncio

from covey.protocol import CoveyError, Deadlock
from covey.runtime.membership.node import Node
from covey.runtime.worker.executor import Executor
from covey.runtime.worker.responder import Responder
from covey.runtime.worker.wait_graph import Waits, Work, cycle_through, stuck

_CHECK_EVERY = 0.25


class DeadlockDetector:
    def __init__(self, node: Node, executor: Executor, responder: Responder) -> None:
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
        return Waits(running, [job.request.correlation_id for job in self._executor.queued])

    async def _break_deadlock(self) -> None:
        me, before = self._node.me, self._blocked
        self._blocked = set()
        executor = self._executor
        if not any(job.request.chain for job in executor.queued) or not all(
            job.nested for job in executor.running if job.slots
        ):
            return
        waits = await self._collect_graph()
        # The graph is not a consistent snapshot, so work must be blocked in two in a row.
        self._blocked = stuck(waits)
        blocked = self._blocked & before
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
                for needs in jobs.running.values()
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
