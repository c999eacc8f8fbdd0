"""What every participant has, agent or client: a name, a connection, a view and links."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from covey.protocol import Subjects, check_name, encode
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.links import Links
from covey.runtime.core.counters import Stats
from covey.runtime.core.tracing import Tracer
from covey.runtime.membership.commands import Commands, read_reply
from covey.runtime.membership.registry import Registry
from covey.runtime.storage.budgets import Budgets
from covey.runtime.storage.events import EventLog
from covey.runtime.storage.stores import Stores


class Node:
    """One process's place in a fleet. Its clock and transport are those of its connection."""

    def __init__(
        self, connection: Connection, fleet: str, me: str, tracer: Tracer | None = None
    ) -> None:
        self.me = me
        self.connection, self.services = connection, connection.services
        self.subjects = Subjects(fleet)
        self.stats = Stats()
        self.ids = self.services.system.ids()
        self.registry = Registry(connection, self.subjects)
        self.budgets = Budgets(
            connection, self.subjects, lambda: self.registry.view.tasks, self._measure_room
        )
        self.stores = Stores(connection, self.subjects, self.budgets)
        self.links = Links(connection, self.subjects, me, self.registry.view, self.stats)
        self.events = EventLog(connection, self.subjects, me)
        self.commands = Commands()
        self.commands.register("ping", lambda _: None)
        self.registry.on_change(self.links.reroute)
        self.tracer = tracer

    async def start(self, *, any_format: bool = False) -> None:
        await self.links.start()
        dispatch = partial(self.commands.dispatch, self.connection)
        await self.connection.subscribe(self.subjects.control(self.me, "*"), dispatch)
        await self.registry.start(any_format=any_format)

    async def command(
        self,
        peer: str,
        name: str,
        argument: Any = None,
        *,
        returns: Any = Any,
        timeout: float = 1.0,
    ) -> Any:
        """Run one of another process's commands. Raises Unanswered if it does not reply."""
        subject = self.subjects.control(check_name(peer, "member"), name)
        reply = await self.connection.request(subject, encode(argument), timeout=timeout)
        return read_reply(reply.data, peer, returns)

    async def _measure_room(self) -> None:
        if (room := await self.events.measure_room()) != self.registry.view.tasks.room:
            await self.registry.update_tasks(lambda old: replace(old, room=room))
