"""Whether the private server's folder can be written, and how much the server may store there."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from covey.runtime.client.home import writing

# With less than this free, a disk counts as full: one message can be this large.
LEAST_FREE = 1 << 20
# The rest of the free space is left to other programs, and to the server's own compaction.
_SHARE_OF_FREE = 0.75
# A fleet measures its room by reserving some, so a little must be unreserved.
_UNRESERVED = 8 << 20


class _Stream(msgspec.Struct):
    max_bytes: int = -1


def check(folder: Path) -> int:
    """The bytes that are free in `folder`. It raises if a server could not write there.

    A server on such a disk starts all the same, and then leaves its clients waiting.
    """
    with writing(folder):
        # Only a real write finds a quota, a lack of inodes or a read-only mount.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"probe")
        if (free := shutil.disk_usage(folder).free) < LEAST_FREE:
            raise OSError(errno.ENOSPC, f"the disk is full, with {free:,} bytes free")
        for path in _stored(folder):
            if not os.access(path, os.R_OK | os.W_OK) and os.path.lexists(path):
                raise OSError(errno.EACCES, f"this user may not change {path}")
    return free


def storage_limit(folder: Path) -> int:
    """For a server that is about to start on the data in `folder`.

    Left alone, NATS allows a share of what is free and counts what it has stored against that, so
    it can refuse its own data after a restart. It also drops from service any stream whose
    reservation no longer fits.
    """
    free, stored, reserved = check(folder), 0, 0
    for path in _stored(folder):
        # A damaged file is for the server to report.
        with contextlib.suppress(OSError, msgspec.DecodeError):
            stored += path.stat().st_size
            if path.match("streams/*/meta.inf"):
                reserved += max(msgspec.json.decode(path.read_bytes(), type=_Stream).max_bytes, 0)
    return max(stored + int(_SHARE_OF_FREE * free), reserved + _UNRESERVED)


def _stored(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder / "jetstream"):
        yield from (Path(parent, name) for name in (*folders, *files))
