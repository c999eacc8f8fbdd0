"""What a run offers to its nodes and subgraphs: storage, events, pauses and retries."""

import asyncio
import os
import time
from collections.abc import Awaitable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from covey.protocol import encode
from covey.runtime.core.bridge import background_loop, on
from covey.workflows.control import Interrupt
from covey.workflows.engine.deadlines import Deadline
from covey.workflows.engine.options import RunOptions
from covey.workflows.engine.recorder import Recorder
from covey.workflows.engine.slot import Slot
from covey.workflows.engine.workers import Workers
from covey.workflows.graph.nodes import Action
from covey.workflows.graph.plan import Blueprint
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import TOP, BackedOff, Emitted, Paused, Record, Waited
from covey.workflows.log.thread import path_of

if TYPE_CHECKING:
    from covey.runtime import Fleet


class NodeAttempt(Protocol):
    """What a run needs to know about one attempt at a node. `Runtime` implements it."""

    run: "RunScope"
    node: str
    index: int
    attempt: int
    closed: bool

    def check_open(self) -> None: ...
    def key_for(self, name: str) -> str: ...
    def retry_key(self) -> str: ...
    def subgraph_frame(self) -> str: ...
    def is_resumable(self) -> bool: ...


class RunScope:
    """The part of a run that its nodes use. `Run` adds the state and the superstep loop."""

    # A run with no thread keeps its deadlines here, for one step, by the monotonic clock.
    wakes_at: float | None = None
    _deadlines: tuple[int, dict[str, float]] | None = None

    def __init__(
        self,
        graph: Blueprint,
        options: RunOptions,
        journal: Journal | None = None,
        parent: NodeAttempt | None = None,
    ) -> None:
        self.graph, self.options, self.parent = graph, options, parent
        self.config, self.context = options.config, options.context
        self.max_concurrency = options.max_concurrency
        self.frame: str = parent.subgraph_frame() if parent else TOP
        self._path = path_of(self.frame)
        self.recorder = Recorder(graph, journal, self.frame) if journal else None
        self.slot: Slot | None = parent.run.slot if parent else options.slot
        # On a fleet, events are stored with the thread.
        home = journal.saver.fleet if journal else None
        self._on_a_fleet = home is not None
        given = self.config.get("fleet")
        self.fleet: Fleet | None = getattr(given, "fleet", given) or home  # unwraps a BlockingFleet

        # These are the stream modes that the readers of this graph and its parents asked for.
        self._modes: frozenset[str] = options.stream.modes if options.stream else frozenset()
        self._modes |= parent.run._modes if parent else frozenset()
        self.streams_live = not self._modes.isdisjoint(("custom", "messages"))
        self._streamed: set[str] = set()  # the ids of this step's messages

        self.step, self.epoch = -1, 0
        self._pauses: dict[int, list[Interrupt]] = {}
        self._unstored_pauses: list[tuple[Paused | Waited, Deadline | None]] = []

    @cached_property
    def salt(self) -> str:
        if self.recorder:
            return self.recorder.journal.thread.salt
        return f"{self.parent.run.salt}{self.frame}" if self.parent else os.urandom(16).hex()

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Where this run's concurrent work happens."""
        if self.parent:
            return self.parent.run.loop
        return self.options.loop or (self.fleet and self.fleet.loop) or background_loop()

    @cached_property
    def workers(self) -> Workers:
        return Workers(self.max_concurrency)

    @property
    def interrupts(self) -> list[Interrupt]:
        return [pause for index in sorted(self._pauses) for pause in self._pauses[index]]

    @property
    def must_hand_over(self) -> bool:
        """Whether a drain has begun, and stopping here would make no code run twice."""
        if not (self.slot and self.slot.turn.stopping):
            return False
        return not self.parent or (self.parent.is_resumable() and self.parent.run.must_hand_over)

    @property
    def _cannot_store(self) -> bool:
        return bool(self.recorder and self.recorder.journal.broken)

    async def wait_to_retry(self, action: Action, error: Exception, failed: NodeAttempt) -> bool:
        """Returns whether to try again, after waiting for the back-off or storing its end."""
        delay = action.retry_delay(error, failed.attempt)
        if delay is None or self._cannot_store:
            return False
        if self.slot:  # A served run's next attempt waits, on whichever replica makes it.
            until = await self.now() + delay
            await self.commit(BackedOff(self.frame, failed.retry_key(), failed.attempt, until))
        else:
            await on(self.loop, asyncio.sleep(delay))
        return True

    async def now(self) -> float:
        assert self.recorder
        saver = self.recorder.journal.saver
        return await on(saver.loop, saver.now())

    def has_passed(self, id: str, deadline: Deadline) -> bool:
        """Whether a run with no thread is past `deadline`. If not, it is set to wake by then."""
        if self.parent:
            return self.parent.run.has_passed(id, deadline)
        if not self._deadlines or self._deadlines[0] != self.epoch:
            self._deadlines = self.epoch, {}
        now, wall = time.monotonic(), time.time()
        until = self._deadlines[1].setdefault(id, now + (deadline.at(wall) - wall))
        if now < until:
            self.wakes_at = min(until, self.wakes_at or until)
        return now >= until

    def forget_pauses(self) -> None:
        """The step's unfinished tasks are about to run again."""
        self._pauses = {}

    def pause(
        self,
        runtime: NodeAttempt,
        pause: Interrupt | None,
        record: Paused | Waited | None,
        deadline: Deadline | None,
    ) -> None:
        """Note that an attempt is unwinding, with a question or else to wait."""
        if record:
            self._unstored_pauses.append((record, deadline))
        inner: NodeAttempt | None = runtime
        while inner:
            inner.run._pauses.setdefault(inner.index, []).extend([pause] if pause else ())
            inner = inner.run.parent

    async def _store_pauses(self) -> None:
        while self._unstored_pauses:
            record, deadline = self._unstored_pauses.pop(0)
            if deadline:
                record.until = deadline.at(await self.now())
            await self.commit(record)

    def commit(self, *records: Record) -> Awaitable[None]:
        """Store `records`, unless this is a subgraph of an attempt that is over."""
        assert self.recorder
        outer = self.parent
        while outer:
            outer.check_open()
            outer = outer.run.parent
        return self.recorder.journal.commit(*records)

    def emit(self, mode: str, data: Any) -> None:
        """Offer an event to the reader of this graph, and of each that it runs inside."""
        run = self
        while True:
            if run.options.stream:
                run.options.stream.offer(mode, data, self._path[len(run._path) :])
            if not run.parent:
                return
            run = run.parent.run

    def publish(self, mode: str, data: Any, runtime: NodeAttempt) -> None:
        """Emit a node's own event, which on a fleet is also stored with the thread."""
        if runtime.closed:
            return
        if self._on_a_fleet and self.recorder:
            record = Emitted(self.frame, runtime.node, runtime.attempt, mode, encode(data))
            self.recorder.journal.note(record)
        if mode in self._modes:
            self.emit(mode, data)

    def mark_streamed(self, id: str) -> None:
        self._streamed.add(id)
        # A reader who does not see into subgraphs learns of their messages from their output.
        if (outer := self.parent and self.parent.run) and not (
            outer.options.stream and not outer.options.stream.subgraphs
        ):
            outer.mark_streamed(id)
