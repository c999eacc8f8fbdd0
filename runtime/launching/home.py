"""`.covey/`, beside a fleet file: the private server's data, and how to reach what is up here."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from covey.protocol import LaunchError
from covey.runtime.bus.access import Access


class Address(msgspec.Struct):
    access: Access
    fleet: str


class Home:
    def __init__(self, folder: Path) -> None:
        self.path = folder / ".covey"
        self._address = self.path / "address.json"

    @classmethod
    def running(cls, folder: Path) -> Address | None:
        """The address of the fleet that is up in `folder`, or in the nearest folder above it."""
        for home in map(cls, (folder, *folder.parents)):
            # A launcher holds the lock for as long as it lives, so a stale address is never used.
            try:
                with (home.path / "up").open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return home.last_address()
            except OSError:
                continue
        return None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only launcher that runs a private server here."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        self.path.chmod(0o700)
        (self.path / ".gitignore").write_text("*\n")
        with (self.path / "lock").open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                raise LaunchError(
                    f"A fleet is already up in {self.path.parent}, held by process {lock.read()}. "
                    "Stop it first, or join it with `covey run` or `connect()`."
                ) from None
            lock.truncate(0)
            print(os.getpid(), end="", file=lock, flush=True)
            yield

    @contextlib.contextmanager
    def announced(self, address: Address) -> Iterator[None]:
        self.write("address.json", msgspec.json.encode(address))
        with (self.path / "up").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def last_address(self) -> Address | None:
        try:
            return msgspec.json.decode(self._address.read_bytes(), type=Address)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def write(self, name: str, data: bytes) -> Path:
        """Write a file that only its owner can read."""
        path = self.path / name
        with open(path, "wb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
            file.write(data)
        return path
