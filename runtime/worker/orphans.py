"""Cancels jobs whose callers are gone."""

import asyncio
from collections import Counter

from covey.runtime.bus.connection import NoResponders
from covey.runtime.membership.node import Node
from covey.runtime.membership.view import View
from covey.runtime.worker.responder import Responder

_CHECK_EVERY = 0.25
# A client misses a ping whenever it reconnects, so it is gone only after this many in a row.
_MISSED_PINGS = 6


class OrphanReaper:
    def __init__(self, node: Node, responder: Responder) -> None:
        self._node, self._responder = node, responder
        self._view = node.registry.view
        self._missed: Counter[str] = Counter()
        node.registry.on_change(self._view_changed)

    async def run(self) -> None:
        while True:
            await self._responder.until_busy()
            await asyncio.sleep(_CHECK_EVERY)
            await self._ping_clients()

    def _view_changed(self, view: View) -> None:
        if lost := view.lost_since(self._view):
            self._responder.cancel_from(set(lost))
        self._view = view

    async def _ping_clients(self) -> None:
        """Clients have no heartbeats, but the server knows when one is no longer subscribed."""
        long_ago = self._node.services.clock.monotonic() - _CHECK_EVERY
        senders = {
            job.request.sender for job in self._responder.jobs.values() if job.began < long_ago
        }
        clients = sorted(senders - self._view.members.keys())
        pings = (self._node.command(client, "ping", timeout=_CHECK_EVERY) for client in clients)
        replies = await asyncio.gather(*pings, return_exceptions=True)
        gone = [c for c, r in zip(clients, replies, strict=True) if isinstance(r, NoResponders)]
        self._missed = Counter({client: self._missed[client] + 1 for client in gone})
        self._responder.cancel_from({c for c in gone if self._missed[c] >= _MISSED_PINGS})
