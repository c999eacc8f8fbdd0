"""What protocol code takes from the operating system, besides time and sockets.

It is passed in, like the clock and the transport, so that a simulation can replace it.
"""

from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from random import Random, SystemRandom
from typing import Any, Protocol, TypeVar

import psutil

from covey.protocol.envelope import correlation_ids
from covey.runtime.core.bridge import LoopThread

T = TypeVar("T")

_HALTED = (
    psutil.STATUS_STOPPED,
    psutil.STATUS_TRACING_STOP,
    psutil.STATUS_ZOMBIE,
    psutil.STATUS_DEAD,
)


class SideLoop(Protocol):
    """Where work runs that must go on while the main event loop is blocked."""

    async def run(self, work: Coroutine[Any, Any, T]) -> T: ...

    def stop(self) -> None: ...


@dataclass(frozen=True, slots=True)
class System:
    random: Random
    can_run: Callable[[int], bool]
    """Whether the local process with this id exists, and is not suspended."""
    side_loop: Callable[[str], SideLoop]
    """Starts a side loop with this name."""

    def token(self, size: int) -> str:
        """`size` random bytes, in hexadecimal."""
        return self.random.randbytes(size).hex()

    def ids(self) -> Iterator[str]:
        """An endless series of globally unique ids."""
        return correlation_ids(self.token)


def can_run(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in _HALTED
    except psutil.NoSuchProcess:
        return False


REAL_SYSTEM = System(SystemRandom(), can_run, LoopThread)
