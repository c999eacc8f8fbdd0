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
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.launching.server import private_server
from covey.runtime.membership.registry import Registry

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
                    manifest = await _write(connection, Subjects(fleet), draft)
                    await _try_out(draft)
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
        restored = []
        try:
            # The view is what makes a fleet exist, so it comes last.
            for stream in sorted(manifest.streams, key=lambda s: s.name == subjects.stream("view")):
                config = stream.config | {"num_replicas": connection.copies}
                restored.append(stream.name)
                with archive.open(stream.name) as file:
                    await snapshots.upload(connection, config, stream.state, file)
            await _dismiss_members(Registry(connection, subjects))
        except BaseException:
            for name in restored:
                with contextlib.suppress(BusError):
                    await jetstream.api(connection, f"STREAM.DELETE.{name}", patience=0)
            raise
    return manifest


async def _write(connection: Connection, subjects: Subjects, path: Path) -> Manifest:
    manifest = Manifest(FORMAT, subjects.fleet, time.time(), [])
    with path.open("wb") as output:
        with zipfile.ZipFile(output, "w") as archive:
            for stream in sorted(await jetstream.fleet_streams(connection, subjects)):
                with archive.open(stream, "w", force_zip64=True) as file:
                    found = await snapshots.download(connection, stream, file)
                manifest.streams.append(SavedStream(found["config"], found["state"]))
            archive.writestr(_MANIFEST, msgspec.json.encode(manifest))
        output.flush()
        os.fsync(output)
    return manifest


async def _try_out(path: Path) -> None:
    """A snapshot of a busy stream can end early, and only a server that loads it can tell."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        async with private_server(Path(folder).absolute(), sync=False) as server:
            async with Connection.opened(server.access, "trial") as connection:
                await load(connection, path)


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

    await registry.start()
    for member in registry.view.ordered:
        await registry.update(member.id, stopped)
