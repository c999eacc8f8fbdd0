"""Keeps one replica's process running, records its exits, and answers probes about it."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from covey.protocol import BusError, LaunchError, Member
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.durations import backoff
from covey.runtime.core.waiting import is_set_within
from covey.runtime.launcher.children import Child, ProcessGroup, describe_exit
from covey.runtime.launcher.config import RoleConfig
from covey.runtime.launcher.process import Assignment
from covey.runtime.launcher.templates import TemplateFailed, Templates
from covey.runtime.membership import lifecycle
from covey.runtime.membership.detector import STALL_LIMIT, vouches
from covey.runtime.membership.heartbeat import TICK
from covey.runtime.membership.joining import claim
from covey.runtime.membership.node import Node
from covey.runtime.membership.view import View
from covey.runtime.membership.watcher import NO_EXCUSE, STOPPED, SWEEP

# A process that lived this long was healthy, so its restart is not delayed by earlier crashes.
_STABLE_AFTER = 10.0
# A stop waits this long for the exit to be recorded, which frees the id. If the bus is down for
# longer, failure detectors record the exit later.
_RECORD_WITHIN = 3.0

Say = Callable[[str, str], None]


@dataclass(frozen=True)
class ReplicaHost:
    """What all the replicas of one launcher share."""

    node: Node
    group: ProcessGroup
    say: Say
    templates: Templates
    drain_timeout: float
    loading: asyncio.Semaphore  # It limits how many new processes import their code at once.
    debugger_fds: Sequence[int] = ()  # The door of a DebugTerminal, if there is one.
    claimed_ids: set[str] = field(default_factory=set)


class Replica:
    def __init__(self, host: ReplicaHost, role: str, settings: RoleConfig) -> None:
        self.role, self.id, self._settings = role, "", settings
        self.child: Child | None = None
        self._host, self._node = host, host.node
        self._monotonic = host.node.services.clock.monotonic
        # The child writes a tick to this pipe at each heartbeat.
        self._ticks, self._ticked = -1, 0.0
        self._leaving, self._finished = asyncio.Event(), asyncio.Event()
        self._kill_reason = ""
        # The permit is released at the first tick, which shows that the code has been loaded.
        self._loading_permit = contextlib.ExitStack()
        # This resolves at the first exit, with its cause and the end of the child's output.
        self._first_exit: asyncio.Future[str] = self._node.services.loop.create_future()
        self._cancel = self._node.services.start(self._supervise)

    def is_ready(self, view: View) -> bool:
        record = view.members.get(self.id)
        return record is not None and record.state == "ready" and self._is_my_child(record)

    async def started(self, within: float | None = None) -> None:
        """Return once ready, or raise LaunchError if the process exits or time runs out first."""
        ready = asyncio.ensure_future(self._node.registry.until(self.is_ready))
        ends: list[asyncio.Future[Any]] = [self._first_exit, self._node.services.failure]
        try:
            await asyncio.wait([ready, *ends], timeout=within, return_when=asyncio.FIRST_COMPLETED)
            if not ready.done():
                causes = [end.result() for end in ends if end.done()]
                cause = causes[0] if causes else f"it was not ready within {within:g} s."
                raise LaunchError(f"{self.id or self.role} did not start: {cause}")
        finally:
            ready.cancel()

    def check_never_exited(self) -> None:
        if self._first_exit.done() and not self.retired:
            raise LaunchError(f"{self.id} did not stay up: {self._first_exit.result()}")

    @property
    def retired(self) -> bool:
        return self._leaving.is_set()

    def retire(self) -> None:
        """Do not restart it again."""
        self._leaving.set()

    async def stop(self, within: float) -> None:
        self.retire()
        if self.child:
            await self.child.stop(within)
        await is_set_within(_RECORD_WITHIN, self._finished)
        self._cancel()
        self._close_ticks()

    def frozen(self) -> bool:
        return not self.child or not self._node.services.system.can_run(self.child.pid)

    def kill_if_stalled(self) -> None:
        if self.child and self.child.running and self.tick_age() > STALL_LIMIT:
            self._kill_reason = f"it was stalled for {STALL_LIMIT:g} s, and its launcher killed it"
            self.child.signal(signal.SIGKILL)

    async def _supervise(self) -> None:
        try:
            await self._host.loading.acquire()
            with self._loading_permit:
                self._loading_permit.callback(self._host.loading.release)
                await self._keep_running()
        finally:
            self._host.claimed_ids.discard(self.id)
            self._finished.set()

    async def _keep_running(self) -> None:
        crashes = 0
        while not self._leaving.is_set():
            began = self._monotonic()
            cause = await self._run_once()
            if self._leaving.is_set():
                break
            crashes = 1 if self._monotonic() - began > _STABLE_AFTER else crashes + 1
            pause = backoff(crashes, first=0.1, longest=15)
            self._host.say(self.id or self.role, f"{cause}; restarting in {pause:g} s")
            if await is_set_within(pause, self._leaving):
                # It was retired while it was down, so it now counts as stopped and not as dead.
                await self._record_exit(cause)

    async def _run_once(self) -> str:
        host, connection = self._host, self._node.connection
        self._ticks, child_end = os.pipe()
        os.set_blocking(self._ticks, False)
        os.set_blocking(child_end, False)
        self._ticked, self._kill_reason = self._monotonic(), ""
        self._node.services.loop.add_reader(self._ticks, self._loading_permit.close)
        self._loading_permit.callback(self._node.services.loop.remove_reader, self._ticks)
        try:
            try:
                child = self.child = await host.templates.fork(
                    self._settings,
                    Assignment.__module__,
                    host.group,
                    lambda line: host.say(self.id or self.role, line),
                    [child_end, *host.debugger_fds],
                )
            except TemplateFailed as error:
                if not self._first_exit.done():
                    self._first_exit.set_result(str(error))
                return str(error)
            finally:
                os.close(child_end)
            if self.retired:  # It was told to stop while it had no process to signal.
                await child.stop(within=0)
                await child.feed(b"")
                return "it was stopped"
            member = await self._claim(child.pid)
            probes = await connection.subscribe(self._node.subjects.probe(self.id), self._probed)
            assignment = Assignment(
                host.templates.source(self._settings.for_member(member.id)),
                connection.access,
                self._node.subjects.fleet,
                member,
                host.drain_timeout,
            )
            await child.feed(msgspec.json.encode(assignment))
            status = await child.wait()
        finally:
            self._loading_permit.close()
            # If the launcher fails, its child must still drain, and a closed pipe would end it.
            if not (self.child and self.child.running):
                self._close_ticks()
        cause = self._kill_reason or describe_exit(status)
        await connection.unsubscribe(probes)
        await self._record_exit(cause, child if status > 0 else None)
        if not self._first_exit.done():
            self._first_exit.set_result(f"{cause}. Its last words:\n{await child.output_tail()}")
        return cause

    def _close_ticks(self) -> None:
        self._loading_permit.close()
        if self._ticks >= 0:
            os.close(self._ticks)
            self._ticks = -1

    async def _claim(self, pid: int) -> Member:
        host, settings = self._host, self._settings
        draft = Member(
            id=self.id,
            role=self.role,
            state="starting",
            incarnation="",
            host=socket.gethostname(),
            pid=pid,
            launcher=self._node.me,
            concurrency=settings.concurrency,
            tenant_concurrency=settings.tenant_concurrency,
            tenant_rate=(rate.requests, rate.per) if (rate := settings.tenant_rate) else None,
        )
        host.claimed_ids.discard(self.id)
        while True:
            with contextlib.suppress(BusError):
                member = await claim(self._node.registry, draft, host.claimed_ids)
                self.id = member.id
                return replace(member, weight=settings.weight_of(member.id))
            await asyncio.sleep(0.25)

    async def _record_exit(self, cause: str, failed: Child | None = None) -> None:
        """Record the exit at once, unless the child has recorded its own."""
        if not self.id:  # Its template failed before it had a process.
            return
        event: lifecycle.LifeEvent = "retire" if self._leaving.is_set() else "die"

        def ended(record: Member | None) -> Member | None:
            if record and self._is_my_child(record):
                return lifecycle.apply(record, event, cause=cause)
            return None

        while True:
            with contextlib.suppress(BusError):
                if written := await self._node.registry.update(self.id, ended):
                    said = (await failed.output_tail()).rpartition("\n")[2] if failed else ""
                    words = {"last_words": said} if said else {}
                    self._node.events.emit(written.state, member=self.id, cause=cause, **words)
                return
            await asyncio.sleep(0.25)

    def _is_my_child(self, record: Member) -> bool:
        return record.launcher == self._node.me and bool(
            self.child and record.pid == self.child.pid
        )

    def tick_age(self) -> float:
        with contextlib.suppress(OSError):
            if ticks := os.read(self._ticks, 1 << 16):
                (self._ticked,) = TICK.unpack(ticks[-TICK.size :])
        return self._monotonic() - self._ticked

    def _probed(self, probe: BusMessage) -> None:
        """Tell a failure detector whether the silent child is only busy, as with a held GIL."""
        record = self._node.registry.view.members.get(self.id)
        if not probe.reply or not record or not self._is_my_child(record):
            return
        if probe.data == STOPPED:
            if self.frozen():
                self._node.connection.publish(probe.reply, STOPPED)
            return
        vouched = not self.frozen() and vouches(
            tick_age=self.tick_age(), sweeping=probe.data == SWEEP
        )
        self._node.connection.publish(probe.reply, b"" if vouched else NO_EXCUSE)
