"""A graph as a role. Any replica takes requests, and adopts the runs of one that is lost."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Protocol

from msgspec import Struct

from covey.protocol import BusError, CoveyError, LimitExceeded, decode, encode
from covey.protocol.guard import release
from covey.protocol.tracebacks import users_traceback
from covey.runtime import Agent, Context, Entry, Fleet
from covey.runtime.calls.balance import pinned
from covey.runtime.core.services import log
from covey.workflows.control import START, Command
from covey.workflows.engine import session
from covey.workflows.engine.options import RunOptions, merged
from covey.workflows.errors import InvalidAnswer, RunCancelled, RunFailed
from covey.workflows.fleet.events import Event
from covey.workflows.fleet.runs import RunHandle, RunRequest, RunResult, Runs, result_of
from covey.workflows.fleet.saver import JetStreamSaver
from covey.workflows.graph.drawing import Drawing
from covey.workflows.graph.plan import Blueprint
from covey.workflows.log import retention, turns
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Requested
from covey.workflows.log.storage import Driver
from covey.workflows.remote import from_json

MAX_RUNS = 10_000  # that one replica drives at a time
# A run that outlives this many drivers in a row, storing nothing, may be what is killing them.
MAX_ADOPTIONS = 8
# Seconds. A change of membership starts a search at once; this catches drivers that were cut off.
_SEARCH_EVERY = 3.0


class ServableGraph(Protocol):
    """What serving needs from a compiled graph."""

    @property
    def graph(self) -> Blueprint: ...
    def get_graph(self) -> Drawing: ...
    def options(self, config: dict[str, Any], settings: Any) -> RunOptions: ...


class _RunLease(Struct):
    """A driver's lease on a run. It is stored before the driver starts, and erased at its end."""

    thread_id: str
    run_id: str
    driver: str


class _RequestSettings(Struct):
    config: dict[str, Any]
    context: Any


def _inherited(stored: bytes) -> bytes:
    """An earlier run's settings, without the checkpoint that it may have been replayed from."""
    settings: _RequestSettings = decode(stored, _RequestSettings)
    for part in (settings.config, settings.config.get("configurable", {})):
        part.pop("checkpoint_id", None)
    return encode(settings)


class GraphServer:
    """Accepts and executes runs on one replica."""

    def __init__(self, compiled: ServableGraph, fleet: Fleet, role: str, ttl: float | None):
        self.compiled, self.fleet, self.role = compiled, fleet, role
        self.saver = JetStreamSaver(fleet, ttl=ttl)
        self.runs = Runs(self.saver)
        self._tasks: set[asyncio.Task[None]] = set()
        self._adopting: set[str] = set()

    async def invoke(self, request: RunRequest, default_id: str) -> RunResult:
        released: asyncio.Future[Journal] = asyncio.get_running_loop().create_future()
        run, pick = await self.start(request, default_id, released), self.compiled.graph.output.pick
        journal = await asyncio.shield(released)
        # If it ended here, and no later run has taken the journal up, the log need not be read.
        if journal.ended and journal.revision:
            return result_of(run, journal.ended, journal.thread, pick)
        return await self.runs.wait(run, pick)

    async def start(
        self, request: RunRequest, default_id: str, released: asyncio.Future[Journal] | None = None
    ) -> RunHandle:
        """Store the request, and drive its run in a task that does not depend on the caller."""
        if len(self._tasks) >= MAX_RUNS:
            raise LimitExceeded(
                f"The number of runs on {self.fleet.id}",
                size=len(self._tasks) + 1,
                limit=MAX_RUNS,
                remedy="Wait for some to finish, or add replicas.",
            )
        graph, given = self.compiled.graph, self._input(request.input)
        if given is not None and not isinstance(given, Command):
            graph.outcome(START, graph.input.receive(given), graph.input)
        self._options("", _RequestSettings(request.config, request.context)).check()
        run_id = request.run_id or default_id
        stored: asyncio.Future[RunHandle] = asyncio.get_running_loop().create_future()
        run = RunHandle(request.thread_id or run_id, run_id)
        self._spawn(self._store_and_drive(request, run, stored, released))
        return await asyncio.shield(stored)

    def _input(self, plain: Any) -> Any:
        return from_json(plain, self.compiled.graph.input.convert)

    def _options(self, thread_id: str, settings: _RequestSettings) -> RunOptions:
        config = merged(settings.config, {"configurable": {"thread_id": thread_id}})
        config.pop("fleet", None)
        return self.compiled.options(config, {"context": settings.context})

    def _spawn(self, work: Any) -> None:
        task = self.fleet.services.spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @contextlib.asynccontextmanager
    async def _holding_lease(
        self, thread_id: str, run_id: str
    ) -> AsyncIterator[tuple[Journal, Driver]]:
        index = await self.saver.index()
        with self.saver.driving() as driver:
            key = f"duty.{self.role}.{driver.token.rpartition('/')[2]}"
            await index.put(key, encode(_RunLease(thread_id, run_id, driver.token)))
            journal = Journal(self.saver, thread_id, run_id, driver.token)
            try:
                yield journal, driver
            except BusError:
                raise  # what was stored is in doubt, so the entry stays for the next search
            except Exception:
                await index.purge(key)
                raise
        if not journal.is_driver:
            await index.purge(key)

    async def _store_and_drive(
        self,
        request: RunRequest,
        run: RunHandle,
        stored: asyncio.Future[RunHandle],
        released: asyncio.Future[Journal] | None,
    ) -> None:
        try:
            async with self._holding_lease(run.thread_id, run.run_id) as (journal, driver):
                await self._request(journal, request)
                stored.set_result(run)
                if journal.is_driver:
                    await self._drive(journal, driver)
                if released:
                    released.set_result(journal)
        except Exception as error:
            if not stored.done():
                stored.set_exception(error)

    async def _request(self, journal: Journal, request: RunRequest) -> None:
        async with session.admitting(journal) as thread:
            turns.check_access(journal, self.role, request.owner)
            if thread.knows(journal.run):
                return
            given = session.bind_answer(from_json(request.input, lambda plain: plain), journal)
            settings = encode(_RequestSettings(request.config, request.context))
            # Whoever answers a pause need not know what the run was started with.
            resumes = not session.is_input(given)
            if resumes and not (request.config or request.context is not None):
                settings = _inherited(thread.settings) if thread.settings else settings
            record = Requested(
                journal.run,
                journal.driver,
                request.ttl or (thread.ttl if resumes and thread.salt else self.saver.ttl),
                self.role,
                request.owner,
                encode(given),
                settings,
            )
            await turns.join_queue(journal, record)

    async def _drive(self, journal: Journal, driver: Driver) -> None:
        """However the run ends, its thread says so; there is no caller here to tell."""
        try:
            async with session.holding(journal, driver):
                queued_run = journal.queued_run
                if queued_run.adoptions > MAX_ADOPTIONS:
                    raise RunFailed(
                        "CrashLimit",
                        f"{queued_run.adoptions} drivers in a row were lost during one step. Look "
                        "in their logs for what it does to them, then resume the thread.",
                    )
                options = self._options(
                    journal.thread_id, decode(queued_run.request.settings, _RequestSettings)
                )
                given = self._input(decode(queued_run.request.input))
                await session.drive_run(self.compiled.graph, options, journal, given)
        except (InvalidAnswer, RunCancelled) as error:
            log.info("The run on thread %r stopped: %s", journal.thread_id, error)
        except Exception as error:
            trace = users_traceback(error).rstrip()
            log.warning("The run on thread %r failed:\n%s", journal.thread_id, trace)
            release(error)

    async def adopt_orphans(self) -> None:
        try:
            while True:
                view = self.fleet.view
                with contextlib.suppress(BusError):
                    await self._search()
                    await retention.sweep_if_due(self.saver, always=True)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SEARCH_EVERY):
                        await self.fleet.until(lambda now: now is not view)  # noqa: B023
        finally:
            for task in self._tasks:
                task.cancel()

    async def _search(self) -> None:
        """Adopt orphaned runs. Rendezvous hashing shares them out, so that replicas rarely race."""
        replicas = [member for member in self.fleet.members(self.role) if member.state == "ready"]
        async for entry in (await self.saver.index()).scan(f"duty.{self.role}.*"):
            lease: _RunLease = decode(entry.value, _RunLease)
            if lease.driver in self.saver.drivers or entry.key in self._adopting or not replicas:
                continue
            if pinned(replicas, lease.thread_id).id == self.fleet.id:
                self._adopting.add(entry.key)
                self._spawn(self._adopt(entry, lease))

    async def _adopt(self, entry: Entry, lease: _RunLease) -> None:
        try:
            if await self.saver.reach(lease.driver):
                return
            async with self._holding_lease(lease.thread_id, lease.run_id) as (journal, driver):
                await journal.refresh()
                adopted = await turns.adopt(journal)
                # While the run is still that driver's, this entry is the only trace of it.
                queued_run = journal.thread.queue.get(lease.run_id)
                if queued_run is None or queued_run.driver != lease.driver:
                    await (await self.saver.index()).purge(entry.key)
                if adopted:
                    self.fleet.emit("run_adopted", thread=lease.thread_id, run=lease.run_id)
                    await self._drive(journal, driver)
        except CoveyError as error:
            log.warning("Thread %r could not be adopted: %s", lease.thread_id, error)
        finally:
            self._adopting.discard(entry.key)


def as_agent(compiled: ServableGraph, role: str, ttl: float | None) -> Agent:
    agent = Agent(role)

    def server(ctx: Context) -> GraphServer:
        return ctx.state.workflow_server  # type: ignore[no-any-return]

    @agent.on_start
    async def open_server(ctx: Context) -> None:
        ctx.state.workflow_server = GraphServer(compiled, ctx.fleet, ctx.member.role, ttl)

    @agent.background
    async def adopt_lost_runs(ctx: Context) -> None:
        await server(ctx).adopt_orphans()

    @agent.handler
    async def start(request: RunRequest, ctx: Context) -> RunHandle:
        """Start or resume a run, and answer once the request is stored."""
        return await server(ctx).start(request, ctx.idempotency_key)

    @agent.handler
    async def invoke(request: RunRequest, ctx: Context) -> RunResult:
        """Start or resume a run, and answer when it ends or pauses."""
        return await server(ctx).invoke(request, ctx.idempotency_key)

    @agent.handler
    async def stream(request: RunRequest, ctx: Context) -> AsyncIterator[Event]:
        """Start or resume a run, and yield its events."""
        run = await start(request, ctx)
        async with contextlib.aclosing(
            server(ctx).runs.events(run.thread_id, run.run_id)
        ) as events:
            async for event in events:
                yield event

    @agent.handler
    async def graph() -> Drawing:
        """The nodes and edges."""
        return compiled.get_graph()

    return agent
