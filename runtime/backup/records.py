"""What a backup holds: a manifest, and the messages of each stream in order."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import msgspec
from msgspec import Struct

from covey.protocol import CoveyError, Subjects

_LENGTH = struct.Struct("<I")
# These describe the server that a stream was on, and the one that it is restored to has its own.
_SERVER_SPECIFIC = ("num_replicas", "placement", "max_consumers", "consumer_limits", "first_seq")
_DEFAULT_DUPLICATE_WINDOW = 120 * 10**9


class BackupError(CoveyError):
    """A backup cannot be written, read or restored."""


class SavedMessage(Struct, array_like=True, gc=False):
    subject: str
    sequence: int
    time: int  # in nanoseconds, by the server's clock
    headers: dict[str, str]
    data: bytes


class SavedStream(Struct):
    config: dict[str, Any]
    state: dict[str, Any]  # at least `messages`, `bytes` and `last_seq`

    @property
    def name(self) -> str:
        return str(self.config["name"])


class Manifest(Struct):
    """What a backup holds.

    Attributes:
        format: The version of the file's format.
        fleet: The fleet's name.
        time: When the backup began, in Unix time.
        streams: The settings and the size of each saved JetStream stream.
    """

    format: int
    fleet: str
    time: float
    streams: list[SavedStream]

    def stream(self, store: str) -> SavedStream | None:
        """The saved stream of the store with this name, such as "tasks", or None."""
        name = Subjects(self.fleet).stream(store)
        return next((stream for stream in self.streams if stream.name == name), None)

    @property
    def messages(self) -> int:
        """How many messages the saved streams hold in all."""
        return sum(stream.state["messages"] for stream in self.streams)


def portable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Only the settings that were chosen, since a server refuses any that it does not know."""
    metadata = {k: v for k, v in config.get("metadata", {}).items() if not k.startswith("_nats.")}
    chosen = {**config, "metadata": metadata}
    if chosen.get("duplicate_window") == _DEFAULT_DUPLICATE_WINDOW:
        del chosen["duplicate_window"]
    return {name: value for name, value in chosen.items() if value and name not in _SERVER_SPECIFIC}


def write_messages(file: IO[bytes], messages: Iterable[SavedMessage]) -> None:
    """Write each message as its length followed by a MessagePack array."""
    for message in messages:
        data = msgspec.msgpack.encode(message)
        file.write(_LENGTH.pack(len(data)) + data)


def read_messages(file: IO[bytes]) -> Iterator[SavedMessage]:
    decode = msgspec.msgpack.Decoder(SavedMessage).decode
    while length := file.read(_LENGTH.size):
        yield decode(file.read(int.from_bytes(length, "little")))
