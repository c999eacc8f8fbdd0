"""Child processes that cannot outlive this one."""

import asyncio
import contextlib
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence

_LONGEST_LINE = 64 * 1024
_TAIL = 25


class Brood:
    """A process group led by a shell that kills it when a pipe from this process closes.

    The kernel closes that pipe however this process ends, SIGKILL included. A group of their own
    also keeps the terminal's Ctrl-C from the children, so they can be stopped in order.
    """

    def __init__(self) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def spawn(
        self,
        command: Sequence[str],
        on_line: Callable[[str], None],
        pass_fds: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> "Child":
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
            env=environment,
            process_group=self._guard.pid,
        )
        return Child(process, on_line)

    def close(self) -> None:
        self._guard.communicate(b"\n")


class Child:
    """Its output is read, and its exit awaited, on threads: neither can then block the loop."""

    def __init__(self, process: subprocess.Popen[bytes], on_line: Callable[[str], None]) -> None:
        self.pid, self._process = process.pid, process
        self._loop = asyncio.get_running_loop()
        self._exited: asyncio.Future[int] = self._loop.create_future()
        self._tail: deque[str] = deque(maxlen=_TAIL)
        self._reader = threading.Thread(target=self._read, args=[on_line], daemon=True)
        self._reader.start()
        threading.Thread(target=self._wait, daemon=True).start()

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

    async def last_words(self) -> str:
        await asyncio.to_thread(self._reader.join, 1)
        return "\n".join(self._tail)

    def signal(self, signum: int) -> None:
        self._process.send_signal(signum)

    async def stop(self, within: float) -> None:
        """SIGTERM, then SIGKILL."""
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
                with contextlib.suppress(OSError, ValueError):  # nobody reads our output any more
                    on_line(line)

    def _wait(self) -> None:
        status = self._process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited.set_result, status)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
