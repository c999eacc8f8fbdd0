"""A graph that is ready to run. Each blocking method wraps its async twin."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from covey.protocol import suggest
from covey.protocol.values import attributes_of
from covey.runtime.core.bridge import (
    background_loop,
    block,
    block_each,
    drive,
    each_on,
    on,
    running_loop,
)
from covey.workflows import snapshots
from covey.workflows.control import RunnableConfig, Send
from covey.workflows.engine import session
from covey.workflows.engine.options import RunOptions, configurable, merged
from covey.workflows.engine.run import Run
from covey.workflows.engine.runtime import Runtime, current
from covey.workflows.engine.streams import AsyncRunStream, RunStream
from covey.workflows.engine.workers import DEFAULT_THREADS
from covey.workflows.errors import GraphInterrupt, InvalidGraph
from covey.workflows.faults import UserCodeGuard
from covey.workflows.graph.drawing import Drawing, draw
from covey.workflows.graph.plan import Blueprint, names_of
from covey.workflows.graph.schema import ROOT, StateField, to_update
from covey.workflows.log import retention
from covey.workflows.log.journal import Journal
from covey.workflows.log.savers import Saver
from covey.workflows.log.thread import Frame
from covey.workflows.snapshots import StateSnapshot

if TYPE_CHECKING:
    from covey.runtime import Agent


class RunSettings(TypedDict, total=False):
    context: Any
    interrupt_before: str | Collection[str] | None
    interrupt_after: str | Collection[str] | None
    durability: str  # accepted and ignored: every checkpoint is stored before the next step


@dataclass(frozen=True, eq=False, repr=False)
class CompiledStateGraph:
    """A graph that is ready to run, as `StateGraph.compile` and `Dag.compile` return it."""

    graph: Blueprint
    checkpointer: Saver | None = None
    interrupt_before: frozenset[str] = frozenset()
    interrupt_after: frozenset[str] = frozenset()
    context_schema: Any = None
    config: RunnableConfig = field(default_factory=dict)  # the defaults of every run

    def __post_init__(self) -> None:
        if self.checkpointer is not None and not isinstance(self.checkpointer, Saver):
            raise InvalidGraph(
                f"The checkpointer is {self.checkpointer!r:.80}. Use covey's InMemorySaver or "
                "JetStreamSaver. A subgraph needs none: it shares its parent's."
            )

    @property
    def name(self) -> str:
        """The name that was given to `compile`."""
        return self.graph.name

    def get_graph(self) -> Drawing:
        """Return the nodes and edges. The result's `draw_mermaid()` renders them."""
        return self.graph.drawing() if self.graph.drawing else draw(self.graph)

    def with_config(
        self, config: RunnableConfig | None = None, **more: Any
    ) -> "CompiledStateGraph":
        """Return a copy whose runs take their defaults from `config` and the keywords in `more`."""
        return replace(self, config=merged(self.config, {**(config or {}), **more}))

    async def ainvoke(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: str | Sequence[str] = "values",
        **settings: Unpack[RunSettings],
    ) -> Any:
        """Run until the graph ends or pauses. A node's unhandled error is raised as it is.

        Args:
            input: The first update of the state. None or a `Command` resumes the thread.
            config: May hold `configurable` (with `thread_id` and `checkpoint_id`),
                `recursion_limit`, `max_concurrency`, `metadata`, `callbacks` and `fleet`.
            stream_mode: With any mode but "values", the result is the list of that mode's events.
            **settings: `context`, `interrupt_before` and `interrupt_after`, for this run only.

        Returns:
            The output fields, with any open pauses under "__interrupt__".

        Raises:
            InvalidGraph: The config or a setting is invalid.
            InvalidUpdateError: The input or a node's result does not fit the state.
            InvalidValue: A value cannot be checkpointed as its declared type.
            InvalidAnswer: The answer fits no open pause.
            GraphRecursionError: The run reached `recursion_limit`.
            GraphMismatch: The stored thread does not fit this graph.
            UnknownThread: There is nothing to resume.
            RunCancelled: The run was cancelled from elsewhere.
            Superseded: The thread was taken over or deleted.
        """
        if stream_mode == "values":
            return await self._run(input, config, None, settings)
        return [e async for e in self.astream(input, config, stream_mode=stream_mode, **settings)]

    def invoke(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: str | Sequence[str] = "values",
        **settings: Unpack[RunSettings],
    ) -> Any:
        """The blocking form of `ainvoke`, which describes `input`, `config`, `stream_mode`
        and `settings`."""
        if stream_mode == "values":
            return block(self._run(input, config, None, settings), self._outer_loop())
        return list(self.stream(input, config, stream_mode=stream_mode, **settings))

    async def abatch(
        self,
        inputs: Sequence[Any],
        config: RunnableConfig | Sequence[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **settings: Unpack[RunSettings],
    ) -> list[Any]:
        """Run the graph on each input concurrently, and return the results in order.

        Args:
            inputs: One input for each run.
            config: One config for all runs, or one for each.
            return_exceptions: Whether errors are returned as results. Otherwise the first is raised
                once all runs have ended.
            **settings: As for `ainvoke`.

        Raises:
            InvalidGraph: The numbers of configs and inputs differ.
        """
        configs = config if isinstance(config, Sequence) else [config or {}] * len(inputs)
        if len(configs) != len(inputs):
            raise InvalidGraph(f"There are {len(configs)} configs. Give one, or {len(inputs)}.")
        limit = self.options(configs[0], {}).max_concurrency if configs else None
        room = asyncio.Semaphore(limit or DEFAULT_THREADS)

        async def run(given: Any, config: RunnableConfig) -> Any:
            async with room:
                return await self._run(given, config, None, settings)

        results = await asyncio.gather(*map(run, inputs, configs), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not (
                return_exceptions and isinstance(result, Exception)
            ):
                raise result
        return results

    def batch(self, inputs: Sequence[Any], config: Any = None, **settings: Any) -> list[Any]:
        """The blocking form of `abatch`, which describes `inputs`, `config` and `settings`."""
        return block(
            self.abatch(inputs, config, **settings), self._outer_loop() or background_loop()
        )

    def astream(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: str | Sequence[str] = "updates",
        subgraphs: bool = False,
        **settings: Unpack[RunSettings],
    ) -> AsyncIterator[Any]:
        """Run as `ainvoke` does, with the same errors, and yield events.

        The run waits for its reader between steps (backpressure), and stops if the reader leaves.

        Args:
            input: As for `ainvoke`.
            config: As for `ainvoke`.
            stream_mode: "values", "updates", "custom" or "messages". A list yields (mode, event).
            subgraphs: Whether to include subgraphs' events. Each event then starts with its path.
            **settings: As for `ainvoke`.
        """
        stream = AsyncRunStream(stream_mode, subgraphs)
        return stream.read(lambda: self._run(input, config, stream, settings))

    def stream(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: str | Sequence[str] = "updates",
        subgraphs: bool = False,
        **settings: Unpack[RunSettings],
    ) -> Iterator[Any]:
        """The blocking form of `astream`, which describes `input`, `config`, `stream_mode`,
        `subgraphs` and `settings`."""
        stream = RunStream(stream_mode, subgraphs)
        run = self._run(input, config, stream, settings)
        with closing(drive(run, self._outer_loop(), stream.events)) as events:
            for event in events:
                stream.begin_delivery()
                yield event
                stream.delivery = None

    async def astep(
        self,
        state: Any,
        *tasks: str | Send,
        config: RunnableConfig | None = None,
        context: Any = None,
    ) -> StateSnapshot:
        """Run one step with no checkpoint, for tests.

        Args:
            state: The values to start from. No reducer is applied to them.
            *tasks: The node names or `Send`s to run.
            config: As for `ainvoke`.
            context: The run's context.

        Raises:
            InvalidUpdateError: A task names no node, or an update does not fit the state.
        """
        run = Run(self.graph, self.options(config or {}, {"context": context}))
        run.state.values |= to_update(state, self.graph.fields, "step")
        run.tasks = self.graph.targets("step", tasks)
        try:
            await run.take_step()
        except GraphInterrupt:
            run.apply_finished()
        values = run.state.values
        return StateSnapshot(
            values.get(ROOT, values), names_of(run.tasks), interrupts=tuple(run.interrupts)
        )

    def step(self, state: Any, *tasks: str | Send, **settings: Any) -> StateSnapshot:
        """The blocking form of `astep`, which describes `state`, `tasks` and the `settings`."""
        return block(self.astep(state, *tasks, **settings))

    async def aget_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """Read a thread's state.

        Args:
            config: Names the thread, and a `checkpoint_id` if the latest is not wanted.
            subgraphs: Whether a task that is inside a subgraph shows its state, as JSON values.

        Raises:
            InvalidGraph: There is no checkpointer or no thread id.
            UnknownThread: The thread has no such checkpoint.
            GraphMismatch: The stored values do not fit this graph.
        """
        saver, thread_id = self._thread(config)
        if not saver.loop:
            await retention.sweep_if_due(saver)
        load, load_latest = (self._loader(saver, thread_id, latest) for latest in (False, True))
        checkpoint_id = configurable(config, "checkpoint_id")
        reading = snapshots.state_of(saver, thread_id, checkpoint_id, load, load_latest, subgraphs)
        return await on(saver.loop, reading)

    def get_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """The blocking form of `aget_state`, which describes `config` and `subgraphs`."""
        return block(self.aget_state(config, subgraphs=subgraphs), self._saver_loop())

    def aget_state_history(
        self, config: RunnableConfig, **filters: Any
    ) -> AsyncIterator[StateSnapshot]:
        """Yield a thread's checkpoints, newest first. The errors are those of `aget_state`.

        Args:
            config: Names the thread.
            **filters: `since` and `until` (datetimes or Unix times), `before` (a checkpoint's
                config), `filter` (metadata that must match) and `limit`.
        """
        saver, thread_id = self._thread(config)
        load = self._loader(saver, thread_id, latest=False)
        return each_on(saver.loop, snapshots.history_of(saver, thread_id, load, **filters))

    def get_state_history(self, config: RunnableConfig, **filters: Any) -> Iterator[StateSnapshot]:
        """The blocking form of `aget_state_history`, which describes `config` and `filters`."""
        return block_each(self.aget_state_history(config, **filters), self._saver_loop())

    async def aupdate_state(
        self, config: RunnableConfig, values: Any, as_node: str | None = None
    ) -> RunnableConfig:
        """Write to a thread's state as a node would, and return the new checkpoint's config.

        Args:
            config: Names the thread. An earlier `checkpoint_id` forks the thread from there.
            values: The update, to which reducers apply.
            as_node: The node whose edges decide what runs next.

        Raises:
            InvalidGraph: There is no thread or no such node, or a node is editing its own thread.
            InvalidUpdateError: The update does not fit the state.
        """
        saver, thread_id = self._thread(config)
        if _is_inside(saver, thread_id):
            raise InvalidGraph("A node cannot edit its own thread. Return the update instead.")
        options = self.options(config, {})
        stored = await session.update_state(self.graph, options, saver, thread_id, values, as_node)
        return snapshots.config_of(thread_id, stored)

    def update_state(
        self, config: RunnableConfig, values: Any, as_node: str | None = None
    ) -> RunnableConfig:
        """The blocking form of `aupdate_state`, which takes `config`, `values` and `as_node`."""
        return block(self.aupdate_state(config, values, as_node), self._saver_loop())

    def as_agent(self, role: str | None = None, *, ttl: float | None = None) -> "Agent":
        """Return an agent that serves this graph through `start`, `invoke`, `stream` and `graph`.

        Its threads are stored in JetStream, whatever the graph's checkpointer is.

        Args:
            role: The role's name. The default is the graph's name.
            ttl: The seconds after which an idle thread expires. None keeps threads.
        """
        # These load the bus.
        from covey.workflows.fleet.misfits import check_before_rolls
        from covey.workflows.fleet.serving import as_agent

        agent = as_agent(self, role or self.name, ttl)
        check_before_rolls(agent, self.graph)
        return agent

    def as_node(self, fields: Mapping[str, StateField]) -> Callable[[Any], Awaitable[Any]]:
        """Wrap this graph as a node of a graph with `fields`. Shared fields go in and come out."""
        own = self.graph.input

        async def subgraph(state: Any) -> Any:
            if not own.is_root:
                state = own.select(attributes_of(state) or state)
            output = await self.ainvoke(state)
            if self.graph.output.is_root:
                return output
            return {key: value for key, value in output.items() if key in fields}

        # `Action` reads `in_place`, and the check before a roll reads `blueprint`.
        vars(subgraph).update(in_place=True, blueprint=self.graph)
        return subgraph

    def options(
        self, config: RunnableConfig, settings: RunSettings, stream: RunStream | None = None
    ) -> RunOptions:
        """Combine a run's `config`, `settings` and `stream` with the graph's defaults.

        Raises:
            InvalidGraph: A setting or a breakpoint is unknown.
        """
        for unknown in settings.keys() - RunSettings.__optional_keys__:
            known = suggest(unknown, RunSettings.__optional_keys__)
            raise InvalidGraph(f"A run has no setting {unknown!r}. {known}")
        context = settings.get("context")
        before, after = settings.get("interrupt_before"), settings.get("interrupt_after")
        if type(context) is dict and self.context_schema:
            with UserCodeGuard("The context's validator"):
                context = self.context_schema(**context)
        return RunOptions(
            merged(self.config, config) if self.config else config,
            context,
            self.interrupt_before if before is None else self.graph.breakpoints(before),
            self.interrupt_after if after is None else self.graph.breakpoints(after),
            stream,
            running_loop(),
        )

    async def _run(
        self,
        given: Any,
        config: RunnableConfig | None,
        stream: RunStream | None,
        settings: RunSettings,
    ) -> Any:
        parent, saver = _calling_node(), self.checkpointer
        config = merged(self.config, config) if self.config else config
        thread_id = configurable(config, "thread_id")
        # Inside a node it is a subgraph, unless it has a checkpointer and thread of its own.
        if parent and (saver is None or thread_id is None or _is_inside(saver, thread_id)):
            settings = {"context": parent.context, **settings}
            options = self.options(merged(parent.run.config, config), settings, stream)
            work = session.reported(session.run_without_thread, self.graph, options, parent, given)
            # The node may have started a loop of its own.
            return await on(parent.run.loop if running_loop() else None, work)
        options = self.options(config or {}, settings, stream)
        if saver is None:
            return await session.reported(
                session.run_without_thread, self.graph, options, None, given
            )
        place = self._thread(config)
        return await session.reported(session.run_on_thread, self.graph, options, *place, given)

    def _thread(self, config: RunnableConfig | None) -> tuple[Saver, str]:
        if self.checkpointer is None:
            raise InvalidGraph("This graph keeps no threads. Compile it with a checkpointer.")
        if not (thread_id := configurable(merged(self.config, config), "thread_id")):
            raise InvalidGraph(
                'A checkpointed graph needs a thread: pass {"configurable": {"thread_id": ...}}.'
            )
        return self.checkpointer, thread_id

    def _outer_loop(self) -> asyncio.AbstractEventLoop | None:
        """A subgraph's steps are stored from its parent's loop, beside the parent's own."""
        if (parent := _calling_node()) and parent.run.recorder:
            return parent.run.loop
        return self._saver_loop()

    def _saver_loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that runs a blocking call made from a thread that has a loop of its own."""
        return self.checkpointer.loop if self.checkpointer and running_loop() else None

    def _loader(self, saver: Saver, thread_id: str, latest: bool) -> snapshots.Load:
        """The `latest` state also shows the writes of the tasks that have finished in its step."""

        def load(frame: Frame) -> Any:
            journal = Journal(saver, thread_id)
            journal.thread.top.lenient = frame.lenient
            run = Run(self.graph, RunOptions({}), journal)
            run.restore(frame, work=False)
            if latest:
                run.finished = run.recorder.outcomes(frame)  # type: ignore[union-attr]
                run.apply_finished()
            return run.state.values.get(ROOT, run.state.values)

        return load


def _calling_node() -> Runtime[Any] | None:
    """Code that outlives its node still has the node's context, but is no longer inside it."""
    node = current.get()
    return node if node and not node.closed else None


def _is_inside(saver: Saver, thread_id: str) -> bool:
    """Whether the caller is a node of this thread's run. Savers on a fleet share their threads."""
    if not ((parent := _calling_node()) and parent.run.recorder):
        return False
    journal = parent.run.recorder.journal
    return journal.thread_id == thread_id and (journal.saver is saver or bool(saver.loop))
