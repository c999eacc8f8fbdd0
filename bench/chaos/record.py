"""What each process did and saw, in plain files that depend on neither NATS nor the runtime."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Literal

import msgspec

# Handlers note "started" and "finished"; clients, the rest; and both, what they "saw" of a
# workflow's state. Each run of a handler returns a value that no other does, so a result shows
# which run it came from.
Kind = Literal["started", "finished", "saw", "accepted", "asked", "result", "error"]
_WORD_END = re.compile(r"\W")


class Note(msgspec.Struct, frozen=True, array_like=True, gc=False):
    kind: Kind
    work: str
    time: float  # the monotonic clock, which all processes of a host share
    pid: int = 0
    value: str = ""
    attempt: int = 0


def kind_of(work: str) -> str:
    """A name begins with its kind of work, such as "task", "run" or "schedule"."""
    return _WORD_END.split(work, 1)[0]


class ChaosRecord:
    """Each write goes straight to the kernel, so it outlives a SIGKILL."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)

    def note(self, kind: Kind, *works: str, value: str = "", attempt: int = 0) -> None:
        now, pid = monotonic(), os.getpid()
        # The line break comes first, so that a line cut short spoils no other.
        notes = (Note(kind, work, now, pid, value, attempt) for work in works)
        self._file.write(b"".join(b"\n" + msgspec.json.encode(note) for note in notes))


def read(path: Path, offset: int = 0) -> Iterator[Note]:
    decode = msgspec.json.Decoder(Note).decode
    with path.open("rb") as lines:
        lines.seek(offset)
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError):
                yield decode(line)
