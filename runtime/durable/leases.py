"""Who holds a lease, and whether it still does. Members and clients hold leases alike."""

import asyncio

from msgspec import Struct

from covey.runtime.bus.connection import NoResponders, Unanswered
from covey.runtime.membership.node import Node
from covey.runtime.membership.view import View

# A client has no heartbeats. It is lost after this many seconds without a connection, which lets
# it outlast a restart of the server, or with a connection but no answer.
_CLIENT_GONE, _CLIENT_SILENT = 2.0, 30.0
_PING_EVERY = 0.25


class Holder(Struct, frozen=True, array_like=True, gc=False):
    """A member's incarnation, or a client, whose `incarnation` is empty."""

    member: str
    incarnation: str = ""
    view: int = 0  # A view with this sequence or a later one knows the incarnation.

    def is_lost_in(self, view: View) -> bool:
        """For a member. One that a lagging view has not heard of yet is not lost."""
        known = view.members.get(self.member)
        if known and known.incarnation == self.incarnation:
            return not known.alive
        return view.sequence >= self.view


class Leases:
    """A wrong "lost" can repeat work but never corrupt it, because every write is fenced."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._checks: dict[str, asyncio.Task[bool]] = {}

    @property
    def holder(self) -> Holder:
        """This process."""
        view, me = self._node.registry.view, self._node.me
        if member := view.members.get(me):
            return Holder(me, member.incarnation, view.revisions[me])
        return Holder(me)

    async def is_held(self, holder: Holder) -> bool:
        """For a client that does not answer, this takes as long as it takes to give it up."""
        if holder.incarnation:
            return not holder.is_lost_in(self._node.registry.view)
        if (client := holder.member) == self._node.me:
            return True
        if client not in self._checks:
            check = self._checks[client] = self._node.services.spawn(self._answers(client))
            check.add_done_callback(lambda _: self._checks.pop(client))
        return await asyncio.shield(self._checks[client])

    async def until_lost(self, holder: Holder) -> None:
        if holder.incarnation:
            await self._node.registry.until(holder.is_lost_in)
        while await self.is_held(holder):
            await asyncio.sleep(_PING_EVERY)

    async def _answers(self, client: str) -> bool:
        node, now = self._node, self._node.services.clock.monotonic
        began = now()
        while True:
            try:
                await node.command(client, "ping")
            except Unanswered as silence:
                if not node.connection.connected:
                    return True  # A process that is cut off itself blames nobody.
                gone = isinstance(silence, NoResponders)
                if now() - began > (_CLIENT_GONE if gone else _CLIENT_SILENT):
                    return False
                await asyncio.sleep(_PING_EVERY)
            else:
                return True
