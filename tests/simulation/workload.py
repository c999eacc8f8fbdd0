"""The simulated fleet's agent and clients, which note what they do as a chaos run's do."""

import asyncio
import contextlib
import itertools

from covey.bench.chaos.accounts import add_accounts, burst, read_accounts
from covey.bench.chaos.record import Note, kind_of
from covey.bench.chaos.roles import Dossier
from covey.bench.chaos.settings import CHUNKS, STEPS
from covey.protocol import BusError, Conflict, CoveyError, CrashLimit
from covey.workflows import START, RunHandle, Runs, StateGraph, interrupt, sleep, wait_for
from tests.simulation import keyed

ROLE = "worker"
KINDS = ("call", "stream", "task", "batch", "write", "input", "run", "turn")
# Far longer than the faults last, so that only work that is stuck runs out of time.
PATIENCE = 90.0
_SHARES = ({}, {}, {"tenant": "a"}, {"tenant": "b", "priority": 1}, {"priority": -1})
_LARGE = 3000  # too large to go in a task's record


class Workload:
    def __init__(self, world, is_alive):
        self._world, self._chance = world, world.chance("work")
        self.notes, self._runs, self._keys = [], itertools.count(), {}
        self.ledgers = keyed.Ledgers(self.step, is_alive)
        self.revisions = {}  # of each acknowledged write
        self.refused = {}  # the key of each value whose write was told of a conflict

    def note(self, kind, work, value="", attempt=0):
        process = asyncio.get_running_loop()
        if process.state == "running":
            self.notes.append(Note(kind, work, self._world.now, process.pid, value, attempt))
            self._world.note(process.name, kind, work, value, attempt)

    async def step(self, work, label="", attempt=0):
        """Take a while, and return a value that no other run does."""
        value = f"{label}:{next(self._runs)}"
        self.note("started", work, value, attempt)
        await asyncio.sleep(self._chance.choice((0, 0.002, 0.05, 0.4, 1.5)))
        self.note("finished", work, value, attempt)
        return value

    def graph(self):
        """Two of its nodes run side by side. One sleeps, one pauses and one awaits a signal."""

        def node(step):
            async def run(state):
                self.note("saw", state["name"], " ".join(state["trail"]))
                if step == "approve":
                    interrupt(state["name"])
                elif step == "price":
                    sleep(0.3)
                elif step == "file":
                    assert wait_for("filed") == state["name"]
                return {"trail": [await self.step(state["name"], step)]}

            return run

        builder = StateGraph(Dossier)
        for step in STEPS:
            builder.add_node(step, node(step))
        draft, check, price, approve, file = STEPS
        builder.add_edge(START, draft).add_edge(draft, check).add_edge(draft, price)
        builder.add_edge([check, price], approve).add_edge(approve, file)
        return builder.compile()

    def agent(self):
        agent = self.graph().as_agent(ROLE)

        @agent.handler
        async def work(name: str, ctx):
            padding = " " * (len(name) - len(name := name.strip()))
            value = await self.step(name, attempt=ctx.attempt)
            if name.endswith("3") and kind_of(name) == "task" and ctx.attempt == 1:
                raise ValueError("The first attempt fails, so that there is a retry.")
            return value + padding

        @agent.handler
        async def chunks(name: str):
            for index in range(CHUNKS):
                yield await self.step(name, str(index))

        @agent.handler
        async def relay(given: tuple[str, str, float], ctx):
            await insist(keyed.deliver, ctx.fleet, ROLE, *given)

        add_accounts(agent, self.step)
        agent.keyed(keyed.KIND, self.ledgers.turn)
        return agent

    async def give(self, fleet, kind, number):
        """Give the fleet one piece of work, and note how it ends."""
        await getattr(self, f"_{kind}")(fleet, f"{kind}-{number}")

    async def _outcome(self, name, result):
        try:
            self.note("result", name, (await result).strip())
        except CoveyError as error:
            self.note("error", name, type(error).__name__)

    async def _call(self, fleet, name):
        self.note("asked", name)
        await self._outcome(name, fleet.call(ROLE, "work", name, timeout=PATIENCE))

    async def _turn(self, fleet, name):
        key, names = burst(name)
        for each in names:
            self.note("asked", each)
        calls = (fleet.call(ROLE, "deposit", each, key=key, timeout=PATIENCE) for each in names)
        await asyncio.gather(*map(self._outcome, names, calls))

    async def _stream(self, fleet, name):
        async def joined():
            return " ".join([c async for c in fleet.stream(ROLE, "chunks", name, timeout=PATIENCE)])

        self.note("asked", name)
        await self._outcome(name, joined())

    async def _task(self, fleet, name):
        payload = name + " " * self._chance.choice((0, 0, _LARGE))
        options = {"retries": 20, "backoff": 0.1, "delay": self._chance.choice((0, 0, 0.5))}
        options |= self._chance.choice(_SHARES)
        self.note("asked", name)
        task = await insist(fleet.submit, ROLE, "work", payload, id=name, **options)
        self.note("accepted", name)
        await self._outcome(name, task.result())

    async def _batch(self, fleet, name):
        prefix = f"task-{name}"
        names = [f"{prefix}-{index}" for index in range(6)]
        for each in names:
            self.note("asked", each)
        options = {"prefix": prefix, "retries": 20, "backoff": 0.1} | self._chance.choice(_SHARES)
        batch = await insist(fleet.submit_many, ROLE, "work", names, **options)
        for each in names:
            self.note("accepted", each)
        await asyncio.gather(*map(self._outcome, names, (task.result() for task in batch)))

    async def _input(self, fleet, name):
        """Half go through a replica, which may lease the key with no queue."""
        key, delay = self._chance.choice(keyed.KEYS), self._chance.choice((0, 0, 0, 0.3, 7))
        self.note("asked", name)
        if self._chance.random() < 0.5:
            await insist(keyed.deliver, fleet, ROLE, key, name, delay)
        else:
            given = key, name, delay
            await insist(fleet.call, ROLE, "relay", given, timeout=PATIENCE, errors=CoveyError)
        self.note("accepted", name)
        self._keys[name] = key
        await self._outcome(name, insist(keyed.result, fleet, key, name))

    async def _run(self, fleet, name):
        self.note("asked", name)
        given = {"name": name, "trail": []}
        await insist(Runs(fleet).start, ROLE, given, thread_id=name, run_id="first")
        self.note("accepted", name)
        await self._outcome(name, self._finish_run(fleet, name))

    async def _finish_run(self, fleet, name):
        runs = Runs(fleet)
        paused = await insist(runs.wait, RunHandle(name, "first"))
        self.note("saw", name, " ".join(paused.values["trail"]))
        resumed = await insist(runs.resume, name, True, run_id="second")
        await insist(runs.signal, name, "filed", name, idempotency_key="only")
        return " ".join((await insist(runs.wait, resumed)).values["trail"])

    async def _write(self, fleet, name):
        """Enough writes at once to share a commit, some of which race for one key."""
        store = await insist(fleet.store, "written")

        async def write(key):
            self.note("finished", key, value := f":{next(self._runs)}")
            try:
                self.revisions[key] = await store.put(key, value.encode(), expect=0)
            except Conflict:
                self.refused[value] = key
            except BusError:
                pass  # It may or may not be stored.
            else:
                self.note("asked", key)
                self.note("result", key, value)

        keys = [f"{name}-{index}" for index in range(24)]
        contested = [f"write-contested-{self._chance.randrange(6)}" for _ in range(2)]
        await asyncio.gather(*map(write, keys + contested[: self._chance.randrange(3)]))

    async def stored(self, fleet, works):
        """The result that the fleet holds for each piece of work, once it is done."""
        results, written = {}, await fleet.store("written")
        give_up = self._world.now + PATIENCE
        for name, work in works.items():
            if work.accepted:
                with contextlib.suppress(CoveyError, TimeoutError):
                    async with asyncio.timeout(max(give_up - self._world.now, 20)):
                        results[name] = await self._collect(fleet, name)
                    if not work.outcomes and self._world.processes[work.given.pid].state == "dead":
                        self.note("result", name, results[name])
        if ROLE in fleet.actors.roles():
            results |= await read_accounts(fleet, ROLE, within=PATIENCE)
        async for entry in written.scan():
            if self.revisions.get(entry.key, entry.revision) == entry.revision:
                results[entry.key] = entry.value.decode()
        return results

    async def _collect(self, fleet, name):
        if kind_of(name) == "task":
            return (await (await fleet.task(name)).result()).strip()
        if kind_of(name) == "run":
            return await self._finish_run(fleet, name)
        return await keyed.result(fleet, self._keys[name], name)


async def insist(function, *args, errors=(BusError, CrashLimit), **options):
    """Repeat something that is safe to repeat, as a user would after an outage."""
    while True:
        with contextlib.suppress(errors):
            return await function(*args, **options)
        await asyncio.sleep(0.2)
