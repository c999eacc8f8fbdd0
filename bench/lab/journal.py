"""What a run has finished, written as it goes, so that it can resume after any interruption."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
from msgspec import Raw, Struct

from covey.protocol import ConfigError

T = TypeVar("T")

FORMAT = 1
FILE, RESULTS = "journal.jsonl", "results.json"


class _FirstLine(Struct):
    format: int
    settings: dict[str, Any]


def digest(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:32]


class RunJournal:
    """Values by key. With no file, they are only kept in memory."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self._file, self._entries = file, dict[str, Raw]()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: str, kind: type[T]) -> T | None:
        found = self._entries.get(key)
        return None if found is None else msgspec.json.decode(found, type=kind)

    def put(self, key: str, value: Any, *, sync: bool = True) -> None:
        """Without `sync`, the value survives a kill but may not survive a power cut."""
        self._entries[key] = Raw(msgspec.json.encode(value))
        self._append((key, self._entries[key]), sync)

    def _append(self, line: Any, sync: bool) -> None:
        if self._file:
            self._file.write(msgspec.json.encode(line) + b"\n")
            self._file.flush()
            if sync:
                os.fsync(self._file.fileno())

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path, settings: dict[str, Any]) -> Iterator["RunJournal"]:
        """Hold the folder of the run with these `settings`. Another run's folder is refused."""
        path, settings = folder / FILE, msgspec.json.decode(msgspec.json.encode(settings))
        if (folder / RESULTS).exists() and not path.exists():
            raise _taken(folder, "")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = path.open("a+b")
        except OSError as error:
            problem = f"{folder} cannot be written: {error.strerror}. Name another."
            raise ConfigError(problem) from None
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"A run is going on in {folder}. Wait for it to end.") from None
            file.seek(0)
            *lines, torn = file.read().split(b"\n")
            journal = cls(file)
            # A run that finished nothing has no claim on the folder.
            if lines[1:]:
                journal._read(lines, settings, folder)
                file.truncate(file.tell() - len(torn))
            else:
                file.truncate(0)
                journal._append(_FirstLine(FORMAT, settings), sync=True)
            yield journal

    def _read(self, lines: list[bytes], settings: dict[str, Any], folder: Path) -> None:
        try:
            header = msgspec.json.decode(lines[0], type=_FirstLine)
            if header.format > FORMAT:
                raise ConfigError(f"{folder / FILE} has a format that is too new. Upgrade covey.")
            self._entries = dict(msgspec.json.decode(n, type=tuple[str, Raw]) for n in lines[1:])
        except msgspec.DecodeError as error:
            raise ConfigError(f"{folder / FILE} is damaged: {error}. Name a new folder.") from None
        if changed := [key for key in settings if header.settings.get(key) != settings[key]]:
            raise _taken(folder, f", which differs in {', '.join(changed)}")


def _taken(folder: Path, why: str) -> ConfigError:
    return ConfigError(
        f"{folder} holds the results of another run{why}. Name a new folder (--out)."
    )
