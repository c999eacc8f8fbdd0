"""Child processes that cannot outlive this one."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol

from covey.runtime.core.forks import close_in_forks
from covey.runtime.core.open_files import allow_open_files

_LONGEST_LINE = 64 * 1024
_TAIL_LINES = 25
_REAPED_WITHIN = 5.0
_FILES_FOR_EACH, _SPARE_FILES = 6, 512
UNKNOWN_STATUS = 256  # No process can exit with this.

# Kills the processes that have the variable $1, where /proc shows them. It looks again for any
# that they started meanwhile.
_KILL_MARKED = """
for round in 1 2 3; do
    marked=$(grep -lszx "$1=1" /proc/[0-9]*/environ)
    [ "$marked" ] || break
    for file in $marked; do file=${file#/proc/}; kill -KILL "${file%/environ}"; done
done
"""


class Process(Protocol):
    """The part of `subprocess.Popen` that a Child needs."""

    @property
    def pid(self) -> int: ...

    @property
    def stdin(self) -> IO[bytes] | None: ...

    @property
    def stdout(self) -> IO[bytes] | None: ...

    def wait(self) -> int: ...

    def send_signal(self, sig: int) -> None: ...


class ProcessGroup:
    """Children that end, each with all that it started, when this closes or this process ends."""

    def __init__(self) -> None:
        self._children: list[Child] = []

    def spawn(
        self,
        command: Sequence[str],
        on_line: Callable[[str], None],
        pass_fds: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> "Child":
        group = GuardedGroup()
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                env={**(os.environ if environment is None else environment), group.mark: "1"},
                cwd=cwd,
                process_group=group.id,
            )
        except BaseException:
            group.kill()
            raise
        return self.adopt(process, group, on_line)

    def adopt(
        self, process: Process, group: "GuardedGroup", on_line: Callable[[str], None]
    ) -> "Child":
        """Take charge of a process that was started in `group`."""
        allow_open_files(_SPARE_FILES + _FILES_FOR_EACH * len(self._children))
        child = Child(process, group, on_line)
        self._children = [*(old for old in self._children if old.reaper.is_alive()), child]
        return child

    def close(self) -> None:
        for child in self._children:
            child.signal(signal.SIGKILL)
        for child in self._children:
            child.reaper.join(_REAPED_WITHIN)


class GuardedGroup:
    """A process group, led by a shell that kills it when a pipe from this process closes.

    The kernel closes that pipe however this process ends, SIGKILL included. A group of its own
    also keeps the terminal's Ctrl-C from a child, so children can be stopped in order. A process
    that leaves the group is still known by `mark`, a variable in the environment it inherited.
    """

    def __init__(self) -> None:
        self.mark = f"COVEY_CHILD_{secrets.token_hex(12)}"
        self._leader = self._shell(f"trap '' HUP INT TERM; read _ {_KILL_MARKED} kill -KILL 0")
        self.id = self._leader.pid

    def kill(self) -> None:
        with self._leader, contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.id, signal.SIGKILL)

    def kill_escaped(self) -> None:
        self._shell(_KILL_MARKED).communicate()

    def _shell(self, script: str) -> subprocess.Popen[bytes]:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", script, "covey-guard", self.mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        close_in_forks(shell.stdin)
        return shell


class Child:
    """A child process. Threads read its output and await its exit, so the loop never blocks."""

    def __init__(
        self, process: Process, group: GuardedGroup, on_line: Callable[[str], None]
    ) -> None:
        self.pid, self._process, self._group = process.pid, process, group
        self.mark = group.mark
        close_in_forks(process.stdin)
        self._loop = asyncio.get_running_loop()
        self._exited: asyncio.Future[int] = self._loop.create_future()
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._reader = threading.Thread(target=self._read, args=[on_line], daemon=True)
        self._reader.start()
        self.reaper = threading.Thread(target=self._reap, daemon=True)
        self.reaper.start()

    @property
    def running(self) -> bool:
        return not self._exited.done()

    async def wait(self) -> int:
        return await asyncio.shield(self._exited)

    async def feed(self, data: bytes) -> None:
        """Write all of its standard input."""

        def write() -> None:
            assert self._process.stdin
            with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
                stdin.write(data)

        await asyncio.to_thread(write)

    async def output_tail(self) -> str:
        await asyncio.to_thread(self._reader.join, 1)
        return "\n".join(self._tail)

    def signal(self, signum: int) -> None:
        self._process.send_signal(signum)

    async def stop(self, within: float) -> None:
        """Send SIGTERM, and then SIGKILL if it has not exited after `within` seconds."""
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        try:
            await asyncio.wait([self._exited], timeout=within)
        finally:
            self.signal(signal.SIGKILL)
        await self.wait()

    def _read(self, on_line: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while data := output.readline(_LONGEST_LINE):
                self._tail.append(line := data.decode(errors="replace").rstrip("\r\n"))
                with contextlib.suppress(OSError, ValueError):  # Our own output may have closed.
                    on_line(line)

    def _reap(self) -> None:
        status = self._process.wait()
        # The group is killed before the exit is reported, so no subprocess runs beside a retry.
        self._group.kill()
        with contextlib.suppress(RuntimeError):  # The loop may have closed.
            self._loop.call_soon_threadsafe(self._exited.set_result, status)
        self._group.kill_escaped()


def describe_exit(status: int) -> str:
    if status == UNKNOWN_STATUS:
        return "it ended, and its template was not there to say how"
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
