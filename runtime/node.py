"""What every participant has, agent or client: a name, a connection, a view and links."""

import inspect
from collections.abc import Callable
from typing import Any

import msgspec
from nats.aio.msg import Msg

from covey.protocol import CoveyError, Failure, Subjects, check_name, decode, encode
from covey.protocol.envelope import correlation_ids
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.links import Links
from covey.runtime.events import EventLog
from covey.runtime.membership.registry import Registry
from covey.runtime.stats import Stats


class _Answer(msgspec.Struct, omit_defaults=True):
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
        self.commands: dict[str, Callable[[Any], Any]] = {"ping": lambda _: None}
        self.registry.on_change.append(self.links.reroute)

    async def start(self) -> None:
        await self.links.start()
        await self.connection.subscribe(self.subjects.control(self.me, "*"), self._commanded)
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
        answer: _Answer = decode(reply.data, _Answer)
        if answer.failure:
            raise answer.failure.error(peer)
        return decode(answer.value, returns)

    def _commanded(self, message: Msg) -> None:
        if message.reply and (command := self.commands.get(message.subject.rpartition(".")[2])):
            self.services.spawn(self._obey(command, message))

    async def _obey(self, command: Callable[[Any], Any], message: Msg) -> None:
        try:
            value = command(decode(message.data))
            answer = encode(
                _Answer(msgspec.Raw(encode(await value if inspect.isawaitable(value) else value)))
            )
            if len(answer) > self.connection.max_message:
                raise CoveyError(f"The answer has {len(answer):,} bytes, too many for one message.")
        except Exception as error:
            answer = encode(_Answer(msgspec.Raw(b"null"), Failure.of(error)))
        self.connection.publish(message.reply, answer)
