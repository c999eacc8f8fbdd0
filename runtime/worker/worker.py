"""One replica's life: start, serve, rejoin if given up for dead, drain and stop."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

from msgspec.structs import replace

from covey.protocol import BusError, CoveyError, Envelope, LaunchError, Member
from covey.protocol.guard import guarded
from covey.protocol.payloads import NULL
from covey.runtime.client.fleet import Fleet
from covey.runtime.core.debugging import debugger
from covey.runtime.core.job import Job
from covey.runtime.core.services import log
from covey.runtime.core.waiting import persistently
from covey.runtime.durable.actors.host import ActorHost
from covey.runtime.durable.actors.surroundings import Surroundings
from covey.runtime.durable.consumer import QueueConsumer
from covey.runtime.membership import lifecycle
from covey.runtime.membership.detector import STALL_LIMIT
from covey.runtime.membership.heartbeat import Heartbeat
from covey.runtime.membership.node import Node
from covey.runtime.worker import subtasks
from covey.runtime.worker.agent import Agent, Handler, actor_turns
from covey.runtime.worker.context import Context
from covey.runtime.worker.deadlock import DeadlockDetector
from covey.runtime.worker.executor import GRACE, Executor
from covey.runtime.worker.ingress import Ingress
from covey.runtime.worker.misfits import first_misfit
from covey.runtime.worker.orphans import OrphanReaper
from covey.runtime.worker.responder import Responder

DRAIN_TIMEOUT = 30.0
# Long enough for requests and answers that are on their way to arrive.
_LINGER = 0.05
_FINAL_WRITE_TIMEOUT = 2.0


class WorkerMonitor(Protocol):
    """Measures a worker. Its commands and `beat` run on the heartbeat's thread."""

    @property
    def commands(self) -> Mapping[str, Callable[[Any], Any]]: ...

    def beat(self, now: float) -> None: ...

    def blocked_for(self, now: float) -> float:
        """For how many seconds the event loop has been blocked."""

    def close(self, launcher: str) -> None:
        """Send the final measurements to the launcher."""


class Worker:
    """`member` is the record under which this replica's id was claimed."""

    def __init__(
        self,
        agent: Agent,
        node: Node,
        member: Member,
        monitor: Callable[[Node, Executor], WorkerMonitor],
        *,
        ticks: int | None = None,
    ) -> None:
        agent.check()
        self.agent, self.node, self.member = agent, node, member
        self.executor = Executor(
            node.services, node.stats, member.concurrency, self._context, self._stuck, node.tracer
        )
        self.responder = Responder(node, self.executor, member.role, agent.handlers)
        self.fleet, self.state = Fleet(node, self.responder), SimpleNamespace()
        # Resolves, with the reason, when this process can no longer be trusted with work.
        self.unfit: asyncio.Future[str] = node.services.loop.create_future()
        self._actors = None if agent.actor is None else self._host_actors()
        handlers = agent.handlers
        if self._actors:
            turns = actor_turns(member.role, self._actors.take_turn)
            handlers = {**handlers, turns.name: turns}
        self._consumer = QueueConsumer(
            self.fleet.tasks.storage, self.executor, handlers, lambda: self.member
        )
        self.fleet.work.host_with(self._consumer)
        node.commands.register("misfit", partial(first_misfit, handlers))
        self._ingress = Ingress(self.fleet, node)
        self._orphans = OrphanReaper(node, self.responder)
        self._deadlocks = DeadlockDetector(node, self.executor, self.responder, self._actors)
        self._heartbeat = Heartbeat(
            node.connection, node.subjects, node.me, node.registry, self._watchdog, ticks
        )
        self._monitor = monitor(node, self.executor)
        for name, command in self._monitor.commands.items():
            self._heartbeat.commands.register(name, command)
        self._supervised = ticks is not None
        if self._supervised:
            node.services.loop.set_task_factory(subtasks.create_task)
        elif not node.services.loop.get_task_factory():
            node.services.loop.set_task_factory(subtasks.create_embedded_task)
        self._writing = asyncio.Lock()
        self._background: list[asyncio.Task[None]] = []
        self._refuse_requests = node.links.deliver_to(self._deliver)
        node.commands.register("quiesce", lambda _: self.quiesce())

    def _host_actors(self) -> ActorHost:
        fleet, agent = self.fleet, self.agent
        around = Surroundings(
            fleet.tasks,
            fleet.actors.storage,
            self.executor,
            agent.handlers,
            agent.actor,
            lambda: self.member,
        )
        host = ActorHost(around)
        self.executor.send_to_actors(host.accept)
        return host

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Ready inside the block. To let work finish first, `drain` before leaving it."""
        services = self.node.services
        async with contextlib.AsyncExitStack() as exits:
            exits.push_async_callback(self._heartbeat.stop)
            exits.callback(self.executor.close)
            await self._heartbeat.start()
            await self.node.links.join(self.member.role)
            for service in (self._orphans, self._deadlocks, self._ingress, self._consumer):
                services.start(service.run)
            stop_rejoining = services.start(self._rejoin_when_declared_dead)
            exits.callback(stop_rejoining)
            if self._actors:
                await persistently(self._actors.open)
            for hook in self.agent.starts:
                await self._run_hook(hook)
            await self._transition("serve", **self.agent.offer())
            await self.node.connection.round_trip()
            # These are plain tasks, so that a user's cleanup can still await after cancellation.
            self._background = [services.spawn(self._run_hook(h)) for h in self.agent.backgrounds]
            try:
                yield
            finally:
                stop_rejoining()
                await self._stop()

    async def quiesce(self) -> int:
        """Take no new work. Returns how much is still unfinished."""
        if self.member.state == "ready":
            with contextlib.suppress(BusError, TimeoutError):
                async with asyncio.timeout(_FINAL_WRITE_TIMEOUT):
                    await self._transition("drain")
            await asyncio.sleep(_LINGER)
        awaited = self._unfinished() or sum(
            await asyncio.gather(*map(self._awaited_by, sorted(self.responder.callers())))
        )
        return awaited or self._unfinished()

    def _unfinished(self) -> int:
        jobs = (*self.executor.running, *self.executor.queued)
        # A job that waits for a run can end only if some other replica goes on with that run.
        peers = self.fleet.view.roles.get(self.member.role, ())
        patient = self._consumer.busy or any(
            m.state == "ready" and m.id != self.node.me for m in peers
        )
        return (
            sum(not job.cancelled_at and (patient or not job.handler.passive) for job in jobs)
            + self._consumer.in_hand
            + (self._actors.in_hand if self._actors else 0)
            + len(self._ingress.open_requests)
            + self.node.links.holding
        )

    async def _awaited_by(self, caller: str) -> int:
        """How many answers a caller still awaits. A slow relay may be holding them."""
        try:
            return int(await self.node.command(caller, "awaiting", self.node.me))
        except CoveyError:
            return 0

    async def drain(self, timeout: float = DRAIN_TIMEOUT) -> None:
        monotonic = self.node.services.clock.monotonic
        give_up = monotonic() + timeout
        while await self.quiesce() and monotonic() < give_up:
            await asyncio.sleep(0.02)

    async def _stop(self) -> None:
        """Whatever is still running is cancelled, and its callers take it elsewhere."""
        for task in self._background:
            task.cancel()
        self._drop_calls()
        self._refuse_requests()
        ending = [job.task for job in self.executor.running if job.task and not job.in_thread]
        await self._consumer.hand_back(_FINAL_WRITE_TIMEOUT)
        if self._actors:
            await self._actors.close(_FINAL_WRITE_TIMEOUT)
        if cancelled := [*self._background, *ending]:
            await asyncio.wait(cancelled, timeout=1)
        try:
            # They run in reverse order, and each runs even if another fails.
            async with contextlib.AsyncExitStack() as hooks:
                for hook in self.agent.stops:
                    hooks.push_async_callback(self._run_hook, hook)
        finally:
            self.fleet.close()
            self._monitor.close(self.member.launcher)
            await asyncio.sleep(_LINGER)
            cause = self.unfit.result() if self.unfit.done() else ""
            if not self.node.services.failure.done():
                with contextlib.suppress(BusError, TimeoutError):
                    async with asyncio.timeout(_FINAL_WRITE_TIMEOUT):
                        await self._transition("stop", cause=cause)

    def _drop_calls(self) -> None:
        if self._actors:  # This is first, or each cancelled turn would let the next one begin.
            self._actors.drop_all()
        self.responder.forget()

    async def _run_hook(self, hook: Handler) -> None:
        call = hook.bind(NULL, Context(self.fleet, self.state))
        run = partial(self.executor.in_thread, call) if hook.threaded else call
        await guarded(f"The hook {hook.name}", run)

    def _context(self, job: Job) -> Context:
        return Context(self.fleet, self.state, job)

    def _deliver(self, envelope: Envelope, via: str) -> None:
        if envelope.type == "response":
            self.fleet.deliver(envelope, via)
        elif envelope.targets:
            self.fleet.scatter.on_request(envelope, via)
        elif envelope.type == "request" and envelope.incarnation in (self.member.incarnation, ""):
            self.responder.on_request(envelope)
        else:
            self.node.stats.refused["misaddressed"] += 1

    async def _transition(self, event: lifecycle.LifeEvent, **changes: object) -> None:
        """Record a new state. If this incarnation was declared dead, rejoining records it."""
        self.member = lifecycle.apply(self.member, event, **changes) or self.member
        await self._write(partial(lifecycle.announce, event=event))

    async def _write(self, decide: Callable[[Member | None, Member], Member | None]) -> bool:
        async with self._writing:
            update = self.node.registry.update
            return bool(await update(self.node.me, lambda now: decide(now, self.member)))

    async def _rejoin_when_declared_dead(self) -> None:
        registry = self.node.registry
        while True:
            await registry.until(lambda view: not view.holds(self.member))
            log.warning("This agent was given up for dead. It drops its work and rejoins.")
            self._drop_calls()
            self._consumer.drop_all()
            self.member = replace(self.member, incarnation=registry.new_incarnation())
            while True:
                with contextlib.suppress(BusError):
                    rejoined = await self._write(lifecycle.rejoin)
                    break
            if not rejoined:
                raise LaunchError(f"Another process is {self.node.me} now, so this one exits.")
            self.node.events.emit("rejoined", member=self.node.me)

    def _stuck(self, job: Job) -> None:
        excused = debugger.excuses(now=self.node.services.clock.monotonic())
        if not self.unfit.done() and not excused:
            self.unfit.set_result(f"its handler {job.handler.name} ignored cancellation")
            self.node.events.emit("unfit", member=self.node.me, cause=self.unfit.result())

    def _watchdog(self, now: float) -> None:
        """The watchdog, on the heartbeat's thread: exit if the event loop stays blocked."""
        self._monitor.beat(now)
        if not self._supervised or debugger.excuses(now=now):
            return
        job = self.executor.blocker() if self.executor.running else None
        if job is None:  # A background hook or a stray task has no deadline.
            started = self.member.state != "starting"
            overdue = started and self._monitor.blocked_for(now) > STALL_LIMIT
        elif job.cancelled_at:  # If the loop still runs, it finds this job stuck and drains.
            overdue = now > job.cancelled_at + 2 * GRACE and not (
                self.unfit.done() or job.in_thread
            )
        else:
            overdue = now > job.deadline + GRACE
        if overdue:
            culprit = job.handler.name if job else "Code outside any handler"
            log.error("%s blocks the event loop past its time. Exiting.", culprit)
            os._exit(1)
