"""One replica's life: start, serve, rejoin if given up for dead, drain and stop."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import monotonic
from types import SimpleNamespace

from msgspec.structs import replace

from covey.protocol import BusError, CoveyError, Envelope, LaunchError, Member
from covey.protocol.guard import guarded
from covey.protocol.payloads import NULL
from covey.runtime.client.fleet import Fleet
from covey.runtime.core.job import Job
from covey.runtime.core.services import log
from covey.runtime.durable.consumer import QueueConsumer
from covey.runtime.membership import lifecycle
from covey.runtime.membership.detector import STALL_LIMIT
from covey.runtime.membership.heartbeat import Heartbeat
from covey.runtime.membership.node import Node
from covey.runtime.observability.vitals import Vitals
from covey.runtime.worker.agent import Agent, Handler
from covey.runtime.worker.context import Context
from covey.runtime.worker.executor import GRACE, Executor
from covey.runtime.worker.ingress import Ingress
from covey.runtime.worker.patrol import Patrol
from covey.runtime.worker.responder import Responder

DRAIN_TIMEOUT = 30.0
# Long enough for requests and answers that are on their way to arrive.
_LINGER = 0.05
_FAREWELL_WITHIN = 2.0


class Worker:
    """`member` is the record under which this replica's id was claimed."""

    def __init__(
        self, agent: Agent, node: Node, member: Member, *, ticks: int | None = None
    ) -> None:
        agent.check()
        self.agent, self.node, self.member = agent, node, member
        self.fleet, self.state = Fleet(node), SimpleNamespace()
        context = partial(Context, self.fleet, self.state)
        self.executor = Executor(
            node.services, node.stats, member.concurrency, context, self._stuck
        )
        self.responder = Responder(node, self.executor, member.role, agent.handlers)
        # Resolves, with the reason, when this process can no longer be trusted with work.
        self.unfit: asyncio.Future[str] = node.services.loop.create_future()
        self._consumer = QueueConsumer(
            self.fleet.tasks.storage, self.executor, agent.handlers, lambda: self.member
        )
        self._door = Ingress(self.fleet, node)
        self._patrol = Patrol(node, self.executor, self.responder)
        self._heartbeat = Heartbeat(
            node.connection, node.subjects, node.me, node.registry, self._check, ticks
        )
        self._vitals = Vitals(node, self.executor)
        for name, command in self._vitals.commands.items():
            self._heartbeat.commands.register(name, command)
        self._supervised = ticks is not None
        self._writing = asyncio.Lock()
        self._duties: list[asyncio.Task[None]] = []
        self.fleet.scatter.local = self.responder
        node.links.deliver = self._deliver
        node.commands.register("quiesce", lambda _: self.quiesce())

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Ready inside the block. To let work finish first, `drain` before leaving it."""
        spawn = self.node.services.spawn
        async with contextlib.AsyncExitStack() as exits:
            exits.push_async_callback(self._heartbeat.stop)
            exits.callback(self.executor.close)
            await self._heartbeat.start()
            spawn(self._patrol.run())
            spawn(self._door.run())
            spawn(self._consumer.run())
            staying = spawn(self._stay_in())
            exits.callback(staying.cancel)
            for hook in self.agent.starts:
                await self._run_hook(hook)
            await self._transition("serve", **self.agent.offer())
            await self.node.connection.round_trip()
            self._duties = [spawn(self._run_hook(duty)) for duty in self.agent.backgrounds]
            try:
                yield
            finally:
                await self._stop(staying)

    async def quiesce(self) -> int:
        """Take no new work. Returns how much is still in hand."""
        if self.member.state == "ready":
            with contextlib.suppress(BusError, TimeoutError):
                async with asyncio.timeout(_FAREWELL_WITHIN):
                    await self._transition("drain")
            await asyncio.sleep(_LINGER)
        awaited = self._in_hand() or sum(
            await asyncio.gather(*map(self._awaited_by, self.responder.callers()))
        )
        return awaited or self._in_hand()

    def _in_hand(self) -> int:
        jobs = (*self.executor.running, *self.executor.queued)
        return (
            sum(not job.cancelled_at for job in jobs)
            + self._consumer.in_hand
            + len(self._door.visits)
            + self.node.links.holding
        )

    async def _awaited_by(self, caller: str) -> int:
        """A slow relay may still hold answers, which the news of this stop would overtake."""
        try:
            return int(await self.node.command(caller, "awaiting", self.node.me))
        except CoveyError:
            return 0

    async def drain(self, timeout: float = DRAIN_TIMEOUT) -> None:
        give_up = monotonic() + timeout
        while await self.quiesce() and monotonic() < give_up:
            await asyncio.sleep(0.02)

    async def _stop(self, staying: asyncio.Task[None]) -> None:
        """Whatever is still running is cancelled, and its callers take it elsewhere."""
        for task in (staying, *self._duties):
            task.cancel()
        self.responder.forget()
        self.node.links.deliver = self.fleet.deliver
        ending = [job.task for job in self.executor.running if job.task and not job.in_thread]
        await self._consumer.hand_back(_FAREWELL_WITHIN)
        await asyncio.wait([staying, *self._duties, *ending], timeout=1)
        try:
            # They run in reverse order, and each runs even if another fails.
            async with contextlib.AsyncExitStack() as hooks:
                for hook in self.agent.stops:
                    hooks.push_async_callback(self._run_hook, hook)
        finally:
            self.fleet.close()
            self._vitals.close(self.member.launcher)
            await asyncio.sleep(_LINGER)
            cause = self.unfit.result() if self.unfit.done() else ""
            if not self.node.services.failure.done():
                with contextlib.suppress(BusError, TimeoutError):
                    async with asyncio.timeout(_FAREWELL_WITHIN):
                        await self._transition("stop", cause=cause)

    async def _run_hook(self, hook: Handler) -> None:
        call = hook.bind(NULL, Context(self.fleet, self.state))
        run = partial(self.executor.in_thread, call) if hook.threaded else call
        await guarded(f"The hook {hook.name}", run)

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
        """Record a new state. If this incarnation was declared dead, `_stay_in` records it."""
        self.member = lifecycle.apply(self.member, event, **changes) or self.member
        await self._write(partial(lifecycle.announce, event=event))

    async def _write(self, decide: Callable[[Member | None, Member], Member | None]) -> bool:
        async with self._writing:
            update = self.node.registry.update
            return bool(await update(self.node.me, lambda now: decide(now, self.member)))

    async def _stay_in(self) -> None:
        registry = self.node.registry
        while True:
            await registry.until(lambda view: not view.holds(self.member))
            log.warning("This agent was given up for dead. It drops its work and rejoins.")
            self.responder.forget()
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
        if not self.unfit.done():
            self.unfit.set_result(f"its handler {job.handler.name} ignored cancellation")
            self.node.events.emit("unfit", member=self.node.me, cause=self.unfit.result())

    def _check(self, now: float) -> None:
        """On the pulse's thread. A loop that is never given back cannot drain itself."""
        self._vitals.beat(now)
        if not self._supervised:
            return
        job = self.executor.blocker() if self.executor.running else None
        if job is None:  # a background duty or a stray task, which has no deadline
            started = self.member.state != "starting"
            overdue = started and self._vitals.blocked_for(now) > STALL_LIMIT
        elif job.cancelled_at:  # a loop that still turns finds this job stuck, and drains
            overdue = now > job.cancelled_at + 2 * GRACE and not (
                self.unfit.done() or job.in_thread
            )
        else:
            overdue = now > job.deadline + GRACE
        if overdue:
            culprit = job.handler.name if job else "Code outside any handler"
            log.error("%s blocks the event loop past its time. Exiting.", culprit)
            os._exit(1)
