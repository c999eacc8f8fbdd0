"""The mains of the launchers' and clients' processes. Each reads a Part from its standard input."""

import asyncio
import contextlib
import itertools
import os
import sys
from pathlib import Path
from time import monotonic

import msgspec
import uvloop

from covey.bench.chaos import record
from covey.bench.chaos.sabotage import sabotage
from covey.bench.chaos.worker import ROLE
from covey.protocol import BusError, CoveyError
from covey.runtime import Access, Fleet, FleetConfig, RoleConfig, connect
from covey.runtime.launching.foreground import until_signalled
from covey.runtime.launching.launch import up

FLEET = "chaos"
REPLICAS = 3
_BATCH, _CALLERS = 100, 6
# So many that a task which ends with no result was not simply unlucky.
_RETRIES = 1000


class Part(msgspec.Struct):
    name: str
    access: Access
    folder: str
    broken: list[str]
    tasks: int = 0
    began: float = 0.0
    seconds: float = 0.0

    def record_of(self, name: str) -> Path:
        return Path(self.folder, f"{name}.record")


class Client:
    """Submits at a steady pace, collects, and calls. After a kill it goes on from its record."""

    def __init__(self, part: Part, fleet: Fleet) -> None:
        self._part, self._fleet = part, fleet
        self._record = record.Record(part.record_of(part.name))
        self._accepted, self._collected = set[str](), set[str]()
        for note in record.read(part.record_of(part.name)):
            (self._accepted if note.kind == "accepted" else self._collected).add(note.work)

    async def run(self) -> None:
        part = self._part
        async with asyncio.TaskGroup() as group:
            for caller in range(_CALLERS):
                group.create_task(self._keep_calling(f"call-{os.getpid()}-{caller}"))
            # Never submitted again, since that would hide a loss.
            for id in sorted(self._accepted - self._collected):
                group.create_task(self._collect(id))
            for first in range(0, part.tasks, _BATCH):
                prefix = f"{part.name}b{first}"
                ids = [f"{prefix}-{index}" for index in range(min(_BATCH, part.tasks - first))]
                if ids[-1] not in self._accepted:
                    await asyncio.sleep(
                        part.began + part.seconds * first / part.tasks - monotonic()
                    )
                    await self._submit(prefix, ids)
                    for id in ids:
                        group.create_task(self._collect(id))

    async def _submit(self, prefix: str, ids: list[str]) -> None:
        while True:
            with contextlib.suppress(BusError):
                await self._fleet.submit_many(
                    ROLE, "work", ids, prefix=prefix, retries=_RETRIES, backoff=0.01
                )
                return self._record.note("accepted", *ids)
            await asyncio.sleep(0.1)

    async def _collect(self, id: str) -> None:
        while True:
            try:
                return self._record.note(
                    "result", id, value=await (await self._fleet.task(id)).result()
                )
            except BusError:
                await asyncio.sleep(0.1)
            except CoveyError as error:
                return self._record.note("error", id, value=type(error).__name__)

    async def _keep_calling(self, caller: str) -> None:
        for number in itertools.count():
            if monotonic() > self._part.began + self._part.seconds:
                return
            self._record.note("asked", name := f"{caller}-{number}")
            try:
                self._record.note("result", name, value=await self._fleet.call(ROLE, "work", name))
            except CoveyError as error:
                self._record.note("error", name, value=type(error).__name__)
                await asyncio.sleep(0.1)


async def _client(part: Part) -> None:
    sabotage(part.broken)
    async with connect(part.access, fleet=FLEET) as fleet:
        await Client(part, fleet).run()


async def _launcher(part: Part) -> None:
    options = {"record": str(part.record_of("agents")), "broken": part.broken}
    role = RoleConfig(run="covey.bench.chaos.worker:worker", replicas=REPLICAS, options=options)
    config = FleetConfig(name=FLEET, agents={ROLE: role})
    running = up(config, url=part.access, topology="star", folder=part.folder)
    await until_signalled(running, lambda launcher: None)


if __name__ == "__main__":
    given = msgspec.json.decode(sys.stdin.buffer.read(), type=Part)
    uvloop.run((_client if given.name.startswith("client") else _launcher)(given))
