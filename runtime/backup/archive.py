"""A backup: a zip file that holds a manifest, and a snapshot of each of a fleet's streams."""

import contextlib
import os
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from covey.protocol import BusError, CoveyError, Member, Subjects
from covey.runtime.backup import snapshots
from covey.runtime.backup.tasks import catch_up
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.joining import outsider_id
from covey.runtime.launching.server import private_server
from covey.runtime.membership.registry import Registry
from covey.runtime.node import Node
from covey.runtime.tasks.depot import Depot
from covey.runtime.tasks.desk import Tasks

FORMAT = 1
_MANIFEST = "manifest.json"
_TRIES = 3


class BackupError(CoveyError):
    """A backup cannot be written, read or restored."""


class SavedStream(Struct):
    config: dict[str, Any]
    state: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.config["name"])


class Manifest(Struct):
    format: int
    fleet: str
    time: float
    streams: list[SavedStream]

    def stream(self, store: str) -> SavedStream | None:
        name = Subjects(self.fleet).stream(store)
        return next((stream for stream in self.streams if stream.name == name), None)

    @property
    def messages(self) -> int:
        return sum(stream.state["messages"] for stream in self.streams)


async def save(connection: Connection, fleet: str, path: Path) -> Manifest:
    """The file appears only once it has been restored on trial. Only its owner can read it."""
    if path.exists():  # an older backup may be replaced, and nothing else
        with _reading(path):
            pass
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)
            for tries_left in reversed(range(_TRIES)):
                try:
                    manifest = await _take(connection, fleet, draft)
                    break
                except BusError:
                    if not tries_left:
                        raise
            draft.replace(path)
    except OSError as error:
        raise BackupError(f"{path} cannot be written: {error.strerror}. Name another.") from None
    return manifest


async def load(connection: Connection, path: Path) -> Manifest:
    """Restore into a server that has nothing of this fleet. A failure leaves it so."""
    with _reading(path) as (archive, manifest):
        subjects = Subjects(manifest.fleet)
        if present := await jetstream.fleet_streams(connection, subjects):
            raise BackupError(
                f"{connection.access!r} already holds data of the fleet {manifest.fleet!r} "
                f"({', '.join(present)}). Restore into a server that has none."
            )
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        try:
            await _upload(connection, archive, manifest)
            if manifest.stream("tasks"):
                await Tasks(await _node(connection, manifest.fleet)).reissue()
        except BaseException:
            await connection.services.close()
            with contextlib.suppress(BusError):
                for stream in await jetstream.fleet_streams(connection, subjects):
                    await jetstream.api(connection, f"STREAM.DELETE.{stream}")
            raise
    return manifest


async def _take(live: Connection, fleet: str, path: Path) -> Manifest:
    """Through a scratch server, since only loading shows that a busy stream's snapshot is whole."""
    await _write(live, Subjects(fleet), path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        async with (
            private_server(Path(folder).absolute(), sync=False) as server,
            Connection.opened(server.access, "backup") as copy,
        ):
            with _reading(path) as (archive, rough):
                await _upload(copy, archive, rough)
            node = await _node(copy, fleet)
            if tasks := rough.stream("tasks"):
                source = Depot(await _node(live, fleet))
                await catch_up(Depot(node), source, after=tasks.state["last_seq"])
            await _dismiss_members(node.registry)
            return await _write(copy, node.subjects, path)


async def _write(connection: Connection, subjects: Subjects, path: Path) -> Manifest:
    manifest = Manifest(FORMAT, subjects.fleet, time.time(), [])
    # Tickets are left out, and made anew from the records. Those precede the values they name.
    streams = set(await jetstream.fleet_streams(connection, subjects)) - {subjects.stream("queue")}
    with path.open("wb") as output:
        with zipfile.ZipFile(output, "w") as archive:
            for stream in sorted(streams, key=lambda s: (s != subjects.stream("tasks"), s)):
                with archive.open(stream, "w", force_zip64=True) as file:
                    found = await snapshots.download(connection, stream, file)
                manifest.streams.append(SavedStream(found["config"], found["state"]))
            archive.writestr(_MANIFEST, msgspec.json.encode(manifest))
        output.flush()
        os.fsync(output)
    return manifest


async def _upload(connection: Connection, archive: zipfile.ZipFile, manifest: Manifest) -> None:
    # The view is what makes a fleet exist, so it comes last.
    for stream in sorted(manifest.streams, key=lambda stream: stream is manifest.stream("view")):
        config = stream.config | {"num_replicas": connection.copies}
        with archive.open(stream.name) as file:
            await snapshots.upload(connection, config, stream.state, file)


async def _node(connection: Connection, fleet: str) -> Node:
    node = Node(connection, fleet, outsider_id("client"))
    await node.start()
    return node


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    try:
        with zipfile.ZipFile(path) as archive:
            fields = msgspec.json.decode(archive.read(_MANIFEST), type=dict)
            if fields["format"] != FORMAT:
                raise BackupError(
                    f"{path} has format {fields['format']}, and this covey reads {FORMAT}. "
                    "Upgrade covey."
                )
            yield archive, msgspec.convert(fields, Manifest)
    except OSError as error:
        raise BackupError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, KeyError, msgspec.DecodeError) as error:
        raise BackupError(
            f"{path} is not a covey backup, or is damaged ({error}). Name another file."
        ) from None


async def _dismiss_members(registry: Registry) -> None:
    """They belong to the old server. Stopped, not dead, so that their tasks lose no attempt."""

    def stopped(member: Member | None) -> Member | None:
        return member and replace(member, state="stopped", cause="restored from a backup")

    for member in registry.view.ordered:
        await registry.update(member.id, stopped)
