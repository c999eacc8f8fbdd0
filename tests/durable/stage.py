"""Runs one story for every kind of work at once, on one fleet, which saves starting one each."""

import asyncio
import contextlib
import os
import secrets

import pytest
from msgspec.structs import replace

from covey.runtime import FleetConfig, RoleConfig
from covey.runtime.testing import FleetStarter
from tests.durable import roles
from tests.durable.kinds import KINDS
from tests.support import Journal

# COVEY_KINDS=run,dag narrows the suite, which makes a failure easier to read.
_ONLY = os.environ.get("COVEY_KINDS")
_CHOSEN = [kind for kind in KINDS if not _ONLY or kind.role in _ONLY.split(",")]


class Subject:
    """One kind of work under test, and its jobs. `job` is the one that a story is about."""

    def __init__(self, kind, folder):
        self.kind, self.fleet, self.role, self.folder = kind, kind.fleet, kind.role, folder
        self._journal = Journal(folder / "journal")
        self.job = self.new_job("main")
        folder.mkdir(exist_ok=True)

    def new_job(self, name, **options):
        return roles.Job(str(self.folder), f"{self.role}-{name}", **options)

    def pids(self, step, job=None):
        """The process of each time that a step has run."""
        return [entry["pid"] for entry in self._journal.read(f"{(job or self.job).name} {step}")]

    def ready_pids(self):
        return [m.pid for m in self.fleet.members(self.role) if m.state == "ready"]

    async def reaches(self, step, times=1, job=None):
        """Wait until a step has run so many times, and return the process of that time."""
        entries = await self._journal.wait(f"{(job or self.job).name} {step}", times)
        return entries[times - 1]["pid"]

    async def begin(self):
        """Start the job, and return the member that is in its step "held"."""
        await self.kind.start(self.job)
        pid = await self.reaches("held")
        return next(member for member in self.fleet.members(self.role) if member.pid == pid)

    def release(self, pid=None):
        (self.folder / (f"released-{pid}" if pid else "released")).touch()

    async def finish(self, *, held):
        """Release the job. It must have the result of the last of `held` tries at that step."""
        self.release()
        result = await self.kind.result(self.job)
        assert len(self.pids("held")) == held
        assert result == self.pids("held")[-1]
        for step in self.kind.stored_steps:
            assert len(self.pids(step)) == 1, f"the stored step {step!r} ran again"


class Stage:
    def __init__(self, folder, access):
        self.folder, self.access, self.name = folder, access, f"test-{secrets.token_hex(4)}"

    def processes(self, replicas=1, **settings):
        """A fleet with one real process for each kind."""
        agents = {
            k.role: RoleConfig(run=f"{roles.__name__}:{k.role}", tenant_concurrency=50)
            for k in _CHOSEN
        }
        agents = {role: replace(each, replicas=replicas) for role, each in agents.items()}
        config = FleetConfig(agents=agents, metrics=False, **settings)
        return self._subjects(FleetStarter(self.access)(config, name=self.name))

    def embedded(self, access=None, replicas=1):
        """A fleet whose replicas are in this process, for events that do not befall a process."""
        agents = [getattr(roles, kind.role)() for kind in _CHOSEN]
        start = FleetStarter(access or self.access)
        return self._subjects(start(*agents, replicas=replicas, name=self.name))

    @contextlib.asynccontextmanager
    async def _subjects(self, opening):
        async with opening as fleet:
            subjects = [Subject(kind(fleet), self.folder / kind.role) for kind in _CHOSEN]
            try:
                yield subjects
            finally:
                for subject in subjects:
                    subject.release()  # Otherwise a failed test would wait for the drain.
                    await subject.kind.close()


async def each(subjects, story, within=100):
    """Run `story(subject)` for all at once, and report every kind that fails, by name."""

    async def told(subject):
        try:
            async with asyncio.timeout(within):
                await story(subject)
        except (Exception, pytest.fail.Exception) as error:
            failures[subject.role] = error

    failures = {}
    await asyncio.gather(*map(told, subjects))
    if failures:
        raise BaseExceptionGroup(f"It failed for: {', '.join(failures)}", [*failures.values()])
