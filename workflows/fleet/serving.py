"""A graph as a role. Each thread is keyed work, and one turn drives its next run."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from covey.protocol import CoveyError, decode
from covey.protocol.guard import release
from covey.protocol.tracebacks import users_traceback
from covey.runtime import Agent, Context, Fleet
from covey.runtime.core.job import current_job
from covey.runtime.core.services import log
from covey.runtime.durable.keyed import Address, Rest, WorkTurn
from covey.runtime.durable.running import TaskJob
from covey.runtime.durable.turns import TIME_SLICE
from covey.workflows.control import START
from covey.workflows.engine import inputs, session
from covey.workflows.engine.holding import holding
from covey.workflows.engine.options import RunOptions, merged
from covey.workflows.engine.slot import Slot
from covey.workflows.errors import (
    GraphMismatch,
    HandOver,
    InvalidAnswer,
    RunCancelled,
    RunFailed,
    Superseded,
)
from covey.workflows.fleet.accepting import (
    RequestSettings,
    RunHandle,
    RunRequest,
    accept,
    handle_of,
    resume_when_due,
    stored_input,
)
from covey.workflows.fleet.events import Event
from covey.workflows.fleet.runs import RunResult, Runs, result_of
from covey.workflows.fleet.saver import KIND, JetStreamSaver
from covey.workflows.graph.drawing import Drawing
from covey.workflows.graph.plan import Blueprint
from covey.workflows.log import retention, turns
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import ROLE_TTL, Record
from covey.workflows.log.storage import driver_token
from covey.workflows.log.thread import UNFINISHED, QueuedRun
from covey.workflows.remote import from_json

# A turn that waits for a direct run looks up this often, in seconds, in case a drain has begun.
_LOOK_UP_EVERY = 5.0
# A replica leaves a run to other code this many times. After that, probably no code fits it.
_MOST_TIMES_LEFT = 30


class ServableGraph(Protocol):
    """What serving needs from a compiled graph."""

    @property
    def graph(self) -> Blueprint: ...
    def get_graph(self) -> Drawing: ...
    def options(self, config: dict[str, Any], settings: Any) -> RunOptions: ...


def work_id(ctx: Context) -> str:
    """The idempotency key, except that a task whose id was used before gets another."""
    if isinstance(job := current_job.get(), TaskJob):
        return f"{ctx.idempotency_key}-{round(job.record.submitted * 1e6):x}"
    return ctx.idempotency_key


class RunServer(ABC):
    """Accepts and executes runs on one replica. A subclass knows how to run one kind of graph."""

    def __init__(self, fleet: Fleet, role: str, ttl: float | None):
        self.fleet, self.role = fleet, role
        self.saver = JetStreamSaver(fleet, ttl=ttl)
        self.runs = Runs(self.saver)
        self._left = Counter[RunHandle]()
        # Callers of `invoke`, who are answered without a read if their run ends in this replica.
        self._callers: dict[RunHandle, asyncio.Future[RunResult | None]] = {}

    @abstractmethod
    async def start(self, request: RunRequest, default_id: str) -> RunHandle:
        """Check the request against the graph, and store it."""

    @abstractmethod
    async def execute(self, turn: WorkTurn, journal: Journal, slot: Slot) -> None:
        """Drive the journal's run until it ends or pauses, from wherever it stands."""

    @abstractmethod
    def pick(self, values: dict[str, Any]) -> Any:
        """The part of the state that is a run's result."""

    async def as_attempted(self, request: RunRequest, ctx: Context) -> RunRequest:
        """For a task, the request that joins its latest run, or retries that run if it failed."""
        is_task = isinstance(current_job.get(), TaskJob)
        if not is_task or (ctx.attempt == 1 and request.run_id):
            return request
        first = handle_of(request, work_id(ctx))
        if ctx.attempt == 1:
            return replace(request, run_id=first.run_id)
        journal = await Journal.read(self.saver, first.thread_id)
        thread, prefix = journal.thread, f"{first.run_id}-retry-"
        known = [*thread.finished, *thread.queue]
        own = [run for run in known if run == first.run_id or run.startswith(prefix)]
        request = replace(request, thread_id=first.thread_id, run_id=(own or [first.run_id])[-1])
        if request.run_id not in thread.finished:
            return request
        try:
            with contextlib.suppress(RunCancelled):
                await self.runs.wait(RunHandle(first.thread_id, request.run_id))
        except RunFailed:
            request.run_id = f"{prefix}{ctx.attempt}"
            # If the thread stands where this task left it, finished nodes need not run again.
            stands = known[-1] in own and thread.status == "failed"
            if stands and (thread.top.checkpoint.run in own or thread.top.answers):
                request.input = None
        return request

    async def invoke(self, request: RunRequest, default_id: str) -> RunResult:
        run = handle_of(request, default_id)
        result: asyncio.Future[RunResult | None] = self.fleet.loop.create_future()
        self._callers[run] = result

        def not_here() -> None:
            if not result.done():
                result.set_result(None)

        try:
            await self.start(request, default_id)
            self.fleet.work.when_settled(Address(KIND, run.thread_id, self.role), not_here)
            found = await result
        finally:
            if self._callers.get(run) is result:
                del self._callers[run]
        return found or await self.runs.wait(run, self.pick)

    async def take_turn(self, turn: WorkTurn) -> Rest:
        """Drive the thread's next run or, if it has none, see whether it has expired."""
        journal = Journal(self.saver, turn.address.key)
        journal.load_from_cache()
        await journal.refresh()
        thread, head = journal.thread, journal.thread.head
        if not thread.salt:
            return Rest(None)
        if thread.role != self.role:  # A request lost the race for this thread's id.
            rest = self._rest(journal)
            return replace(rest, more=bool(head and thread.role))
        now, status = self.fleet.work.now(), thread.status
        if status == "paused" and thread.is_due(now) and thread.alarm(now):
            await resume_when_due(journal)
            rest = Rest(more=True)
        elif head is None:
            rest = await self._rest_or_expire(journal)
        elif head.request.role and status == "waiting" and not thread.is_due(now):
            rest = self._rest(journal)
        elif head.request.role:
            rest = await self._drive(turn, journal, head)
        else:
            with contextlib.suppress(TimeoutError):
                async with turn.waiting(), asyncio.timeout(_LOOK_UP_EVERY):
                    await turns.outlast(journal, head)
            rest = Rest(more=True)
        journal.save_to_cache()
        return rest

    def _ttl_of(self, journal: Journal) -> float | None:
        """None if the thread cannot expire as it stands."""
        thread = journal.thread
        if thread.status in UNFINISHED:
            return None
        return self.saver.ttl if thread.ttl == ROLE_TTL else thread.ttl

    def _rest(self, journal: Journal) -> Rest:
        thread, ttl = journal.thread, self._ttl_of(journal)
        address = Address(KIND, journal.thread_id, thread.role, thread.owner)
        if not thread.salt:
            return Rest(None)
        # A direct run has no turn of its own, so the runs behind it must keep watch.
        status, head = thread.status, thread.head
        if status == "running" or (head and not head.request.role):
            return Rest(more=True, address=address)
        alarm = self.fleet.work.now() + ttl if ttl else None
        if status in ("waiting", "paused"):
            alarm = thread.alarm(self.fleet.work.now())
        return Rest("done" if status == "empty" else status, alarm, address=address)

    async def _rest_or_expire(self, journal: Journal) -> Rest:
        if not (ttl := self._ttl_of(journal)):
            return self._rest(journal)
        alarm = await retention.expire_if_idle(journal, ttl, now=self.fleet.work.now())
        return Rest(None) if alarm is None else replace(self._rest(journal), alarm=alarm)

    async def _drive(self, turn: WorkTurn, journal: Journal, head: QueuedRun) -> Rest:
        """However the run ends, its thread says so; there is no caller here to tell."""
        journal.run, journal.driver = head.request.run, self.saver.new_token()
        journal.on_progress = turn.progressed
        takeover = head.claimed or (turn.adopted and head.begun)
        turn.adopted = False  # The thread's later runs were not interrupted.
        journal.claim(turn.token, takeover=takeover)
        if not journal.is_driver:
            raise Superseded(journal.thread_id)
        slot = Slot(turn)
        try:
            with self.saver.driving(driver_token(journal.thread, head)) as driver:
                # The earlier driver may be alive, so it is fenced off before any node runs.
                if takeover:
                    await journal.write([])
                async with holding(journal, driver):
                    await self._advance(turn, journal, slot)
        except (HandOver, Superseded):
            await journal.drain()
        except Exception as error:
            if not journal.ended and journal.is_driver:
                raise  # The server is away or full, so the turn is tried again.
            _report(journal.thread_id, error)
        finally:
            slot.let_return()
        self._answer_caller(journal)
        await slot.retake()  # A run that was stopped while it waited has no slot for the next.
        if journal.ended:
            await turn.progressed()
        return self._rest(journal)

    async def _advance(self, turn: WorkTurn, journal: Journal, slot: Slot) -> None:
        if turn.convicted:
            raise RunFailed(
                "CrashLimit",
                "This step killed its process again and again, the last time with no other work "
                "beside it. Look in the replicas' logs for the cause, then resume the thread.",
            )
        try:
            await self.execute(turn, journal, slot)
        except GraphMismatch:
            if not self._may_leave_to_other_code(RunHandle(journal.thread_id, journal.run)):
                raise
            async with turn.waiting():
                await asyncio.sleep(TIME_SLICE)  # The turn then goes back to its queue.
            raise HandOver from None

    def _may_leave_to_other_code(self, run: RunHandle) -> bool:
        """In a roll, the old graph cannot take a thread that has the new one's nodes or fields."""
        replicas = self.fleet.members(self.role)
        versions = {each.code_version for each in replicas if each.state in ("ready", "draining")}
        self._left[run] += 1
        if len(versions) > 1 and self._left[run] <= _MOST_TIMES_LEFT:
            return True
        del self._left[run]
        return False

    def _answer_caller(self, journal: Journal) -> None:
        run = RunHandle(journal.thread_id, journal.run)
        if journal.ended and (result := self._callers.get(run)) and not result.done():
            try:
                result.set_result(result_of(run, journal.ended, journal.thread, self.pick))
            except Exception as error:
                result.set_exception(error)


class GraphServer(RunServer):
    """Serves one of covey's own graphs."""

    def __init__(self, compiled: ServableGraph, fleet: Fleet, role: str, ttl: float | None):
        super().__init__(fleet, role, ttl)
        self.compiled = compiled

    async def start(self, request: RunRequest, default_id: str) -> RunHandle:
        graph, given = self.compiled.graph, self._input(request.input)
        if inputs.is_input(given):
            graph.outcome(START, graph.input.receive(given), graph.input)
        thread_id = handle_of(request, default_id).thread_id
        options = self._options(thread_id, RequestSettings(request.config, request.context))
        options.check()

        async def opening(journal: Journal) -> list[Record]:
            return await session.opening(graph, options, journal, given)

        return await accept(
            self.saver, self.role, request, default_id, role_ttl=self.saver.ttl, opening=opening
        )

    def _input(self, plain: Any) -> Any:
        return from_json(plain, self.compiled.graph.input.convert)

    def _options(self, thread_id: str, settings: RequestSettings) -> RunOptions:
        config = merged(settings.config, {"configurable": {"thread_id": thread_id}})
        config.pop("fleet", None)
        return self.compiled.options(config, {"context": settings.context})

    async def execute(self, turn: WorkTurn, journal: Journal, slot: Slot) -> None:
        request, begun = journal.queued_run.request, journal.queued_run.begun
        options = self._options(journal.thread_id, decode(request.settings, RequestSettings))
        options.slot = slot
        given = None if begun else self._input(stored_input(request))
        await session.reported(session.drive_run, self.compiled.graph, options, journal, given)

    def pick(self, values: dict[str, Any]) -> Any:
        return self.compiled.graph.output.pick(values)


def _report(thread_id: str, error: Exception) -> None:
    if isinstance(error, InvalidAnswer | RunCancelled):
        log.info("The run on thread %r stopped: %s", thread_id, error)
    else:
        trace = users_traceback(error).rstrip()
        log.warning("The run on thread %r failed:\n%s", thread_id, trace)
        release(error)


def as_agent(compiled: ServableGraph, role: str, ttl: float | None) -> Agent:
    return serve(role, partial(GraphServer, compiled, ttl=ttl), compiled.get_graph)


def serve(
    role: str, make_server: Callable[[Fleet, str], RunServer], draw: Callable[[], Drawing]
) -> Agent:
    agent = Agent(role)

    def server(ctx: Context) -> RunServer:
        return ctx.state.workflow_server  # type: ignore[no-any-return]

    @agent.on_start
    async def open_server(ctx: Context) -> None:
        ctx.state.workflow_server = make_server(ctx.fleet, ctx.member.role)

    @agent.background
    async def expire_direct_threads(ctx: Context) -> None:
        """The program that ran them may be long gone, and no role has their alarms."""
        while True:
            with contextlib.suppress(CoveyError):
                await retention.expire(saver := server(ctx).saver, now=await saver.now())
            await asyncio.sleep(retention.LONGEST_SWEEP_GAP)

    async def take_turn(turn: WorkTurn, ctx: Context) -> Rest:
        return await server(ctx).take_turn(turn)

    agent.keyed(KIND, take_turn)

    @agent.passive
    async def start(request: RunRequest, ctx: Context) -> RunHandle:
        """Start or resume a run, and answer once the request is stored."""
        return await server(ctx).start(await server(ctx).as_attempted(request, ctx), work_id(ctx))

    @agent.passive
    async def invoke(request: RunRequest, ctx: Context) -> RunResult:
        """Start or resume a run, and answer when it ends or pauses."""
        return await server(ctx).invoke(await server(ctx).as_attempted(request, ctx), work_id(ctx))

    @agent.passive
    async def stream(request: RunRequest, ctx: Context) -> AsyncIterator[Event]:
        """Start or resume a run, and yield its events."""
        run = await start(request, ctx)
        async with contextlib.aclosing(
            server(ctx).runs.events(run.thread_id, run.run_id)
        ) as events:
            async for event in events:
                yield event

    @agent.passive
    async def graph() -> Drawing:
        """The nodes and edges."""
        return draw()

    return agent
