"""`breakpoint()` in a replica: pdb, on its launcher's terminal (see debug_terminal.py)."""

import contextlib
import io
import pdb
import socket
import threading
import time
from typing import IO, cast

from covey.runtime.core.debugging import debugger
from covey.runtime.launcher.debug_terminal import WANTS_LINE

_of_thread = threading.local()


class _SessionFile(io.TextIOBase):
    """pdb's input and output. It takes the terminal at its first use, until it is released."""

    def __init__(self, door: socket.socket, member: str) -> None:
        self._door, self._member = door, member
        self._socket: socket.socket | None = None

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._connected().sendall(text.encode(errors="replace").replace(WANTS_LINE, b""))
        return len(text)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        line = b""
        with contextlib.suppress(OSError):
            self._connected().sendall(WANTS_LINE)
            with self._connected().makefile("rb") as lines:
                line = lines.readline()
        return line.decode(errors="replace") or "continue\n"

    def release(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
        debugger.release(self, now=time.monotonic())

    def _connected(self) -> socket.socket:
        if not self._socket:
            debugger.hold(self)
            self._socket, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._door, [self._member.encode()], [theirs.fileno()])
        return self._socket


class RemotePdb(pdb.Pdb):
    """It keeps the terminal while it steps, so that another breakpoint does not cut in."""

    def __init__(self, door: socket.socket, member: str) -> None:
        self._session = _SessionFile(door, member)
        file = cast(IO[str], self._session)
        super().__init__(stdin=file, stdout=file, nosigint=True)
        self.prompt = f"({member}) "

    def set_continue(self) -> None:
        super().set_continue()
        self._session.release()

    def set_quit(self) -> None:
        super().set_quit()
        self._session.release()


def for_this_thread(door: socket.socket, member: str) -> RemotePdb:
    if not hasattr(_of_thread, "pdb"):
        _of_thread.pdb = RemotePdb(door, member)
    return cast(RemotePdb, _of_thread.pdb)
