"""Seconds from a fault until the interrupted work starts again in another process."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from time import monotonic

import psutil
from msgspec import Struct

from covey.bench.calls.contenders import ECHO, EchoServer, echo_fleet, on_covey, on_peer
from covey.bench.calls.peers import PeerWork
from covey.bench.harness import scratch_server
from covey.runtime import Access, Fleet
from covey.runtime.calls.balance import pinned
from covey.runtime.launcher.children import ProcessGroup
from covey.topologies import Hierarchical, Star, Topology

PATIENCE = 10.0

Starter = Callable[[Access], AbstractAsyncContextManager[EchoServer]]
Fault = Callable[[int], None]


class FailoverResult(Struct):
    name: str
    fault: str
    seconds: list[float | None]  # None means that the work did not restart in time.


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


def _freeze(pid: int) -> None:
    os.kill(pid, signal.SIGSTOP)


def _kill_launcher(pid: int) -> None:
    _kill(psutil.Process(psutil.Process(pid).ppid()).ppid())  # Its parent is a template.


FAULTS = {"killed": _kill, "frozen": _freeze}


async def of_covey(rounds: int) -> list[FailoverResult]:
    cases: list[tuple[str, str, Starter, Fault]] = [
        (name, fault, partial(_aimed, topology, victim), strike)
        for name, topology, victim in (
            ("covey, a worker", None, "echo-0"),
            ("covey, a star's hub", Star(), "echo-0"),
            ("covey, a relay", Hierarchical(fan_out=1), "echo-1"),
        )
        for fault, strike in FAULTS.items()
    ]
    cases.append(("covey, four agents", "launcher killed", _on_another_launcher, _kill_launcher))
    return [
        FailoverResult(
            name, fault, [await recovery(start, strike, PATIENCE) for _ in range(rounds)]
        )
        for name, fault, start, strike in cases
    ]


async def of_peers(peers: Sequence[str], patience: float) -> list[FailoverResult]:
    """Measure all the peers at once, each on its own server, since they mostly wait."""
    starters: dict[str, Starter] = {name: partial(on_peer, name, workers=2) for name in peers}
    cases = [(name, fault) for name in peers for fault in FAULTS]
    times = await asyncio.gather(*(recovery(starters[n], FAULTS[f], patience) for n, f in cases))
    results = [FailoverResult(*case, [seconds]) for case, seconds in zip(cases, times, strict=True)]
    ours = [
        FailoverResult("covey", f, [await recovery(partial(on_covey, workers=2), strike, patience)])
        for f, strike in FAULTS.items()
    ]
    return ours + results


async def recovery(start: Starter, strike: Fault, patience: float) -> float | None:
    async with scratch_server() as server, start(server.access) as service:
        with tempfile.NamedTemporaryFile() as file:
            journal = Path(file.name)
            call = asyncio.ensure_future(service.call(PeerWork("", file.name)))
            try:
                if not (first := await _entry(journal, 0, 30)):
                    return None
                await asyncio.sleep(
                    0.5 + random.random() / 2
                )  # Strike at a random point between heartbeats.
                struck = monotonic()
                strike(first[0])
                second = await _entry(journal, 1, patience)
                with contextlib.suppress(ProcessLookupError):
                    _kill(first[0])
                return second[1] - struck if second else None
            finally:
                call.cancel()
                await asyncio.gather(call, return_exceptions=True)


async def _entry(journal: Path, index: int, patience: float) -> tuple[int, float] | None:
    give_up = monotonic() + patience
    while len(lines := journal.read_text().split("\n")[:-1]) <= index:
        if monotonic() > give_up:
            return None
        await asyncio.sleep(0.05)
    pid, time = lines[index].split()
    return int(pid), float(time)


def _pinned_to(fleet: Fleet, victim: str) -> EchoServer:
    members = fleet.members("echo")
    key = next(key for key in map(str, itertools.count()) if pinned(members, key).id == victim)
    return EchoServer(lambda work: fleet.call("echo", "echo", work, key=key), [], 0)


@contextlib.asynccontextmanager
async def _aimed(
    topology: Topology | None, victim: str, access: Access
) -> AsyncIterator[EchoServer]:
    async with echo_fleet(access, 3, topology) as fleet:
        yield _pinned_to(fleet, victim)


@contextlib.asynccontextmanager
async def _on_another_launcher(access: Access) -> AsyncIterator[EchoServer]:
    """The work runs on an agent whose watchers die with it."""
    async with echo_fleet(access, 1) as fleet:
        with contextlib.closing(ProcessGroup()) as group:
            covey = [sys.executable, "-P", "-c", "from covey.cli.main import main; main()"]
            joining = ["run", ECHO, "--replicas", "4", "--fleet", fleet.name]
            environment = {**os.environ, "COVEY_URL": access.secret_url}
            group.spawn([*covey, *joining], lambda line: None, environment=environment)
            await fleet.until(lambda view: len(view.routes.members) == 5)
            yield _pinned_to(fleet, "echo-4")
