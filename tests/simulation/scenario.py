"""One seed's run: a fleet, its work, the faults that strike it, and the verdict."""

import asyncio
import contextlib
import logging
import traceback
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from covey.bench.chaos import checker
from covey.bench.chaos.plan import Fault
from covey.bench.chaos.record import kind_of
from covey.protocol import BusError, LaunchError, Member, Subjects
from covey.runtime.bus.access import Access
from covey.runtime.client.fleet import Fleet
from covey.runtime.membership.joining import claim, keep_watch, open_node
from covey.runtime.membership.registry import member_key
from covey.runtime.membership.view import FleetSpec
from covey.runtime.worker.worker import Worker
from tests.simulation.network import Server
from tests.simulation.workload import KINDS, PATIENCE, ROLE, Workload
from tests.simulation.world import Process, Stuck, World

FAULTS = ("kill", "freeze", "drain", "evict", "cut", "lose", "lose_acks", "delay", "restart")
CRASHED = "raised an exception that nothing expects"
REPEATED = "ran twice, though no process was lost"
FALSE_CONFLICT = "was stored, though its writer was told of a conflict"

_ACCESS, _FLEET = Access(url="nats://memory:4222"), "simulated"
_SECONDS, _PIECES, _CLIENTS = 6.0, 24, 2


@dataclass
class Outcome:
    seed: int
    violations: dict
    digest: str
    seen: Counter  # the faults that struck, the work that was given, and how much was repeated
    trace: list = field(repr=False)


def simulate(seed, *, faults=FAULTS, kinds=KINDS):
    """Each seed takes only some of the faults, since one kind can hide what another would show."""
    logging.disable(logging.CRITICAL)
    try:
        with World(seed).running() as world:
            return Scenario(world, faults, kinds).play()
    finally:
        logging.disable(logging.NOTSET)


class _Unmonitored:
    def __init__(self, node, executor):
        self.commands = {}

    def beat(self, now):
        pass

    def close(self, launcher):
        pass


class Scenario:
    """It stands in for the launcher: an agent that ends is started again after a while."""

    def __init__(self, world, faults, kinds):
        self.world, self.server = world, Server(world)
        self.work = Workload(world, self._is_alive)
        self._chance = chance = world.chance("plan")
        self._faults = chance.sample(faults, min(chance.randint(1, 4), len(faults)))
        self._kinds, self._concurrency = kinds, chance.choice((2, 4, 16))
        self._agents, self._clients, self._calm = {}, {}, False
        self._strikes, self._seen, self._giving = [], Counter(), []

    def play(self):
        world, violations = self.world, {}
        try:
            violations = self._play()
        except Stuck as error:
            violations[checker.HANGING] = [str(error)]
        for name, error in world.crashes:
            if isinstance(error, NotImplementedError):
                raise error
            told = "".join(traceback.format_exception(error))
            violations.setdefault(CRASHED, []).append(f"{name}: {told}")
        return Outcome(world.seed, violations, world.digest(), self._seen, world.trace)

    def _play(self):
        world, chance = self.world, self._chance
        world.finish(Process(world, "founder").create_task(self._found()))
        for _ in range(chance.randint(1, 3)):
            self._start_agent()
        for _ in range(_CLIENTS):
            self._start_client()
        start = world.now + 0.2
        for number in range(_PIECES):
            world.at(start + chance.uniform(0, _SECONDS), self._give, number)
        for _ in range(chance.randint(2, 8) if self._faults else 0):
            world.at(start + chance.uniform(0, _SECONDS), self._aim, chance.choice(self._faults))
        world.run(lambda: world.crashes, within=_SECONDS + 4)
        self._calm = True
        for _ in range(int(PATIENCE) + 10):
            if world.crashes or all(t.done() or p.state == "dead" for p, t in self._giving):
                break
            world.run(lambda: False, within=1)
        if world.crashes:
            return {}
        stored = world.finish(Process(world, "auditor").create_task(self._audit()), within=1000)
        return self._judge(stored)

    def _judge(self, stored):
        works = checker.histories(self.work.notes)
        tasks = sum(kind_of(name) == "task" for name in works)
        verdict = checker.judge(works, checker.StoredResults(stored, 0), self._strikes, tasks)
        found = verdict.violations | self.work.ledgers.violations
        for kind, tally in verdict.tallies.items():
            self._seen.update({kind: tally.given, "repeated": tally.repeated})
        if wrong := [key for value, key in self.work.refused.items() if stored.get(key) == value]:
            found[FALSE_CONFLICT] = wrong
        if set(self._faults) <= {"drain"}:
            for name, work in works.items():
                if any(first.attempt == again.attempt for first, again in work.repeats()):
                    found.setdefault(REPEATED, []).append(name)
        return found

    def _is_alive(self, lease):
        """Whether the server's own record says that a lease's holder is alive."""
        subjects = Subjects(_FLEET)
        view = self.server.jetstream.streams[subjects.stream("view")]
        (stored,) = view.matching(subjects.stored("view", f"value.{member_key(lease.member)}"))
        member = msgspec.json.decode(stored.data, type=Member)
        return member.alive and member.incarnation == lease.incarnation

    # Processes.

    @contextlib.asynccontextmanager
    async def _node(self, me):
        process = asyncio.get_running_loop()
        parts = {"clock": process.clock, "system": process.system}
        async with open_node(_ACCESS, _FLEET, me, transport=self.server.transport, **parts) as node:
            node.services.failure.add_done_callback(lambda f: self._failed(process, f.result()))
            yield node

    def _failed(self, process, error):
        # An agent that was replaced while it was away exits, as it should.
        if not isinstance(error, LaunchError):
            self.world.crashes.append((process.name, error))
        self._end(process)

    def _spawn(self, process, work):
        def ended(task):
            if not task.cancelled() and task.exception():
                self.world.crashes.append((process.name, task.exception()))

        task = process.create_task(work)
        task.add_done_callback(ended)
        return task

    def _end(self, process):
        if process.state in ("running", "frozen"):
            self.world.note(process.name, "ends")
            process.kill()
            for group, start in (
                (self._agents, self._start_agent),
                (self._clients, self._start_client),
            ):
                if process in group:
                    del group[process]
                    self.world.after(self._chance.choice((0.05, 0.5, 2.5)), start)

    async def _found(self):
        async with self._node("founder") as node:
            await node.events.ensure()
            await node.registry.update_spec(lambda _: FleetSpec(roles=(ROLE,)))

    async def _audit(self):
        async with self._node("auditor") as node:
            return await self.work.stored(Fleet(node), checker.histories(self.work.notes))

    def _start_agent(self):
        process = Process(self.world, "agent")
        self._agents[process] = process.create_future()
        self._spawn(process, self._serve(process, self._agents[process]))

    def _start_client(self):
        process = Process(self.world, "client")
        self._clients[process] = None
        self._spawn(process, self._connect(process))

    async def _serve(self, process, told_to_drain):
        starter, pid = f"launcher_{process.pid}", process.pid
        draft = Member(
            id="",
            role=ROLE,
            state="starting",
            incarnation="",
            pid=pid,
            launcher=starter,
            concurrency=self._concurrency,
            tenant_concurrency=2,
        )
        with contextlib.suppress(BusError):  # It could not join, and is started again.
            async with self._node(starter) as host:
                member = await claim(host.registry, draft, set())
            async with self._node(member.id) as node:
                worker = Worker(self.work.agent(), node, member, _Unmonitored)
                async with worker.serving():
                    await worker.drain(await told_to_drain)
        self._end(process)

    async def _connect(self, process):
        with contextlib.suppress(BusError):
            async with self._node(f"client_{process.pid}") as node:
                keep_watch(node)
                self._clients[process] = Fleet(node)
                await process.create_future()
        self._end(process)

    def _give(self, number):
        if not (ready := [process for process, fleet in self._clients.items() if fleet]):
            self.world.after(0.1, self._give, number)
            return
        process, kind = self._chance.choice(ready), self._chance.choice(self._kinds)
        work = self.work.give(self._clients[process], kind, number)
        self._giving.append((process, self._spawn(process, work)))

    # Faults.

    def _aim(self, fault):
        """Half of the faults wait for a write, since chance seldom falls between two writes."""
        world, chance = self.world, self._chance
        if chance.random() < 0.5:
            self._strike(fault)
            return
        self.server.after_writes += [
            lambda writer: world.after(0, self._strike, fault, writer),
            *[lambda writer: None] * chance.randrange(8),
        ]

    def _strike(self, fault, writer=None):
        world, chance = self.world, self._chance
        agents, clients = list(self._agents), list(self._clients)
        possible = agents if fault in ("drain", "evict") else agents * 2 + clients
        if not possible or self._calm:
            return
        victim = writer if writer in possible else chance.choice(possible)
        lasts = chance.choice((0.1, 0.8, 2.0, 3.5))
        weather = self.server.weather[victim.pid]
        world.note("fault", fault, victim.name, lasts)
        self._seen[fault] += 1

        def for_a_while(name, value):
            setattr(weather, name, value)
            world.after(lasts, setattr, weather, name, 0)

        match fault:
            case "kill":
                self._strikes.append(
                    checker.Strike(Fault("kill", "agent"), world.now, (victim.pid,))
                )
                self._end(victim)
            case "freeze":
                victim.freeze()
                world.after(lasts, victim.thaw)
            case "drain" | "evict":  # An eviction is a drain that runs out of time.
                if not self._agents[victim].done():
                    self._agents[victim].set_result(PATIENCE if fault == "drain" else 0.0)
            case "cut":
                for_a_while("cut", True)
                for transport in self.server.transports:
                    if transport.process is victim:
                        transport.cut()
            case "lose":
                for_a_while("loss", chance.choice((0.05, 0.3, 1.0)))
            case "lose_acks":
                for_a_while("lost_answers", chance.choice((0.2, 0.6, 1.0)))
            case "delay":
                for_a_while("delay", chance.choice((0.02, 0.5, 2.5)))
            case "restart":
                self.server.crash()
                world.after(lasts, self.server.restart)
