"""Commands go straight to a process, outside the topology and its handlers' slots."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from covey.protocol import CoveyError, Failure, decode, encode
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.transport import BusMessage

Command = Callable[[Any], Any]


class _CommandReply(msgspec.Struct, omit_defaults=True):
    value: msgspec.Raw
    failure: Failure | None = None


class Commands:
    """The commands that one process answers, by name."""

    def __init__(self) -> None:
        self._commands: dict[str, Command] = {}

    def register(self, name: str, command: Command) -> None:
        """Answer `name` with `command`, which takes one argument and may be async."""
        self._commands[name] = command

    def get(self, name: str) -> Command | None:
        return self._commands.get(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._commands)

    def dispatch(self, connection: Connection, message: BusMessage) -> None:
        """Answer a message if it asks for one of these commands."""
        if message.reply and (command := self.get(message.subject.rpartition(".")[2])):
            connection.services.spawn(_answer(connection, command, message))


def read_reply(data: bytes, peer: str, returns: Any) -> Any:
    """The value that a peer's command returned. Raises what the command raised."""
    answer: _CommandReply = decode(data, _CommandReply)
    if answer.failure:
        raise answer.failure.error(peer)
    return decode(answer.value, returns)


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
