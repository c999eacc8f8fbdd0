"""While an agent has work, looks for jobs that will never be of use: orphaned or deadlocked."""

import asyncio
from collections import Counter
from time import monotonic

from covey.protocol import CoveyError, Deadlock
from covey.runtime.bus.connection import NoResponders
from covey.runtime.membership.node import Node
from covey.runtime.membership.view import View
from covey.runtime.worker.deadlock import Waits, Work, cycle_through, stuck
from covey.runtime.worker.executor import Executor
from covey.runtime.worker.responder import Responder

_EVERY = 0.25
# A client is absent for a moment whenever it reconnects.
_ABSENCES = 6


class Patrol:
    def __init__(self, node: Node, executor: Executor, responder: Responder) -> None:
        self._node, self._executor, self._responder = node, executor, responder
        self._view = node.registry.view
        self._absences: Counter[str] = Counter()
        self._blocked: set[Work] = set()
        self._working = asyncio.Event()
        responder.on_job = self._working.set
        node.commands.register("waits", lambda _: self._waits())
        node.registry.on_change(self._view_changed)

    async def run(self) -> None:
        while await self._working.wait():
            await asyncio.sleep(_EVERY)
            await self._cancel_orphans()
            await self._break_deadlock()
            if not self._responder.jobs:
                self._working.clear()

    def _view_changed(self, view: View) -> None:
        if lost := view.lost_since(self._view):
            self._responder.cancel_from(set(lost))
        self._view = view

    async def _cancel_orphans(self) -> None:
        """Clients have no heartbeats, but the server knows when one is no longer subscribed."""
        long_ago = monotonic() - _EVERY
        senders = {
            job.request.sender for job in self._responder.jobs.values() if job.began < long_ago
        }
        clients = [sender for sender in senders if sender not in self._view.members]
        pings = (self._node.command(client, "ping", timeout=_EVERY) for client in clients)
        replies = await asyncio.gather(*pings, return_exceptions=True)
        gone = [c for c, r in zip(clients, replies, strict=True) if isinstance(r, NoResponders)]
        self._absences = Counter({client: self._absences[client] + 1 for client in gone})
        self._responder.cancel_from({c for c in gone if self._absences[c] >= _ABSENCES})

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
        waits = await self._survey()
        # The survey is not of one instant, so only what two in a row agree on is believed.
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

    async def _survey(self) -> dict[str, Waits]:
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
