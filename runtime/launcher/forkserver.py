"""The main of a template: a process that imports libraries once, and forks children on request.

A request is one byte on the control socket, which carries the child's file descriptors. The first
of them is a socket for that child alone. The template reads a ForkRequest from it, and writes
back the child's id and, later, its exit status. What a child must keep to itself, such as the
server's credentials, reaches it on its own standard input, and so is never in the template.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import struct
import sys
import traceback
from typing import NoReturn

import msgspec

from covey.protocol import ConfigError
from covey.runtime.core.forks import close_in_forks
from covey.runtime.launcher.preloading import Preload, import_libraries, preload, reseed

NUMBER = struct.Struct("i")
_MOST_FDS = 8
_IMPORTED_LATE = ("anyio._backends._asyncio", "sniffio")  # Every agent comes to need these.


class ForkRequest(msgspec.Struct):
    module: str  # Its `main` is called with the descriptors that were passed on.
    libraries: list[str]  # The template imports these first.
    group: int
    mark: str
    template_mark: str


class ForkServer:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._children: dict[int, socket.socket] = {}
        self._woken, self._wake = socket.socketpair()

    def serve(self) -> tuple[ForkRequest, list[int]]:
        """Returns only in a child. The template exits once it is retired and has no children."""
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
        events, retired = select.poll(), False
        for source in (self._control, self._woken):
            events.register(source, select.POLLIN)
        while self._children or not retired:
            if self._woken.fileno() in dict(events.poll()):
                self._woken.recv(4096)
                self._report_exits()
            elif not (fds := socket.recv_fds(self._control, 1, _MOST_FDS)[1]):
                events.unregister(self._control)
                retired = True
            elif request := self._fork(fds):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, on_child)
                for own in (self._control, self._woken, self._wake, *self._children.values()):
                    own.close()
                return request, fds[1:]
        os._exit(0)

    def _fork(self, fds: list[int]) -> ForkRequest | None:
        """Returns the request in the child, and None in the template."""
        channel = socket.socket(fileno=fds[0])
        # The launcher may have given up meanwhile, and have ended the child's group.
        with contextlib.suppress(ConnectionError, msgspec.DecodeError, PermissionError):
            with channel.makefile("rb") as lines:
                request = msgspec.json.decode(lines.readline(), type=ForkRequest)
            import_libraries(request.libraries)
            # A collection in a child would write to these objects, and so copy their pages.
            gc.freeze()
            if not (pid := os.fork()):
                channel.close()
                return request
            self._children[pid] = channel
            channel.sendall(NUMBER.pack(pid))
        for fd in fds[1:]:
            os.close(fd)
        return None

    def _report_exits(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if channel := self._children.pop(ended[0], None):
                    with channel, contextlib.suppress(ConnectionError):
                        channel.sendall(NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))


def _replace_mark(old: str, new: str) -> None:
    """/proc shows the environment that a program began with, so the mark is changed in place."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if len(old) == len(new) and (value := getenv(old.encode())):
        ctypes.memmove(value - len(f"{old}="), new.encode(), len(new))
    os.environ.pop(old, None)
    os.environ[new] = "1"


def _run_child(request: ForkRequest, fds: list[int]) -> NoReturn:
    stdin, output, sentinel, *passed = fds
    try:
        os.setpgid(0, request.group)
        _replace_mark(request.template_mark, request.mark)
        for source, target in ((stdin, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        os.close(stdin)
        os.close(output)
        for fd in (sentinel, *passed):
            os.set_inheritable(fd, False)
        with os.fdopen(sentinel, "wb", buffering=0) as held:
            close_in_forks(held)
            reseed()
            importlib.invalidate_caches()
            gc.enable()
            importlib.import_module(request.module).main(*passed)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv.pop()))
    control.set_inheritable(False)
    importlib.import_module("covey.runtime.launcher.process")
    import_libraries(_IMPORTED_LATE)
    try:
        preload(msgspec.json.decode(sys.stdin.buffer.read(), type=Preload))
    except ConfigError as error:
        sys.stderr.write(f"{error}\n")
        os._exit(os.EX_CONFIG)
    _run_child(*ForkServer(control).serve())
