"""What every benchmark shares. Runs differ by up to 2x, so only interleaved ratios mean much."""

import contextlib
import os
import platform
import socket
import statistics
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from covey.runtime.launcher.server import PrivateServer, private_server

T = TypeVar("T")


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


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of each round's ratio."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def percentile(samples: Sequence[float], share: float) -> float:
    return sorted(samples)[min(int(share * len(samples)), len(samples) - 1)]


def environment(*packages: str) -> dict[str, str]:
    """What a figure was measured on."""
    return {
        "platform": platform.platform(),
        "cores": str(os.cpu_count()),
        "python": platform.python_version(),
        **{package: version(package) for package in ("covey", "nats-py", *packages)},
    }


@contextlib.asynccontextmanager
async def scratch_server(*, sync: bool = True) -> AsyncIterator[PrivateServer]:
    """covey's private server in a temporary folder, for covey and its peers to share."""
    with tempfile.TemporaryDirectory(prefix="covey-bench-") as folder:
        async with private_server(Path(folder), sync=sync) as server:
            yield server


def free_ports(count: int) -> list[int]:
    """Distinct ports that are free on loopback just now, for servers that cannot pick their own."""
    with contextlib.ExitStack() as exits:
        held = [exits.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def silent(source: str, line: str) -> None:
    """For `launch(say=...)`, where agents' output would only be noise."""
