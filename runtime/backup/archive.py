"""A backup: a zip file that holds a manifest, and a file for each of a fleet's streams.

In format 2 that file is the stream's messages. In format 1 it is a snapshot that NATS wrote.
"""

import asyncio
import contextlib
import os
import sqlite3
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from covey.protocol import BusError, Member, Subjects
from covey.protocol.limits import MIB
from covey.runtime.backup import actors, loading, records, snapshot, tasks, threads
from covey.runtime.backup.copying import StreamCopy
from covey.runtime.backup.records import BackupError, Manifest
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.client.fleet import Fleet
from covey.runtime.membership import lifecycle
from covey.runtime.membership.joining import outsider_id
from covey.runtime.membership.node import Node
from covey.runtime.membership.registry import Registry
from covey.runtime.membership.scaling import Report
from covey.runtime.migration import migrate

FORMAT = 2
_MANIFEST = "manifest.json"


async def save(connection: Connection, fleet: str, path: Path) -> Manifest:
    """The file appears only once it is whole. Only its owner can read it."""
    if path.exists():  # Only an older backup may be replaced, and reading it checks that.
        with _reading(path):
            pass
    try:
        with (
            tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder,
            contextlib.closing(StreamCopy(connection, Path(folder, "copy"))) as copy,
        ):
            manifest = await _copy_streams(connection, Subjects(fleet), copy)
            draft = Path(folder, "draft")
            await asyncio.to_thread(_write, manifest, copy, draft)
            draft.replace(path)
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", error)
        raise BackupError(f"{path} cannot be written: {cause}. Name another.") from None
    return manifest


async def load(connection: Connection, path: Path, report: Report) -> Manifest:
    """Restore into a server that has nothing of this fleet. A failure leaves it so."""
    with _reading(path) as (archive, manifest):
        subjects = Subjects(manifest.fleet)
        if present := await jetstream.fleet_streams(connection, subjects):
            raise BackupError(
                f"{connection.access!r} already holds data of the fleet {manifest.fleet!r} "
                f"({', '.join(present)}). Restore into a server that has none."
            )
        if damaged := await asyncio.to_thread(archive.testzip):
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        try:
            await _upload(connection, archive, manifest)
            node = Node(connection, manifest.fleet, outsider_id("client"))
            await node.start(any_format=True)
            await _stop_members(node.registry)
            await migrate(node, report)
            fleet = Fleet(node)
            await tasks.resume(fleet, manifest)
            await threads.resume(fleet, manifest, report)
            await actors.resume(fleet, manifest)
        except BaseException:
            await connection.services.close()
            with contextlib.suppress(BusError):
                for stream in await jetstream.fleet_streams(connection, subjects):
                    await jetstream.delete_stream(connection, stream)
            raise
    return manifest


async def _copy_streams(connection: Connection, subjects: Subjects, copy: StreamCopy) -> Manifest:
    began = connection.services.clock.wall()
    async with actors.held(connection, subjects, copy):
        await _add_streams(connection, subjects, copy)
        await tasks.complete(copy, subjects)
    await threads.complete(copy, subjects)
    return Manifest(FORMAT, subjects.fleet, began, [await copy.describe(s) for s in copy.streams])


async def _add_streams(connection: Connection, subjects: Subjects, copy: StreamCopy) -> None:
    left_out = set(map(subjects.stream, tasks.LEFT_OUT))
    first = set(map(subjects.stream, tasks.FIRST))
    # A stream that appears meanwhile may hold what a copied value names.
    while rest := set(await jetstream.fleet_streams(connection, subjects)) - {
        *left_out,
        *copy.streams,
    }:
        for stream in sorted(rest, key=lambda name: (name not in first, name)):
            await copy.add(stream)


def _write(manifest: Manifest, copy: StreamCopy, path: Path) -> None:
    path.touch(0o600)
    with path.open("wb") as output:
        with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for stream in manifest.streams:
                with archive.open(stream.name, "w", force_zip64=True) as file:
                    records.write_messages(file, copy.messages(stream.name))
            archive.writestr(_MANIFEST, msgspec.json.encode(manifest))
        output.flush()
        os.fsync(output)


async def _upload(connection: Connection, archive: zipfile.ZipFile, manifest: Manifest) -> None:
    quotas = await jetstream.quotas(connection)
    # The view is what makes a fleet exist, so it comes last.
    for stream in sorted(manifest.streams, key=lambda stream: stream is manifest.stream("view")):
        config = records.portable(stream.config) | {"num_replicas": connection.copies}
        config, state = quotas.fit(config, holding=stream.state["bytes"]), stream.state
        with archive.open(stream.name) as file:
            if manifest.format == 1:
                await loading.upload(connection, config, state, iter(partial(file.read, MIB), b""))
            else:
                messages = records.read_messages(file)
                pieces = snapshot.encode(config, messages, last_sequence=state["last_seq"])
                await loading.upload(connection, config, state, pieces, snapshot.FILLER)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    try:
        with zipfile.ZipFile(path) as archive:
            fields = msgspec.json.decode(archive.read(_MANIFEST), type=dict)
            if fields["format"] not in range(1, FORMAT + 1):
                raise BackupError(
                    f"{path} has format {fields['format']}, and this covey reads up to {FORMAT}. "
                    "Upgrade covey."
                )
            yield archive, msgspec.convert(fields, Manifest)
    except OSError as error:
        raise BackupError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, msgspec.DecodeError) as error:
        raise BackupError(
            f"{path} is not a covey backup, or is damaged ({error}). Name another file."
        ) from None


async def _stop_members(registry: Registry) -> None:
    """Mark the old server's members as stopped. A death would cost their tasks an attempt."""

    def stopped(member: Member | None) -> Member | None:
        return lifecycle.apply(member, "restore", cause="restored from a backup")

    for member in registry.view.ordered:
        await registry.update(member.id, stopped)
