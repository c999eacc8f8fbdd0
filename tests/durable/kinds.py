"""How a client uses each kind of durable work, through the public API.

To put another kind through every event, give it a role in `roles` and an adapter in `KINDS`.
"""

import asyncio
import contextlib
from pathlib import Path
from typing import ClassVar

import msgspec

from covey.protocol import RemoteError, UnknownActor
from covey.workflows import RunFailed, RunHandle, Runs, run_vertices_on
from tests.durable import roles


class Kind:
    """An adapter has `start(job)`, `result(job)`, and `discard(job)` for a job that failed."""

    role: str
    stored_steps = ("first",)  # Those that are done, and never repeated, once "held" has begun.
    failure: type[Exception]  # What `result` raises when the job's own code has.

    def __init__(self, fleet):
        self.fleet = fleet

    async def close(self):
        pass


class Task(Kind):
    role, stored_steps, failure = "task", (), RemoteError
    options: ClassVar = {}

    async def start(self, job):
        # With no retries, an event that wrongly counts as a failed attempt makes a dead letter.
        await self.fleet.submit(self.role, "held", job, id=job.name, retries=0, **self.options)

    async def result(self, job):
        return await (await self.fleet.task(job.name)).result()

    async def discard(self, job):
        assert await self.fleet.tasks.cancel(state="failed", prefix=job.name) == 1


class TenantTask(Task):
    """It waits in a flow, and runs under a reservation."""

    role = "tenant"
    options: ClassVar = {"priority": 1, "tenant": "acme"}


class Actor(Kind):
    role, failure = "actor", RemoteError

    async def start(self, job):
        # A call would wait for a replica, but only a call is refused when actors have no room.
        if job.padding:
            await self.fleet.call(self.role, "begin", job, key=job.name)
        else:
            await self.fleet.submit(self.role, "begin", job, key=job.name)

    async def result(self, job):
        while True:
            with contextlib.suppress(UnknownActor):
                if held := (await self.fleet.actors.get(self.role, job.name)).state["held"]:
                    return held
            async for dead in self.fleet.tasks.list(role=self.role, state="failed"):
                task = await self.fleet.task(dead.id)
                if (await task.payload())["name"] == job.name:
                    return await task.result()
            await asyncio.sleep(0.05)

    async def discard(self, job):
        assert await self.fleet.actors.delete(self.role, job.name)


class Run(Kind):
    role, failure = "run", RunFailed

    async def start(self, job):
        given = {"job": msgspec.to_builtins(job)}
        await Runs(self.fleet).start(self.role, given, thread_id=job.name, run_id="only")

    async def result(self, job):
        return self.output((await Runs(self.fleet).wait(RunHandle(job.name, "only"))).values)

    def output(self, state):
        return state["held"]

    async def discard(self, job):
        await Runs(self.fleet).delete(job.name)


class WaitingRun(Run):
    """It sleeps and waits for a signal before its step "held"."""

    role = "waiter"

    async def start(self, job):
        await super().start(job)
        await Runs(self.fleet).signal(job.name, "go", idempotency_key="only")


class Dag(Run):
    role = "dag"

    def output(self, state):
        return state["outputs"]["held"]


class VertexProgram(Kind):
    """One call both starts it and waits for it, and a later caller finds it by its name."""

    role, failure = "vertex", RemoteError

    def __init__(self, fleet):
        super().__init__(fleet)
        self._driven = {}

    async def start(self, job):
        options = {"parameters": msgspec.to_builtins(job), "checkpoint_every": 1, "job": job.name}
        driving = run_vertices_on(
            self.fleet, self.role, roles.Steps, [], values={0: job.padding}, **options
        )
        self._driven[job.name] = asyncio.ensure_future(driving)

    async def result(self, job):
        if job.name not in self._driven:
            await self.start(job)
        return (await asyncio.shield(self._driven[job.name]))[0]

    async def discard(self, job):
        """A job's checkpoints go when it finishes."""
        Path(job.folder, "mended").touch()
        await self.start(job)
        await self.result(job)

    async def close(self):
        for driving in self._driven.values():
            driving.cancel()
        await asyncio.gather(*self._driven.values(), return_exceptions=True)


KINDS = (Task, Actor, TenantTask, Run, WaitingRun, Dag, VertexProgram)
