"""What every participant has, agent or client: a name, a connection, a view and links."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from covey.protocol import CoveyError, Failure, Subjects, check_name, decode, encode
from covey.protocol.envelope import correlation_ids
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.links import Links
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.counters import Stats
from covey.runtime.membership.registry import Registry
from covey.runtime.observability.tracing import tracer_for
from covey.runtime.storage.events import EventLog

Command = Callable[[Any], Any]


class _CommandReply(msgspec.Struct, omit_defaults=True):
    value: msgspec.Raw
    failure: Failure | None = None


class Node:
    def __init__(self, connection: Connection, fleet: str, me: str) -> None:
        self.me = me
        self.connection, self.services = connection, connection.services
        self.subjects = Subjects(fleet)
        self.stats = Stats()
        self.ids = correlation_ids()
        self.registry = Registry(connection, self.subjects)
        self.links = Links(connection, self.subjects, me, self.registry.view, self.stats)
        self.events = EventLog(connection, self.subjects, me)
        # Commands go straight to a process, outside the topology and its handlers' slots.
        self.commands: dict[str, Command] = {"ping": lambda _: None}
        self.registry.on_change.append(self.links.reroute)
        self.tracer = tracer_for(fleet, me)

    async def start(self) -> None:
        await self.links.start()
        obeying = partial(obey, self.connection, self.commands)
        await self.connection.subscribe(self.subjects.control(self.me, "*"), obeying)
        await self.registry.start()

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
        answer: _CommandReply = decode(reply.data, _CommandReply)
        if answer.failure:
            raise answer.failure.error(peer)
        return decode(answer.value, returns)


def obey(connection: Connection, commands: Mapping[str, Command], message: BusMessage) -> None:
    """Answer a message if it asks for one of `commands`."""
    if message.reply and (command := commands.get(message.subject.rpartition(".")[2])):
        connection.services.spawn(_answer(connection, command, message))


async def _answer(connection: Connection, command: Command, message: BusMessage) -> None:
    try:
        value = command(decode(message.data))
        answer = encode(
            _CommandReply(msgspec.Raw(encode(await value if inspect.isawaitable(value) else value)))
        )
        if len(answer) > connection.max_message:
            raise CoveyError(f"The answer has {len(answer):,} bytes, too many for one message.")
    except Exception as error:
        answer = encode(_CommandReply(msgspec.Raw(b"null"), Failure.of(error)))
    connection.publish(message.reply, answer)
