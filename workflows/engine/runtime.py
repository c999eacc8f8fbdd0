"""One attempt at a node: what it may know and do, and how the code inside it finds it."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import count
from types import CoroutineType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from covey.runtime.core.bridge import in_context, on, running_loop
from covey.workflows.codec import Codec
from covey.workflows.control import NodeError, RunnableConfig, StreamWriter
from covey.workflows.copies import detached
from covey.workflows.engine.calling import await_guarded, call_guarded, call_in_time
from covey.workflows.engine.deadlines import Deadline, Duration
from covey.workflows.engine.futures import StartedCalls, TaskFuture
from covey.workflows.engine.questions import ask
from covey.workflows.engine.scope import RunScope
from covey.workflows.engine.workers import Workers
from covey.workflows.errors import GraphInterrupt, InvalidGraph, NodeTimeoutError, WorkflowError
from covey.workflows.graph.nodes import Action
from covey.workflows.log.records import Memo, Waited, WaitKind
from covey.workflows.log.thread import call_name

if TYPE_CHECKING:
    from covey.runtime import BlockingFleet, Fleet

Context = TypeVar("Context")

# A served run sits out a back-off of up to this many seconds in memory, and rests through others.
_SHORT_BACK_OFF = 5.0

current: ContextVar["Runtime[Any] | None"] = ContextVar("covey_runtime", default=None)


class Runtime(Generic[Context]):
    """One attempt at a node or a durable call. A parameter named `runtime` receives it.

    Attributes:
        run: The run that it is part of.
        node: The node's name.
        index: Its place among the tasks of its step.
        attempt: The attempt's number, from 1.
        error: The failure that led here along an error edge, if any.
    """

    # Most nodes use none of these, so they cost nothing until they are set.
    attempt = 1
    error: NodeError | None = None
    closed = False
    added: list[Any] | None = None  # in a DAG's task: the tasks it has spawned
    _call = ""  # in a durable call: the keys of the calls that lead to it from the node
    _caller: "Runtime[Any] | None" = None
    _counts: dict[str, int] | None = None
    _started: StartedCalls | None = None
    _workers: Workers | None = None

    def __init__(self, run: RunScope, node: str, index: int) -> None:
        self.run, self.node, self.index, self._epoch = run, node, index, run.epoch

    @property
    def context(self) -> Context:
        """The `context` that the run was given."""
        return self.run.context  # type: ignore[no-any-return]

    @property
    def config(self) -> RunnableConfig:
        """The run's config, with the node's name, step and metadata under "metadata"."""
        place = {"langgraph_node": self.node, "langgraph_step": self.run.step + 1}
        config, node = self.run.config, self.run.graph.nodes[self.node]
        metadata = {**(config.get("metadata") or {}), **node.metadata, **place}
        return {"configurable": {}, **config, "metadata": metadata}

    @property
    def fleet(self) -> "Fleet":
        """The fleet that the run belongs to.

        Raises:
            InvalidGraph: The run has no fleet.
        """
        if self.run.fleet is None:
            raise InvalidGraph(
                f"{self.node!r} needs a fleet. Compile with a JetStreamSaver, serve the graph "
                'with as_agent(), or pass {"fleet": fleet} in the config.'
            )
        return self.run.fleet

    @property
    def blocking(self) -> "BlockingFleet":
        """The fleet, for a plain `def` node."""
        from covey.runtime import BlockingFleet  # which loads the bus

        return BlockingFleet(self.fleet)

    @property
    def idempotency_key(self) -> str:
        """A key that is unique to this work, and the same on every attempt in any process."""
        return self._digest("")

    def _digest(self, part: str) -> str:
        place = f"{self.run.salt}/{self._epoch}/{self.index}{self._call}/{part}"
        return hashlib.blake2b(place.encode(errors="replace"), digest_size=16).hexdigest()

    def check_open(self) -> None:
        """Refuse work from an attempt that is over, since its OS thread cannot be stopped.

        Raises:
            WorkflowError: The attempt has ended, timed out or been cancelled.
        """
        if self.closed:
            raise WorkflowError(f"This attempt at {self.node!r} is over; its work is not kept.")

    def _next(self, name: str) -> str:
        """Names a call by how many like it came before, which a rerun will repeat."""
        self.check_open()
        counts = self._counts = self._counts or {}
        counts[name] = counts.get(name, 0) + 1
        return f"{name}#{counts[name]}"

    def key_for(self, name: str) -> str:
        """Return a new idempotency key for `name`. Every attempt gets the same sequence of keys."""
        return self._digest(self._next(name))

    def subgraph_frame(self) -> str:
        """Return the name under which the next subgraph call stores its checkpoints."""
        return call_name(self.run.frame, self.node, self.index, self.key_for("<graph>")[:16])

    def is_resumable(self) -> bool:
        """Return whether this is a subgraph node, which has no code of its own to run again."""
        return (
            not self._call and self.index >= 0 and self.run.graph.nodes[self.node].action.in_place
        )

    def stream_writer(self, data: Any) -> None:
        """Send `data` to the `custom` stream."""
        self.run.publish("custom", data, self)

    def stream_message(self, message: Any, **metadata: Any) -> None:
        """Send a token or `message` to the `messages` stream, with any further `metadata`.

        If it has an `id`, a message with that id in the node's update is not sent again.
        """
        if isinstance(message, dict) and "id" in message:
            self.run.mark_streamed(message["id"])
        self.run.publish("messages", (message, {**self.config["metadata"], **metadata}), self)

    def interrupt(self, value: Any, response_schema: Any, timeout: Duration | None = None) -> Any:
        """Return the answer to `value` as a `response_schema`, or pause for up to `timeout`."""
        return ask(self, value, response_schema, timeout)

    def wait(self, id: str, kind: WaitKind, name: str, deadline: Deadline | None) -> bytes | None:
        """Return what ended the wait `id`: the signal `name`, or None for its `deadline`.

        Until then, record the wait with its `kind`, and unwind the node.
        """
        if self.index < 0:
            raise InvalidGraph("A router cannot wait at the start or in an edit. Wait in a node.")
        record = None
        if recorder := self.run.recorder:
            stored = recorder.stored
            if id in stored.answers or id in stored.timed_out:
                return stored.answers.get(id)
            if id not in stored.waits:
                record = Waited(self.run.frame, self.index, self.node, id, kind, name)
        elif deadline and self.run.has_passed(id, deadline):
            return None
        self.run.pause(self, None, record, deadline)
        raise GraphInterrupt

    def retry_key(self) -> str:
        """Return what its attempts are counted under. Each attempt of its caller counts anew."""
        outer = self._caller or self.run.parent
        own = f"{self.index}{self._call}"
        return f"{outer.retry_key()}@{outer.attempt}/{own}" if outer else own

    async def finish_back_off(self) -> None:
        """In a served run, go on from the last failed attempt, once its back-off is over."""
        assert self.run.recorder
        stored = self.run.recorder.stored
        if (failed := stored.retries.get(self.retry_key())) is None:
            return
        self.attempt, id = failed.attempt + 1, f"{failed.key}@{failed.until}"
        left = failed.until - await self.run.now()
        if left > _SHORT_BACK_OFF or id in stored.waits:
            self.wait(id, "retry", "", Deadline(failed.until, is_fixed=True))
        elif left > 0:
            await on(self.run.loop, asyncio.sleep(left))

    async def call(self, action: Action, /, *args: Any, **kwargs: Any) -> Any:
        """Make one attempt at `action` with `args` and `kwargs`, and with this as its runtime."""
        for parameter, extra in action.extras.items():
            kwargs[parameter] = self._extra(extra)
        # Context variables would not survive a resume, so each call gets a copy of the context.
        context = copy_context()
        context.run(current.set, self)
        on_a_loop = running_loop() is not None
        slot = self.run.slot if on_a_loop else None
        try:
            if slot and slot.enter(self, current.get()):
                await slot.retake()
            # The first two cases call the function right here, which saves a switch of threads.
            if action.timeout is None and action.is_async and (on_a_loop or action.in_place):
                if not on_a_loop:  # a subgraph, which guards its own nodes
                    return await in_context(context, action.function(*args, **kwargs))
                with action.guard:
                    return await in_context(context, action.function(*args, **kwargs))
            if (
                action.timeout is None
                and not action.is_async
                and (action.in_place or not (on_a_loop or self.run.streams_live))
            ):
                result = context.run(call_guarded, action, args, kwargs)
                if type(result) is not CoroutineType:
                    return result
                return await in_context(context, on(self.run.loop, await_guarded(action, result)))
            work = call_in_time(action, args, kwargs, self._workers or self.run.workers)
            if on_a_loop and action.timeout is None:
                return await in_context(context, work)
            return await in_context(context, on(self.run.loop, work))
        except (asyncio.CancelledError, NodeTimeoutError, KeyboardInterrupt):
            self.closed = True
            raise
        finally:
            try:
                if self._started:
                    await on(self.run.loop, self._started.finish(cancel=self.closed))
            finally:
                if slot:
                    slot.leave(self)

    def _extra(self, name: str) -> Any:
        if name == "runtime":
            return self
        return self.stream_writer if name == "writer" else getattr(self, name)

    def raise_unseen(self) -> None:
        """Raise the error of any durable call whose result was never asked for."""
        if self._started:
            self._started.raise_unseen()

    def recall(self, key: str) -> bytes | None:
        """What an earlier attempt at this node stored under `key`."""
        recorder = self.run.recorder
        return recorder.stored.memos.get(f"{self.index}{self._call}/{key}") if recorder else None

    async def remember(self, key: str, data: bytes) -> None:
        """Store `data` under `key`, so that later attempts at this node can `recall` it."""
        await self.run.commit(Memo(self.run.frame, f"{self.index}{self._call}/{key}", data))

    async def call_within(
        self,
        key: str,
        action: Action,
        workers: Workers,
        arguments: Callable[[], tuple[Any, Any]],
        *,
        may_spawn: bool = False,
    ) -> "tuple[Any, Runtime[Any]]":
        """Call `action` with retries under `key`, and return its result and its own runtime.

        Each attempt calls `arguments` for its own, and a plain function runs on `workers`. A DAG's
        task `may_spawn` others.
        """
        for attempt in count(1):
            inner: Runtime[Any] = Runtime(self.run, self.node, self.index)
            inner._epoch, inner._call = self._epoch, f"{self._call}/{key}"
            inner.attempt, inner._workers, inner._caller = attempt, workers, self
            if self.run.slot and self.run.recorder and self.run.recorder.stored.retries:
                await inner.finish_back_off()
            inner.added = [] if may_spawn else None
            args, kwargs = arguments()
            try:
                value = await inner.call(action, *args, **kwargs)
                inner.raise_unseen()
                return value, inner
            except Exception as error:
                if not await self.run.wait_to_retry(action, error, inner):
                    raise
        raise AssertionError

    async def _durably(
        self, key: str, action: Action, codec: Codec, workers: Workers, args: Any, kwargs: Any
    ) -> Any:
        if not (recorder := self.run.recorder):
            value, _ = await self.call_within(key, action, workers, lambda: (args, kwargs))
            return value
        if stored := self.recall(key):
            return recorder.read(codec, stored)
        # A replayed call cannot change its arguments, so the first call gets copies to match.
        value, _ = await self.call_within(key, action, workers, partial(detached, (args, kwargs)))
        with action.guard:
            data, value = codec.dump(value)
        await self.remember(key, data)
        return detached(value)

    def start(
        self, key: str | None, action: Action, codec: Codec, args: Any, kwargs: Any
    ) -> TaskFuture[Any]:
        """Start `action` durably with `args` and `kwargs`. `codec` stores its result by `key`."""
        counted = self._next(action.name if key is None else f"{action.name}={key}")
        if (started := self._started) is None:
            started = self._started = StartedCalls(self.run.loop, self.run.max_concurrency)
        return started.add(self._durably(counted, action, codec, started.workers, args, kwargs))


def get_runtime(context_schema: Any = None) -> Runtime[Any]:
    """Return the runtime of the calling node. `context_schema` is accepted and ignored.

    Raises:
        WorkflowError: The caller is not inside a node.
    """
    if (runtime := current.get()) is None:
        raise WorkflowError("This works only inside a node. Call it from one, in a running graph.")
    return runtime


def only_waiting() -> AbstractAsyncContextManager[None]:
    """Mark a block in which the calling node, if any, needs no slot because it waits for others."""
    runtime = current.get()
    if runtime and (slot := runtime.run.slot) and running_loop() is slot.loop:
        return slot.waiting(runtime)
    return nullcontext()


def in_run() -> bool:
    """Whether the caller is inside a node."""
    return current.get() is not None


def get_config() -> RunnableConfig:
    """Return the calling node's `Runtime.config`.

    Raises:
        WorkflowError: The caller is not inside a node.
    """
    return get_runtime().config


def get_stream_writer() -> StreamWriter:
    """Return a function that sends its argument to the `custom` stream.

    Raises:
        WorkflowError: The caller is not inside a node.
    """
    return get_runtime().stream_writer
