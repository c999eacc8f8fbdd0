"""`.covey/`, beside a fleet file: the private server's data, and how to reach what is up here."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from covey.protocol import LaunchError
from covey.runtime.bus.access import Access
from covey.runtime.core.forks import close_in_forks


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a failure to write in `folder` into an error with its remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space on its disk, or move the fleet's folder to a larger one."
        else:
            remedy = "Make it a folder that this user can write, or give a server's URL (--url)."
        raise LaunchError(
            f"The fleet's data cannot be written in {folder}: {error.strerror}. {remedy}"
        ) from None


class FleetAddress(msgspec.Struct):
    access: Access
    fleet: str
    # The device and inode of the `.covey/` that it was made for. A copy of the folder has others.
    owner: str = ""


class Home:
    def __init__(self, folder: Path) -> None:
        self.path = folder / ".covey"
        self._address = self.path / "address.json"

    @classmethod
    def nearest(cls, folder: Path) -> "Home | None":
        """That of the fleet which `folder` belongs to, whether or not it is up.

        The search goes upwards, and ends at the first folder with a fleet file or a fleet's data.
        """
        for candidate in (folder, *folder.parents):
            if any(os.path.lexists(candidate / name) for name in ("fleet.toml", ".covey")):
                return cls(candidate)
        return None

    @classmethod
    def running(cls, folder: Path) -> FleetAddress | None:
        """The address of the fleet that `folder` belongs to, if that fleet is up."""
        if home := cls.nearest(folder):
            # A launcher holds the lock for as long as it lives, so a stale address is never used.
            try:
                with (home.path / "up").open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return home.last_address()
            except OSError:
                pass
        return None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only launcher that runs a private server here."""
        with writing(self.path):
            self.path.mkdir(mode=0o700, exist_ok=True)
            self.path.chmod(0o700)
            lock = (self.path / "lock").open("a+b", buffering=0)
        close_in_forks(lock)
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                raise LaunchError(
                    f"A fleet is already up in {self.path.parent}, held by process "
                    f"{lock.read().decode()}. Stop it first, or join it with `covey run` or "
                    "`connect()`."
                ) from None
            with writing(self.path):
                lock.truncate(0)
                lock.write(b"%d" % os.getpid())
            self.write(".gitignore", b"*\n")
            yield

    @contextlib.contextmanager
    def announced(self, address: FleetAddress) -> Iterator[None]:
        self.write("address.json", msgspec.json.encode(replace(address, owner=self._identity())))
        with self.write("up", b"").open("w") as lock:
            close_in_forks(lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def last_address(self) -> FleetAddress | None:
        """An address that came with a copy of the folder is the original's, and is left to it."""
        try:
            address = msgspec.json.decode(self._address.read_bytes(), type=FleetAddress)
        except (OSError, msgspec.DecodeError):
            return None
        return address if address.owner == self._identity() else None

    def keep_secret(self, name: str, secret: str) -> None:
        self.write(name, f"{self._identity()} {secret}".encode())

    def own_secret(self, name: str) -> str:
        """What `keep_secret` kept, unless it came with a copy of the folder."""
        try:
            owner, _, secret = (self.path / name).read_text().partition(" ")
        except (OSError, ValueError):
            return ""
        return secret if owner == self._identity() else ""

    def write(self, name: str, data: bytes) -> Path:
        """Write a file that only its owner can read. If that fails, the old file stays whole."""
        draft = self.path / f"{name}.new"
        with writing(self.path):
            with open(draft, "wb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
                file.write(data)
            return draft.replace(self.path / name)

    def _identity(self) -> str:
        status = self.path.stat()
        return f"{status.st_dev}:{status.st_ino}"
