"""Lends the launcher's terminal to replicas that have reached a `breakpoint()`, one at a time.

Replicas are in process groups of their own, so they cannot read the terminal themselves. All hold
one datagram socket, the door. A debugger sends a new socket through it, and then writes its
output there, with WANTS_LINE wherever it waits for a command.
"""

import contextlib
import os
import select
import socket
import sys
import threading
from collections.abc import Callable

from covey.protocol.escaping import printable

WANTS_LINE = b"\0"
_STDIN = 0


class DebugTerminal:
    def __init__(self, say: Callable[[str, str], None]) -> None:
        self._say = say
        self._visitors, self.door = socket.socketpair(type=socket.SOCK_DGRAM)
        threading.Thread(target=self._serve, name="covey-debugger", daemon=True).start()

    def close(self) -> None:
        with self.door, contextlib.suppress(OSError):
            self.door.send(b"", socket.MSG_DONTWAIT)

    def _serve(self) -> None:
        with self._visitors:
            while (visit := socket.recv_fds(self._visitors, 1024, 1))[1]:
                with socket.socket(fileno=visit[1][0]) as session, contextlib.suppress(OSError):
                    self._relay(visit[0].decode(), session)

    def _relay(self, member: str, session: socket.socket) -> None:
        self._say(member, "stopped at a breakpoint; `c` goes on, and `h` gives help")
        while data := session.recv(1 << 16):
            lines = data.removesuffix(WANTS_LINE).decode(errors="replace").split("\n")
            sys.stderr.write("\n".join(map(printable, lines)))
            sys.stderr.flush()
            if data.endswith(WANTS_LINE):
                if not (command := _read_line(session)):
                    sys.stderr.write("\n")
                    self._say(member, "no command can be read for the debugger, so it lets go")
                session.sendall(command or b"continue\n")


def _read_line(session: socket.socket) -> bytes:
    """A line of input, or nothing if there will be none or the replica has ended."""
    events, line = select.poll(), b""
    for source in (_STDIN, session):
        events.register(source, select.POLLIN)
    with contextlib.suppress(OSError):
        # Reading its terminal would suspend a launcher that runs in the background.
        while not _in_background() and session.fileno() not in dict(events.poll()):
            # One byte at a time, so that what was typed ahead is left for the next reader.
            if not (byte := os.read(_STDIN, 1)):
                break
            line += byte
            if byte == b"\n":
                return line
    return b""


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(_STDIN) != os.getpgrp()
    except OSError:  # The input is not this process's terminal.
        return False
