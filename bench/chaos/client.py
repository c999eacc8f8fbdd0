"""A client that gives the fleet every kind of work, and notes what it asks and is told."""

import asyncio
import contextlib
import itertools
import math
import os
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar

from covey.agents.memory import Change, Fact, Match
from covey.bench.chaos import record
from covey.bench.chaos.accounts import burst, deposit
from covey.bench.chaos.record import kind_of
from covey.bench.chaos.roles import Ring
from covey.bench.chaos.settings import (
    CHOICES,
    DAG,
    HOPS,
    HOSTED,
    MEMORY,
    SCHEDULE,
    THREADS,
    TICK_EVERY,
    TOPIC,
    VERTICES,
    WORKER,
    ProcessSettings,
)
from covey.consensus import Decision, decide
from covey.protocol import BusError, CrashLimit
from covey.runtime import Fleet, UnknownTask
from covey.runtime.durable.schedule_records import task_id
from covey.workflows import RunHandle, Runs, run_vertices_on

T = TypeVar("T")

_BATCH = 100
# With this many retries, bad luck cannot explain a task that ends with no result.
_RETRIES = 1000
# For each kind of work: its role, how many loops give it, and the fewest seconds for each piece.
_LOOPS = {
    "call": (WORKER, 4, 0.3),
    "stream": (WORKER, 1, 0.5),
    "turn": (WORKER, 2, 1.0),
    "run": (WORKER, 2, 1.5),
    "dag": (DAG, 1, 1.5),
    "hosted": (HOSTED, 1, 1.5),
    "job": (VERTICES, 1, 1.5),
    "vote": (WORKER, 1, 0.7),
    "fact": (MEMORY, 1, 0.2),
}
# One batch in this many has a priority, and one in that many has a tenant.
_PRIORITY_EVERY, _TENANT_EVERY = 7, 5


class ChaosClient:
    """After a kill it resumes from its record. Resubmitting accepted work would hide a loss."""

    def __init__(self, settings: ProcessSettings, fleet: Fleet) -> None:
        self._settings, self._fleet, self._runs = settings, fleet, Runs(fleet)
        path = settings.record_of(settings.name)
        # One that is started again after the end only collects.
        self._is_late = path.exists() and monotonic() > settings.began + settings.seconds
        self._record = record.ChaosRecord(path)
        self._accepted, self._ended = set[str](), set[str]()
        for note in record.read(path):
            if note.kind in ("accepted", "result", "error"):
                (self._accepted if note.kind == "accepted" else self._ended).add(note.work)

    async def run(self) -> None:
        go_on = {"task": self._collect, "schedule": self._collect_tick}
        async with asyncio.TaskGroup() as group:
            for kind, (role, loops, pace) in _LOOPS.items():
                for loop in range(
                    loops if role in self._settings.roles and not self._is_late else 0
                ):
                    group.create_task(self._keep_giving(kind, f"{kind}-{os.getpid()}-{loop}", pace))
            for name in sorted(self._accepted - self._ended):
                finish = go_on.get(kind_of(name), self._finish_run)
                group.create_task(self._see_through(name, finish))
            if self._settings.first_tick:
                group.create_task(self._expect_ticks(group))
            await self._submit_all(group)

    async def _submit_all(self, group: asyncio.TaskGroup) -> None:
        settings = self._settings
        # A batch is about a second's worth, so that waiting for each does not set the pace.
        size = _BATCH * math.ceil(settings.tasks / max(settings.seconds, 60) / _BATCH) or _BATCH
        for batch, first in enumerate(range(0, settings.tasks, size)):
            # Ids that end in a letter are unrelated, as UUIDs are, and cost a write each.
            mark = "x" * (settings.cluster or batch % 2)
            count = min(size, settings.tasks - first)
            ids = [f"task-{settings.name}b{first}-{n}{mark}" for n in range(count)]
            if ids[-1] in self._accepted:
                continue
            await self._until(settings.seconds * first / settings.tasks)
            await _patiently(
                self._fleet.submit_many,
                WORKER,
                "work",
                ids,
                id=str,
                retries=_RETRIES,
                backoff=0.01,
                priority=batch % 3 - 1 if batch % _PRIORITY_EVERY == 2 else 0,
                tenant=f"tenant{batch % 3}" if batch % _TENANT_EVERY == 2 else "",
            )
            self._record.note("accepted", *ids)
            for id in ids:
                group.create_task(self._see_through(id, self._collect))

    async def _expect_ticks(self, group: asyncio.TaskGroup) -> None:
        """The schedule was set before the clients began, which promised each of these tasks."""
        for number in range(int(self._settings.seconds / TICK_EVERY)):
            tick = round((self._settings.first_tick + number * TICK_EVERY) * 1000)
            if (id := task_id(SCHEDULE, tick)) not in self._accepted:
                await self._until(number * TICK_EVERY)
                self._record.note("accepted", id)
                group.create_task(self._see_through(id, self._collect_tick))

    async def _until(self, seconds: float) -> None:
        await asyncio.sleep(self._settings.began + seconds - monotonic())

    async def _keep_giving(self, kind: str, prefix: str, pace: float) -> None:
        give = {
            "call": self._call,
            "stream": self._stream,
            "turn": self._deposit,
            "job": self._pass_around,
            "vote": self._vote,
            "fact": self._remember,
        }.get(kind, self._start_run)
        due = monotonic()
        for number in itertools.count():
            name = f"{prefix}-{number}"
            names = burst(name)[1] if kind == "turn" else [name]
            self._record.note("asked", *names)
            await asyncio.gather(*(self._see_through(name, give) for name in names))
            ends = self._settings.began + self._settings.seconds
            if (due := max(due + pace, monotonic())) > ends:
                return
            await asyncio.sleep(due - monotonic())

    async def _see_through(self, name: str, work: Callable[[str], Awaitable[str]]) -> None:
        try:
            self._record.note("result", name, value=await work(name))
        except Exception as error:  # Damaged data can raise anything, and the checker must hear.
            print(name, repr(error))
            self._record.note("error", name, value=type(error).__name__)

    async def _collect(self, id: str) -> str:
        return str(await (await _patiently(self._fleet.task, id)).result())

    async def _collect_tick(self, id: str) -> str:
        while True:
            with contextlib.suppress(UnknownTask):  # It exists only once a launcher has ticked.
                return await self._collect(id)
            await asyncio.sleep(TICK_EVERY)

    async def _call(self, name: str) -> str:
        return str(await self._fleet.call(WORKER, "work", name))

    async def _stream(self, name: str) -> str:
        return " ".join([chunk async for chunk in self._fleet.stream(WORKER, "recite", name)])

    async def _deposit(self, name: str) -> str:
        return await deposit(self._fleet, WORKER, name, key=burst(name.rpartition(".")[0])[0])

    async def _start_run(self, name: str) -> str:
        role = THREADS[kind_of(name)]
        given = {"name": name} if role == DAG else {"name": name, "trail": list[str]()}
        order = {"tenant": "tenant0", "priority": 1} if name.endswith("1") else {}
        await _patiently(self._runs.start, role, given, thread_id=name, run_id="first", **order)
        self._record.note("accepted", name)
        return await self._finish_run(name)

    async def _finish_run(self, name: str) -> str:
        paused = await _patiently(self._runs.wait, RunHandle(name, "first"))
        self._record.note("saw", name, value=trail(paused.values))
        resumed = await _patiently(self._runs.resume, name, True, run_id="second")
        if kind_of(name) == "run":
            await _patiently(self._runs.signal, name, "filed", name, idempotency_key="once")
        return trail((await _patiently(self._runs.wait, resumed)).values)

    async def _pass_around(self, name: str) -> str:
        ring = [(vertex, (vertex + 1) % HOPS) for vertex in range(HOPS)]
        counts = await _patiently(
            run_vertices_on, self._fleet, VERTICES, Ring, ring, checkpoint_every=3, job=name
        )
        return " ".join(map(str, counts.values()))

    async def _vote(self, name: str) -> str:
        return summary(await decide(self._fleet, WORKER, name, CHOICES, topic=TOPIC))

    async def _remember(self, name: str) -> str:
        """Write a fact to one replica and read it from any: how many were added, and found."""
        fact = Fact(name, "noted_by", self._settings.name)
        receipt = await self._fleet.call(MEMORY, "write", Change([fact]))
        found = await self._fleet.call(MEMORY, "history", Match(name))
        return f"{receipt['added']} {len(found)}"


def trail(state: dict[str, Any]) -> str:
    """The value of each step that a state graph or a DAG has stored."""
    return " ".join(state["trail"] if "trail" in state else state["outputs"].values())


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
