"""A client that gives the fleet every kind of work, and notes what it asks and is told."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from covey.agents.memory import Change, Fact, Match
from covey.bench.chaos import record
from covey.bench.chaos.accounts import burst
from covey.bench.chaos.record import kind_of
from covey.bench.chaos.settings import CHOICES, MEMORY, TOPIC, WORKER, ProcessSettings
from covey.consensus import Decision, decide
from covey.protocol import BusError, CrashLimit
from covey.runtime import Fleet
from covey.workflows import RunHandle, Runs

T = TypeVar("T")

_BATCH = 100
# With this many retries, bad luck cannot explain a task that ends with no result.
_RETRIES = 1000
# For each kind of work, how many loops give it, and the fewest seconds that each takes for one.
_LOOPS = {"call": (4, 0.3), "stream": (1, 0.5), "run": (2, 1.5), "vote": (1, 0.7), "fact": (1, 0.2)}


class ChaosClient:
    """After a kill it resumes from its record. Resubmitting accepted work would hide a loss."""

    def __init__(self, settings: ProcessSettings, fleet: Fleet) -> None:
        self._settings, self._fleet, self._runs = settings, fleet, Runs(fleet)
        self._record = record.ChaosRecord(settings.record_of(settings.name))

    async def run(self) -> None:
        settings, accepted, ended = self._settings, set[str](), set[str]()
        for note in record.read(settings.record_of(settings.name)):
            if note.kind in ("accepted", "result", "error"):
                (accepted if note.kind == "accepted" else ended).add(note.work)
        # Some batches have unrelated ids, which cost a write each: on a cluster, six on one disk.
        every = 10 if settings.cluster else 2
        async with asyncio.TaskGroup() as group:
            for kind, (loops, pace) in _LOOPS.items():
                for loop in range(loops):
                    group.create_task(self._keep_giving(kind, f"{kind}-{os.getpid()}-{loop}", pace))
            if not settings.tampering.keep:  # Accounts only grow, and in a soak nothing may.
                group.create_task(self._keep_depositing())
            for name in sorted(accepted - ended):
                go_on = self._collect if kind_of(name) == "task" else self._finish_run
                group.create_task(self._see_through(name, go_on))
            for first in range(0, settings.tasks, _BATCH):
                prefix = f"task-{settings.name}b{first}"
                mark = "x" * (first // _BATCH % every == 1)
                ids = [f"{prefix}-{n}{mark}" for n in range(min(_BATCH, settings.tasks - first))]
                if ids[-1] not in accepted:
                    due = settings.began + settings.seconds * first / settings.tasks
                    await asyncio.sleep(due - monotonic())
                    await _patiently(self._submit, ids)
                    for id in ids:
                        group.create_task(self._see_through(id, self._collect))

    @property
    def _is_over(self) -> bool:
        return monotonic() > self._settings.began + self._settings.seconds

    async def _keep_giving(self, kind: str, prefix: str, pace: float) -> None:
        give = {
            "call": self._call,
            "stream": self._stream,
            "run": self._start_run,
            "vote": self._vote,
            "fact": self._remember,
        }[kind]
        for number in itertools.count():
            self._record.note("asked", name := f"{prefix}-{number}")
            await asyncio.gather(self._see_through(name, give), asyncio.sleep(pace))
            if self._is_over:
                return

    async def _keep_depositing(self) -> None:
        for number in itertools.count():
            key, names = burst(f"turn-{os.getpid()}-{number}")
            self._record.note("asked", *names)
            deposit = partial(self._fleet.call, WORKER, "deposit", key=key)
            await asyncio.gather(
                *(self._see_through(n, deposit) for n in names), asyncio.sleep(0.5)
            )
            if self._is_over:
                return

    async def _see_through(self, name: str, work: Callable[[str], Awaitable[str]]) -> None:
        try:
            self._record.note("result", name, value=await work(name))
        except Exception as error:  # Damaged data can raise anything, and the checker must hear.
            print(name, repr(error))
            self._record.note("error", name, value=type(error).__name__)

    async def _submit(self, ids: list[str]) -> None:
        await self._fleet.submit_many(WORKER, "work", ids, id=str, retries=_RETRIES, backoff=0.01)
        self._record.note("accepted", *ids)

    async def _collect(self, id: str) -> str:
        return str(await (await _patiently(self._fleet.task, id)).result())

    async def _call(self, name: str) -> str:
        return str(await self._fleet.call(WORKER, "work", name))

    async def _stream(self, name: str) -> str:
        return " ".join([chunk async for chunk in self._fleet.stream(WORKER, "recite", name)])

    async def _start_run(self, name: str) -> str:
        given = {"name": name, "trail": []}
        await _patiently(self._runs.start, WORKER, given, thread_id=name, run_id="first")
        self._record.note("accepted", name)
        return await self._finish_run(name)

    async def _finish_run(self, name: str) -> str:
        paused = await _patiently(self._runs.wait, RunHandle(name, "first"))
        self._record.note("saw", name, value=" ".join(paused.values["trail"]))
        resumed = await _patiently(self._runs.resume, name, True, run_id="second")
        return " ".join((await _patiently(self._runs.wait, resumed)).values["trail"])

    async def _vote(self, name: str) -> str:
        return summary(await decide(self._fleet, WORKER, name, CHOICES, topic=TOPIC))

    async def _remember(self, name: str) -> str:
        """Write a fact to one replica and read it from any: how many were added, and found."""
        fact = Fact(name, "noted_by", self._settings.name)
        receipt = await self._fleet.call(MEMORY, "write", Change([fact]))
        found = await self._fleet.call(MEMORY, "history", Match(name))
        return f"{receipt['added']} {len(found)}"


def summary(decision: Decision) -> str:
    """The answer, and then each first ballot as its voter noted it."""
    ballots = decision.rounds[0].ballots.items()
    noted = (f"{voter}:{b.choice}:{b.reason.rpartition(':')[2]}" for voter, b in ballots)
    return " ".join([decision.answer or "-", *noted])


async def _patiently(work: Callable[..., Awaitable[T]], *args: Any, **options: Any) -> T:
    """Retry an operation that is safe to repeat, as a user would."""
    while True:
        with contextlib.suppress(BusError, CrashLimit):
            return await work(*args, **options)
        await asyncio.sleep(0.1)
