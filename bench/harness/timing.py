"""Load and timing loops. Runs differ by up to 2x, so only interleaved ratios mean much."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

Operation = Callable[[], Awaitable[object]]
# Takes one sample, such as a rate.
Sampler = Callable[[], Awaitable[float]]


async def timed(operation: Operation) -> float:
    began = perf_counter()
    await operation()
    return perf_counter() - began


async def rate(operation: Operation, in_flight: int, seconds: float) -> float:
    """Operations a second, with `in_flight` going on at any time."""
    began, done = perf_counter(), 0

    async def repeat() -> None:
        nonlocal done
        while perf_counter() - began < seconds or not done:
            await operation()
            done += 1

    await asyncio.gather(*(repeat() for _ in range(in_flight)))
    return done / (perf_counter() - began)


async def latencies(operation: Operation, seconds: float) -> list[float]:
    """The seconds that each operation took, one at a time."""
    samples: list[float] = []
    end = perf_counter() + seconds
    while perf_counter() < end or not samples:
        samples.append(await timed(operation))
    return samples


async def many(count: int, make: Callable[[int], Awaitable[T]], in_flight: int = 128) -> list[T]:
    """Call `make` with each number below `count`. The results are in the order of their ending."""
    numbers, made = iter(range(count)), list[T]()

    async def work() -> None:
        for number in numbers:
            made.append(await make(number))

    await asyncio.gather(*(work() for _ in range(in_flight)))
    return made


async def interleave(
    contenders: Mapping[str, Callable[[], Awaitable[T]]], rounds: int, *, warm_up: bool = True
) -> dict[str, list[T]]:
    """One sample from each contender a round, with a different one going first each time."""
    names = list(contenders)
    samples: dict[str, list[T]] = {name: [] for name in names}
    if warm_up:
        for name in names:
            await contenders[name]()
    for first in range(rounds):
        for offset in range(len(names)):
            name = names[(first + offset) % len(names)]
            samples[name].append(await contenders[name]())
    return samples


async def compare(
    sides: Mapping[str, Sampler], rounds: int, *, warm_up: bool = True
) -> dict[str, float]:
    """Each side's median over interleaved rounds, and the `ratio` of the first to any second."""
    samples = await interleave(sides, rounds, warm_up=warm_up)
    medians = {name: statistics.median(taken) for name, taken in samples.items()}
    return medians | {"ratio": ratio(*samples.values())} if len(sides) > 1 else medians


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of each round's ratio."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def percentile(samples: Sequence[float], share: float) -> float:
    return sorted(samples)[min(int(share * len(samples)), len(samples) - 1)]
