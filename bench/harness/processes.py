"""The CPU time and the memory that processes use."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter

from psutil import NoSuchProcess, Process

# Processes that together use less than this share of a core have done what they were given.
_QUIET_SHARE = 0.1
_QUIET_WITHIN_SECONDS = 30


def family(pid: int | None = None) -> list[Process]:
    """A process, by default this one, and all its descendants."""
    parent = Process(pid)
    return [parent, *parent.children(recursive=True)]


def resident_mb(pid: int) -> float:
    return Process(pid).memory_info().rss / 1e6


def proportional_mb(processes: Sequence[Process]) -> float:
    """Their own pages and their share of shared ones (PSS). Only Linux counts the latter."""

    def size(process: Process) -> float:
        memory = process.memory_full_info()
        return float(getattr(memory, "pss", memory.uss))

    return _total(size, processes) / 1e6


def cpu_seconds(processes: Sequence[Process]) -> float:
    """With that of any children which have ended."""
    return _total(lambda process: sum(process.cpu_times()[:4]), processes)


async def share_of_a_core(processes: Sequence[Process], seconds: float) -> float:
    before, began = cpu_seconds(processes), perf_counter()
    await asyncio.sleep(seconds)
    return (cpu_seconds(processes) - before) / (perf_counter() - began)


async def until_quiet(
    processes: Sequence[Process], each_second: Callable[[], None] = lambda: None
) -> None:
    """Wait for a quiet second, but not for ever: a fleet that stays busy shows in the figures."""
    for _ in range(_QUIET_WITHIN_SECONDS):
        share = await share_of_a_core(processes, 1)
        each_second()
        if share < _QUIET_SHARE:
            return


async def idle_share(seconds: float) -> float:
    """The share of a core that a scratch fleet uses once quiet, with its server and launcher."""
    await until_quiet(everyone := family())
    return await share_of_a_core(everyone, seconds)


def _total(measure: Callable[[Process], float], processes: Sequence[Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(NoSuchProcess):
            total += measure(process)
    return total
