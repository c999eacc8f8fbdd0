"""Seconds from a fault until the interrupted work starts again in another process."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from time import monotonic

import psutil

from covey.bench.calls.contenders import ECHO, EchoServer, echo_fleet, on_covey, on_peer
from covey.bench.calls.peers import PeerWork
from covey.bench.harness import Row, scratch_server, spawn_covey
from covey.runtime import Access, Fleet
from covey.runtime.calls.balance import pinned
from covey.runtime.launcher.children import ProcessGroup
from covey.topologies import Hierarchical, Star, Topology

Starter = Callable[[Access], AbstractAsyncContextManager[EchoServer]]


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


def _freeze(pid: int) -> None:
    os.kill(pid, signal.SIGSTOP)


def _kill_launcher(pid: int) -> None:
    _kill(psutil.Process(psutil.Process(pid).ppid()).ppid())  # Its parent is a template.


_FAULTS = {"killed": _kill, "frozen": _freeze, "launcher killed": _kill_launcher}
WORKER_FAULTS = ("killed", "frozen")


async def of_covey(rounds: int) -> list[Row]:
    cases: list[tuple[str, Starter, str]] = [
        (name, partial(_aimed, topology, victim), fault)
        for name, topology, victim in (
            ("a worker", None, "echo-0"),
            ("a star's hub", Star(), "echo-0"),
            ("a relay", Hierarchical(fan_out=1), "echo-1"),
        )
        for fault in WORKER_FAULTS
    ]
    cases.append(("four agents", _on_another_launcher, "launcher killed"))
    return [await recoveries(*case, rounds) for case in cases]


async def of_peers(peers: Sequence[str], patience: float) -> list[Row]:
    """Measure all the peers at once, each on its own server, since they mostly wait."""
    theirs = await asyncio.gather(
        *(
            recoveries(name, partial(on_peer, name, workers=2), fault, 1, patience)
            for name in peers
            for fault in WORKER_FAULTS
        )
    )
    start = partial(on_covey, workers=2)
    return [await recoveries("covey", start, f, 1, patience) for f in WORKER_FAULTS] + theirs


async def recoveries(
    name: str, start: Starter, fault: str, rounds: int, patience: float = 10.0
) -> Row:
    samples = [await recovery(start, _FAULTS[fault], patience) for _ in range(rounds)]
    shown = [f"not in {patience:g}" if seconds is None else seconds for seconds in samples]
    return {"name": name, "fault": fault, "seconds_until_restart": shown}


async def recovery(start: Starter, strike: Callable[[int], None], patience: float) -> float | None:
    async with scratch_server() as server, start(server.access) as service:
        with tempfile.NamedTemporaryFile() as file:
            journal = Path(file.name)
            call = asyncio.ensure_future(service.call(PeerWork("", file.name)))
            try:
                if not (first := await _entry(journal, 0, 30)):
                    return None
                await asyncio.sleep(random.uniform(0.5, 1))  # to any point between heartbeats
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


def pinned_to(fleet: Fleet, victim: str) -> EchoServer:
    members = fleet.members("echo")
    key = next(key for key in map(str, itertools.count()) if pinned(members, key).id == victim)
    return EchoServer(lambda work: fleet.call("echo", "echo", work, key=key))


@contextlib.asynccontextmanager
async def _aimed(
    topology: Topology | None, victim: str, access: Access
) -> AsyncIterator[EchoServer]:
    async with echo_fleet(access, 3, topology) as fleet:
        yield pinned_to(fleet, victim)


@contextlib.asynccontextmanager
async def _on_another_launcher(access: Access) -> AsyncIterator[EchoServer]:
    """The work runs on an agent whose watchers die with it."""
    async with echo_fleet(access, 1) as fleet:
        with contextlib.closing(ProcessGroup()) as group:
            joining = ["run", ECHO, "--replicas", "4", "--fleet", fleet.name]
            spawn_covey(group, *joining, access=access)
            await fleet.until(lambda view: len(view.routes.members) == 5)
            yield pinned_to(fleet, "echo-4")
