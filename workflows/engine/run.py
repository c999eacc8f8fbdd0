"""The superstep loop: run the step's tasks, apply their writes in order, plan, checkpoint."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from time import perf_counter
from typing import Any

from covey.protocol import encode
from covey.runtime.core.bridge import breath, on
from covey.workflows.control import (
    EDIT,
    INTERRUPT,
    Command,
    NodeError,
    Recovery,
    Send,
    Task,
    node_of,
)
from covey.workflows.copies import detached, lazy_copy, lazy_fields
from covey.workflows.engine.options import RunOptions
from covey.workflows.engine.recorder import TYPE_GUARD
from covey.workflows.engine.runtime import Runtime
from covey.workflows.engine.scope import RunScope
from covey.workflows.errors import (
    ConflictingWrites,
    GraphInterrupt,
    GraphRecursionError,
    HandOver,
    InvalidUpdateError,
)
from covey.workflows.faults import add_note
from covey.workflows.graph.nodes import GraphNode
from covey.workflows.graph.plan import Blueprint, Outcome, ParentCommand, Waiting, names_of
from covey.workflows.graph.schema import ROOT, Schema, Values
from covey.workflows.graph.state import RunState
from covey.workflows.log.failures import note_failed_task
from covey.workflows.log.journal import Journal
from covey.workflows.log.plain import shown_updates
from covey.workflows.log.records import Ended, Record, Source, StepRecord
from covey.workflows.log.thread import Frame

# Steps that never wait would otherwise keep the event loop to themselves.
_STEPS_PER_YIELD = 32
# A wide step stores its results in about this many appends, unless it is on a fleet.
_GROUPS_PER_STEP = 32
# A failure counts before a hand-over, and a run pauses only once all else has been done.
_RANKS: dict[type, int] = {HandOver: 1, GraphInterrupt: 2}


class Run(RunScope):
    """One graph, from an input or a checkpoint to its end or a pause."""

    def __init__(
        self,
        graph: Blueprint,
        options: RunOptions,
        journal: Journal | None = None,
        parent: Runtime[Any] | None = None,
    ) -> None:
        super().__init__(graph, options, journal, parent)
        self.state = RunState(graph.fields, graph.empty_values())
        self.tasks: list[Task] = []
        self.waiting: Waiting = {}
        self.finished: dict[int, Outcome] = {}
        self.held = False  # whether a breakpoint has stopped the run
        self._may_end = False  # whether the run's end may be stored with this step
        self.forked_from = 0  # a checkpoint other than the latest, until the next is stored

    def restore(self, frame: Frame, *, work: bool = True) -> None:
        assert self.recorder
        self.state = RunState(self.graph.fields, self.recorder.values(frame))
        self.waiting = dict(frame.checkpoint.waiting)
        self.step, self.epoch, self.held = frame.checkpoint.step, frame.epoch, frame.held
        if work:
            self.tasks, self.finished = self.recorder.work(frame)

    async def write_as(self, name: str, given: Any, *, is_input: bool = False) -> None:
        """Act as if a node had returned `given`, in place of the step that was due."""
        runtime: Runtime[Any] = Runtime(self, name, -1)
        schema = self.graph.input if is_input else None
        outcome = self.graph.outcome(name, schema.receive(given) if schema else given, schema)
        self.state.apply(name, outcome.updates)
        if schema and schema.has_rules and schema is not self.graph.model:
            self.state.validate(schema)
        self._validate()
        await self._route(self.graph.node(name), outcome, self.state.values, runtime)
        self.tasks, self.finished = self.graph.plan([outcome], self.waiting), {}

    def amend(self, command: Command[Any]) -> None:
        """Write to the state and add to the step that is due, keeping what it has done."""
        outcome = self.graph.outcome(EDIT, command)
        self.state.apply(EDIT, outcome.updates)
        if outcome.updates:
            self._validate()
        self.tasks += [t for t in outcome.goto if not isinstance(t, str) or t not in self.tasks]

    def _validate(self) -> None:
        if self.graph.model:
            self.state.validate(self.graph.model)

    def _check_fields(self, model: Schema, outcome: Outcome) -> None:
        """Validate single fields now, because the result is stored before the step ends."""
        fields = self.graph.fields
        own = {k: v for u in outcome.updates for k, v in u.items() if not fields[k].reducer}
        model.check_fields(self.state.values | own, own)

    async def advance(self, steps: int) -> None:
        """Run until nothing is due. Raises GraphInterrupt at a pause."""
        stream = self.options.stream
        for taken in range(1, steps + 1):
            if stream:
                await stream.caught_up()
            if not taken % _STEPS_PER_YIELD:
                await breath
            if self.held:
                raise GraphInterrupt
            if not self.tasks:
                return
            if self.slot:
                if self.must_hand_over:
                    raise HandOver
                self._may_end = not self.parent and taken < steps
            await self.take_step()
        raise GraphRecursionError(self.options.recursion_limit, names_of(self.tasks))

    async def take_step(self) -> None:
        """Run the tasks that are due, plan the next step, and store the checkpoint."""
        began, recorder = perf_counter(), self.recorder
        results: list[Record] = []
        alone = len(self.tasks) == 1 and not self.finished
        if alone:
            # Its result and the checkpoint are stored together, in one append.
            outcomes = [await self._perform(0, alone=True)]
            if recorder:
                with TYPE_GUARD:
                    results.append(recorder.result(0, outcomes[0], pending=False))
        else:
            await on(self.loop, self._perform_together())
            outcomes = [self.finished[index] for index in range(len(self.tasks))]
            self.finished = {}
            for outcome in outcomes:
                self.state.apply(outcome.node, outcome.updates)
            self._validate()
        self.tasks = self.graph.plan(outcomes, self.waiting)
        ran = [outcome.node for outcome in outcomes]
        written = await self.checkpoint("loop", ran, results, perf_counter() - began)
        self._streamed.clear()
        if self._modes:
            if self.held or not self.tasks:
                self._defer_final_events()
            if alone:
                self._announce(outcomes[0])
            if written:
                self.announce_values()

    async def checkpoint(
        self,
        source: Source,
        ran: list[str],
        alongside: Sequence[Record] = (),
        duration: float = 0.0,
        *,
        amends: bool = False,
    ) -> bool:
        """End the step and store its checkpoint. Returns whether any field was written."""
        step = self.end_step(source, ran, duration, amends=amends)
        if step and (recorder := self.recorder):
            if self.parent or not self.slot:
                await self.commit(*alongside, step)
            elif self._may_end and not self.tasks:
                ended = Ended(recorder.journal.run, "done")
                await recorder.journal.commit(*alongside, step, ended, by_driver=True)
            else:
                await recorder.journal.commit(*alongside, step, by_driver=True)
            self.epoch, self.forked_from = recorder.stored.epoch, 0
        else:
            self.epoch += 1
        return self.state.settle()

    def end_step(
        self, source: Source, ran: list[str], duration: float = 0.0, *, amends: bool = False
    ) -> StepRecord | None:
        """Count the step, and give its checkpoint if the run has a thread."""
        self.step += 1
        before, after = self.options.interrupt_before, self.options.interrupt_after
        if (before or after) and source in ("input", "loop"):
            self.held = not (before.isdisjoint(names_of(self.tasks)) and after.isdisjoint(ran))
        self.held = self.held and bool(self.tasks)
        if not (recorder := self.recorder):
            return None
        with TYPE_GUARD:
            changes = recorder.changes(self.state, whole=bool(self.forked_from))
            due = recorder.pack_tasks(self.tasks)
        return StepRecord(
            self.frame,
            source,
            self.step,
            changes,
            due,
            dict(self.waiting),
            ran if len(ran) < 2 else list(dict.fromkeys(ran)),
            duration,
            self.held,
            amends and not self.forked_from,
            self.forked_from,
            self._metadata,
        )

    @cached_property
    def _metadata(self) -> bytes:
        """The part of the config's metadata that history can be filtered by."""
        given = {} if self.parent else self.config.get("metadata") or {}
        kept = {str(k): v for k, v in given.items() if isinstance(v, str | int | float)}
        return encode(kept) if kept else b""

    async def _perform_together(self) -> None:
        """After a failure no new task starts, but those under way finish and are kept."""
        due = (index for index in range(len(self.tasks)) if index not in self.finished)
        raised: dict[int, BaseException] = {}
        failed = False
        count = len(self.tasks) - len(self.finished)
        # An in-memory saver loses everything in a crash anyway, so it stores results in groups.
        unstored: list[Record] = []
        group_size = 1 if self._on_a_fleet else count // _GROUPS_PER_STEP

        async def store() -> None:
            records, unstored[:] = unstored[:], []
            await self.commit(*records)

        async def work() -> None:
            nonlocal failed
            for index in due:
                try:
                    if self.slot and self.must_hand_over:
                        raise HandOver
                    outcome = await self._perform(index, alone=False)
                    if recorder := self.recorder:
                        with TYPE_GUARD:
                            unstored.append(recorder.result(index, outcome, pending=True))
                        if len(unstored) >= group_size:
                            await store()
                except (Exception, GraphInterrupt, HandOver, ParentCommand) as error:
                    raised[index] = error
                    failed = failed or not isinstance(error, GraphInterrupt)
                else:
                    self.finished[index] = outcome
                    if self._modes:
                        self._announce(outcome)
                if failed or not self.max_concurrency:
                    return

        async def work_together() -> None:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(count, self.max_concurrency or count)):
                    group.create_task(work())

        try:
            await work_together()
        finally:
            if unstored:
                await store()
        if raised:
            try:
                raise raised[min(raised, key=lambda at: (_RANKS.get(type(raised[at]), 0), at))]
            finally:
                raised.clear()  # This breaks a reference cycle through the errors' tracebacks.
        if len(self.finished) < len(self.tasks):
            raise asyncio.CancelledError  # A node raised it without being cancelled.

    async def _perform(self, index: int, *, alone: bool) -> Outcome:
        """Run a task and its routers. One that is `alone` writes straight to the state."""
        task, state = self.tasks[index], self.state
        node = self.graph.nodes[node_of(task)]
        began = perf_counter()
        runtime: Runtime[Any] = Runtime(self, node.name, index)
        while True:
            if isinstance(task, Recovery):
                runtime.error = task.cause
            try:
                if self.slot and self.recorder and self.recorder.stored.retries:
                    await runtime.finish_back_off()
                try:
                    result = await runtime.call(
                        node.action,
                        _own(task.arg)
                        if isinstance(task, Send)
                        else node.schema.view(state.values),
                    )
                except ParentCommand as raised:
                    result = raised.command
                if index in self._pauses:  # The node caught its own GraphInterrupt.
                    raise GraphInterrupt
                runtime.raise_unseen()
                outcome = self.graph.outcome(node.name, result)
                if self.streams_live or self._on_a_fleet:
                    self._publish_messages(outcome, runtime)
                if alone:
                    state.apply(node.name, outcome.updates)
                    self._validate()
                elif self.graph.model:
                    self._check_fields(self.graph.model, outcome)
                if node.branches:
                    values = state.values if alone else state.preview(node.name, outcome.updates)
                    await self._route(node, outcome, values, runtime)
                break
            except BaseException as error:
                if alone:
                    state.undo()
                runtime.closed = True
                await self._store_pauses()
                if _is_pause(error):
                    raise GraphInterrupt from None
                if index in self._pauses or not isinstance(error, Exception):
                    raise
                if await self.wait_to_retry(node.action, error, runtime):
                    attempt, runtime = runtime.attempt, Runtime(self, node.name, index)
                    runtime.attempt = attempt + 1
                    continue
                if node.error_edge is None or self._cannot_store:
                    if self.recorder:
                        note_failed_task(self.recorder.journal, self.frame, index, error)
                    add_note(error, f"In node {node.name!r}, step {self.step + 1}.")
                    raise
                recovery = Recovery(node.error_edge, NodeError(node.name, error))
                outcome = Outcome(node.name, [], [recovery], failed=True)
                break
        runtime.closed = True
        outcome.duration = perf_counter() - began
        return outcome

    async def _route(
        self, node: GraphNode, outcome: Outcome, values: Values, runtime: Runtime[Any]
    ) -> None:
        for branch in node.branches:
            chosen = await runtime.call(branch.router, branch.schema.view(values))
            runtime.raise_unseen()
            outcome.goto += self.graph.targets(node.name, chosen, branch)

    def _publish_messages(self, outcome: Outcome, runtime: Runtime[Any]) -> None:
        for message in self.state.new_messages(outcome.updates):
            if message["id"] not in self._streamed:
                runtime.stream_message(detached(message))

    def mark_messages_streamed(self) -> None:
        """A subgraph that resumes has streamed what it holds, so its parent must not do so too."""
        updates = [update for outcome in self.finished.values() for update in outcome.updates]
        for values in (self.state.values, *updates):
            for key, value in values.items():
                for message in value if self.graph.fields[key].holds_messages else ():
                    self.mark_streamed(message["id"])

    def _announce(self, outcome: Outcome) -> None:
        if "updates" in self._modes and self.graph.nodes[outcome.node].announces:
            updates = [detached(update.get(ROOT, update)) for update in outcome.updates if update]
            self.emit("updates", {outcome.node: shown_updates(updates)})

    def _defer_final_events(self) -> None:
        if self.options.stream:
            self.options.stream.defer_final_events()

    def announce_values(self) -> None:
        if "values" in self._modes:
            self.emit("values", self._shown())

    def _shown(self) -> Any:
        output = self.output()
        if self.graph.output.is_root:
            return lazy_copy(output)
        return {key: lazy_copy(value) for key, value in output.items()}

    def announce_pause(self) -> Any:
        """The output of a paused run: what its finished tasks wrote, and its open pauses."""
        self._defer_final_events()
        self.apply_finished()
        output = self.output()
        self.emit("updates", {INTERRUPT: tuple(self.interrupts)})
        if self.interrupts and not self.graph.output.is_root:
            self.emit("values", {**self._shown(), INTERRUPT: tuple(self.interrupts)})
            output[INTERRUPT] = self.interrupts
        return output

    def apply_finished(self) -> None:
        """Apply finished tasks' writes early. A conflict is reported only when the step ends."""
        with suppress(ConflictingWrites):
            for index in sorted(self.finished):
                self.state.apply(self.finished[index].node, self.finished[index].updates)
        try:
            if self.finished:
                self._validate()
        except InvalidUpdateError:
            self.state.undo()

    def output(self) -> Any:
        return self.graph.output.pick(self.state.values)


def _own(arg: Any) -> Any:
    """A Send's argument for one attempt, which may change it."""
    return lazy_fields(dict(arg)) if type(arg) is dict else detached(arg)


def _is_pause(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_pause, error.exceptions))
    return isinstance(error, GraphInterrupt)
