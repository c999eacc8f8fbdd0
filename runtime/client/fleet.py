"""The interface to a fleet, the same for a client and inside a handler."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeVar, Unpack

from covey.protocol import (
    BusError,
    CallTimeout,
    ConfigError,
    CoveyError,
    Envelope,
    Member,
    decoder,
)
from covey.protocol.errors import check_limit
from covey.protocol.payloads import encode_for_bus
from covey.protocol.signatures import Signature
from covey.runtime.bus.connection import Connection, Unanswered
from covey.runtime.bus.jetstream import closed
from covey.runtime.calls.call import OpenCall, StreamCall
from covey.runtime.calls.caller import Caller
from covey.runtime.calls.collectives import Collectives
from covey.runtime.calls.gathered import Gathered
from covey.runtime.calls.mapping import in_order
from covey.runtime.calls.scatter import LocalResponder, Scatter
from covey.runtime.client import typed
from covey.runtime.client.targets import OMITTED, resolve
from covey.runtime.client.typed import typed_as
from covey.runtime.core.bridge import refuse_in_forks
from covey.runtime.durable import handles, skipping
from covey.runtime.durable.actors.client import Actors
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.handles import Batch, Task
from covey.runtime.durable.leases import Leases
from covey.runtime.durable.records import OptionsGiven, TaskOptions
from covey.runtime.durable.schedules import Schedules
from covey.runtime.membership.commands import Commands
from covey.runtime.membership.demand import until_served
from covey.runtime.membership.node import Node
from covey.runtime.membership.scaling import READY_WITHIN, Report, ScalingClient
from covey.runtime.membership.view import FleetSpec, View
from covey.runtime.storage.events import EventLog, FleetEvent
from covey.runtime.storage.store import Store
from covey.topologies import Routes, Topology
from covey.topologies.shapes import checked, topology_named

T = TypeVar("T")


def several(payloads: T) -> T:
    """One payload given in place of many would be taken apart into letters or keys."""
    if payloads is None:
        raise ConfigError("There are no payloads. Give a list of them, or any iterator.")
    if isinstance(payloads, str | bytes | Mapping):
        raise ConfigError(
            f"The payloads are one {type(payloads).__name__}. Give a list of them, or any iterator."
        )
    return payloads


class Fleet:
    """A running fleet. `connect` and `launch` give one, and a handler has `ctx.fleet`.

    Args:
        node: This process's place in the fleet.
        local: In a replica, what answers its own share of a gather.
    """

    def __init__(self, node: Node, local: LocalResponder | None = None) -> None:
        self._node = node
        self.name, self.id, self.stats = node.subjects.fleet, node.me, node.stats
        self.services, self.loop, self.command = node.services, node.services.loop, node.command
        self.caller, self.scatter = Caller(node), Scatter(node, local)
        self.tasks, self.leases = Tasks(node), Leases(node)
        self.work, self.schedules = self.tasks.work, Schedules(self.tasks, self.submit)
        self.actors = Actors(node, self.work, self.call)
        refuse_in_forks(self.loop)
        self._collectives = Collectives(node, self.scatter, self.call)
        self.stores = node.stores
        self.budgets = node.budgets
        node.links.deliver_to(self.deliver)
        node.services.failure.add_done_callback(
            lambda failed: self.close(BusError(f"The fleet's client failed: {failed.result()}"))
        )

    @typed_as(typed.Calling)
    async def call(
        self,
        target: str | Callable[..., Any],
        method: Any = OMITTED,
        payload: Any = None,
        *,
        returns: Any = Any,
        timeout: float | None = None,
        key: str | None = None,
        idempotency_key: str = "",
    ) -> Any:
        """Run a handler on the least loaded replica, and return its result.

        Args:
            target: A role, one member's id, or a handler's function.
            method: The handler's name. After a function, the payload goes here.
            payload: The handler's argument.
            returns: The type that a result is read as.
            timeout: Seconds. By default 600, or what is left of the calling handler's time.
            key: The actor to call. On other roles, calls with one key go to one replica, in order.
            idempotency_key: The handler sees it in its context. By default each call has its own.

        Raises:
            UnknownTarget: The fleet has no such role or member.
            UnknownMethod: The target has no such handler.
            InvalidPayload: A value cannot be sent, or does not fit its type.
            RemoteError: The handler raised.
            CallTimeout: The time ran out.
        """
        if callable(target):
            target, method, payload, returns = resolve(target, method, payload, returns)
        read, data = decoder(returns), encode_for_bus(payload)
        call = self.caller.open(OpenCall, target, method, data, key, timeout, idempotency_key)
        try:
            return read(await call.future)
        except asyncio.CancelledError:
            self.caller.drop(call)
            raise
        finally:
            del call  # or its error, this frame and the payload form a cycle, which lingers

    @typed_as(typed.Streaming)
    async def stream(
        self,
        target: str | Callable[..., Any],
        method: Any = OMITTED,
        payload: Any = None,
        *,
        returns: Any = Any,
        timeout: float | None = None,
        key: str | None = None,
        idempotency_key: str = "",
    ) -> AsyncGenerator[Any, None]:
        """Yield what a generator handler yields.

        Args:
            target: A role, one member's id, or a handler's function.
            method: The handler's name. After a function, the payload goes here.
            payload: The handler's argument.
            returns: The type that a result is read as.
            timeout: Seconds for the whole stream.
            key: As for `call`.
            idempotency_key: The handler sees it in its context. By default each call has its own.

        Raises:
            StreamInterrupted: The replica was lost after its first chunk. See also `call`.
        """
        if callable(target):
            target, method, payload, returns = resolve(target, method, payload, returns)
        read, data = decoder(returns), encode_for_bus(payload)
        call = self.caller.open(StreamCall, target, method, data, key, timeout, idempotency_key)
        try:
            while call.chunks or not call.future.done():
                if call.chunks:
                    yield read(self.caller.take(call))
                else:
                    await call.wait()
            call.future.result()
        finally:
            self.caller.drop(call)
            del call

    @typed_as(typed.MappingOver)
    async def map(
        self,
        target: str | Callable[..., Any],
        method: Any = OMITTED,
        payloads: Any = None,
        *,
        returns: Any = Any,
        timeout: float | None = None,
        limit: int | None = None,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """Call once for each payload, and yield the results in order.

        Args:
            target: A role, one member's id, or a handler's function.
            method: The handler's name. After a function, the payloads go here.
            payloads: They are read lazily.
            returns: The type that a result is read as.
            timeout: Seconds for each call, from when it is sent to a replica.
            limit: How many payloads are read ahead. By default twice what the replicas can take.
            return_exceptions: Yield a call's error in its place. Otherwise the first is raised.
        """
        if callable(target):
            target, method, payloads, returns = resolve(target, method, payloads, returns)
        if limit is not None:
            check_limit(limit)
        read, caller = decoder(returns), self.caller
        results = in_order(
            several(payloads),
            lambda payload: caller.open_mapped(target, method, payload, timeout),
            caller.drop,
            lambda: limit or max(2 * caller.capacity(target, method), 1),
        )
        async with contextlib.aclosing(results):
            async for finished in results:
                try:
                    result = read(finished.result())
                except CoveyError as error:
                    if not return_exceptions:
                        raise
                    result = error
                yield result

    async def broadcast(
        self, topic: str, payload: Any = None, *, timeout: float | None = None
    ) -> list[str]:
        """Hand a payload once to each listening member, and return the ids of those that took it.

        Args:
            topic: What the listeners registered with `Agent.on`.
            payload: The listeners' argument.
            timeout: Seconds to wait for every member to take it.

        Raises:
            CallTimeout: A live member did not take it in time.
        """
        return await self._collectives.broadcast(topic, payload, timeout)

    @typed_as(typed.Gathering)
    async def gather(
        self,
        target: str | Callable[..., Any],
        method: Any = OMITTED,
        payload: Any = None,
        *,
        reduce: str = "",
        returns: Any = Any,
        timeout: float | None = None,
    ) -> Gathered:
        """Ask every replica. Those that fail or are lost are listed in the result, not raised.

        Args:
            target: A role, one member's id, or a handler's function.
            method: The handler's name. After a function, the payload goes here.
            payload: The handler's argument.
            reduce: The name of a reducer, with which relays merge the answers on their way up.
            returns: The type that a result is read as.
            timeout: Seconds to wait for all answers.

        Raises:
            UnknownTarget: The fleet has no such role or member.
            UnknownMethod: The target has no such handler.
            InvalidPayload: A value cannot be sent, or does not fit its type.
        """
        if callable(target):
            target, method, payload, returns = resolve(target, method, payload, returns)
        return await self._collectives.gather(target, method, payload, reduce, returns, timeout)

    async def describe(self, target: str, *, timeout: float = 30.0) -> dict[str, Signature]:
        """Each handler's docstring and types, as a ready replica gives them.

        Args:
            target: A role, or one member's id.
            timeout: Seconds to wait for a replica.

        Raises:
            CallTimeout: No replica was ready in time.
        """

        def ready(view: View) -> list[Member]:
            return [member for member in view.named(target) if member.state == "ready"]

        try:
            async with asyncio.timeout(timeout):
                while True:
                    await until_served(self._node, target, ready)
                    for member in ready(self.view):
                        with contextlib.suppress(Unanswered):
                            return await self._node.command(  # type: ignore[no-any-return]
                                member.id, "describe", returns=dict[str, Signature]
                            )
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise CallTimeout(f"{target} had no replica ready in time. Start one.") from None

    @typed_as(typed.Submitting)
    async def submit(
        self,
        role: str | Callable[..., Any],
        method: Any = OMITTED,
        payload: Any = None,
        *,
        id: str | None = None,
        returns: Any = Any,
        **options: Unpack[OptionsGiven],
    ) -> Task:
        """Store a task, which then gets done whoever dies.

        Args:
            role: The role that runs it, or a handler's function.
            method: The handler's name. After a function, the payload goes here.
            payload: The handler's argument.
            id: The same id and work give the same task. By default it is a new one.
            returns: The type that a result is read as.
            **options: `retries`, `backoff`, `timeout`, `delay`, `priority`, `tenant` and `key`.

        Raises:
            TaskIdInUse: The id belongs to different work.
            StorageFull: Tasks have used up their budget.
        """
        if callable(role):
            role, method, payload, returns = resolve(role, method, payload, returns)
        self._node.services.check_loop()
        read = decoder(returns)
        return await handles.submit(
            self.tasks, role, method, payload, id, read, TaskOptions.of(options)
        )

    async def submit_many(
        self,
        role: str,
        method: str,
        payloads: Iterable[Any] | AsyncIterable[Any],
        *,
        prefix: str | None = None,
        id: Callable[[Any], str] | None = None,
        returns: Any = Any,
        **options: Unpack[OptionsGiven],
    ) -> Batch:
        """Store a task for each payload. With `prefix` or `id`, this is safe to repeat.

        Args:
            role: The role that runs them.
            method: The handler's name.
            payloads: They are read lazily.
            prefix: The tasks are named PREFIX-0, PREFIX-1 and so on.
            id: Names each task from its payload instead.
            returns: The type that a result is read as.
            **options: As for `submit`, whose errors this raises too.
        """
        self._node.services.check_loop()
        payloads = several(payloads)
        return await handles.submit_many(
            self.tasks,
            role,
            method,
            payloads,
            prefix,
            id,
            decoder(returns),
            TaskOptions.of(options),
        )

    async def task(self, id: str, *, returns: Any = Any) -> Task:
        """Find a task, whoever submitted it.

        Args:
            id: The task's id.
            returns: The type that a result is read as.

        Raises:
            UnknownTask: It was never submitted, or it has expired.
        """
        self._node.services.check_loop()
        return await handles.find(self.tasks, id, decoder(returns))

    def members(self, role: str | None = None) -> list[Member]:
        """Every member, or one role's, including the dead that have not been replaced."""
        self._node.services.check_process()
        members = self.view.ordered if role is None else self.view.named(role)
        return [member for member in members if member.state != "stopped"]

    async def scale(
        self,
        role: str,
        replicas: int,
        *,
        ready_within: float = READY_WITHIN,
        report: Report | None = None,
    ) -> None:
        """Start or drain replicas until a role has the given number.

        Args:
            role: The role to scale.
            replicas: How many it should have.
            ready_within: Seconds that a new replica has to become ready.
            report: It is called with a line for each step.

        Raises:
            LaunchError: No launcher answers, or a new replica did not become ready.
        """
        await ScalingClient(self._node, report).scale(role, replicas, ready_within)

    async def restart(
        self,
        role: str,
        *,
        ready_within: float = READY_WITHIN,
        force: bool = False,
        report: Report | None = None,
    ) -> None:
        """Replace a role's replicas one at a time, with the code and settings now on disk.

        Args:
            role: The role to restart.
            ready_within: The seconds that each new replica has to become ready.
            force: Go on even if the new code could not take some stored tasks or threads.
            report: Called with a line for each step.

        Raises:
            LaunchError: The new code could not take some stored work, or a replica was not ready.
        """
        await ScalingClient(self._node, report).restart(role, ready_within, force=force)

    async def drain(self, member: str, *, report: Report | None = None) -> None:
        """Let a member finish its work and exit. It is not started again.

        Args:
            member: The member's id.
            report: It is called with a line for each step.

        Raises:
            LaunchError: Its launcher does not answer.
        """
        await ScalingClient(self._node, report).drain(member)

    async def skip(self, duration: float | timedelta) -> None:
        """In a test, move the fleet's clock forward, so that its stored timers fire.

        Durable work that is under way first gets up to 2 s to finish or to begin waiting.

        Args:
            duration: How far, in seconds or as a timedelta.

        Raises:
            ConfigError: The fleet does not come from `start_fleet`, or `duration` is negative.
        """
        await skipping.skip(self.tasks, duration)

    @property
    def view(self) -> View:
        """The membership as this process last saw it."""
        return self._node.registry.view

    @property
    def connected(self) -> bool:
        """Whether this process can reach the bus at this moment."""
        return self._node.connection.connected

    @property
    def connection(self) -> Connection:
        """The connection to the bus, for a service that speaks a protocol of its own on it."""
        return self._node.connection

    @property
    def commands(self) -> Commands:
        """The commands that this process answers. Others send them with `command`."""
        return self._node.commands

    @property
    def event_log(self) -> EventLog:
        """The log behind `events`, for a reader that starts at a time or near the end."""
        return self._node.events

    async def until(self, condition: Callable[[View], object]) -> None:
        """Wait until `condition` is true of the view."""
        await self._node.registry.until(condition)

    async def changed(self) -> View:
        """Wait for the next change of membership."""
        return await self._node.registry.changed()

    @property
    def topology(self) -> Topology:
        """Which members may talk to each other directly."""
        return self.view.topology

    async def set_topology(self, topology: str | Topology) -> None:
        """Change the topology of the running fleet. Members follow as they hear of the change.

        Args:
            topology: A `Topology`, or the name of one, such as "star".

        Raises:
            ConfigError: There is no such topology, or it names an unknown role or member.
        """
        chosen = checked(topology_named(topology), {*self.view.roles, *self.view.members})
        await self._node.registry.update_spec(
            lambda spec: FleetSpec(chosen, (spec or FleetSpec()).roles)
        )

    @property
    def routes(self) -> Routes:
        """The paths that the topology gives between the present members."""
        return self.view.routes

    @property
    def url(self) -> str:
        """What `connect` needs to reach this fleet. It holds the token, so keep it out of logs."""
        return self._node.connection.access.secret_url

    async def store(self, name: str, *, format: int = 1, history: bool = False) -> Store:
        """A durable store for your own data, created on first use.

        Args:
            name: The store's name. No name reaches covey's own data.
            format: A version that is written with each value. Later ones cannot be read.
            history: Whether a write appends to its key, instead of replacing its value.

        Raises:
            ConfigError: `history` is asked of a store that was created without it.
        """
        return await self.stores.open_for_user(name, format=format, history=history)

    def emit(self, kind: str, /, **details: Any) -> None:
        """Add an event of some `kind`, with any `details`, to the fleet's log of events."""
        self._node.events.emit(kind, **details)

    def events(self, *, after: int = 0, follow: bool = False) -> AsyncGenerator[FleetEvent, None]:
        """The stored events past revision `after`, and with `follow` each new one."""
        return self._node.events.read(after=after, follow=follow)

    def deliver(self, envelope: Envelope, via: str) -> None:
        """Hand an `envelope` that came `via` a neighbour to the call or gather that awaits it."""
        if envelope.type != "response":
            self._node.stats.refused["misaddressed"] += 1
        elif call := self.caller.calls.get(envelope.correlation_id):
            self.caller.on_response(call, envelope)
        else:
            self.scatter.on_response(envelope)

    def close(self, reason: CoveyError | None = None) -> None:
        """Fail whatever is still open with `reason`, and cancel its handlers."""
        reason = reason or closed()
        self.caller.close(reason)
        self.scatter.close(reason)
        self._node.links.flush()

    async def workers(self, target: str, method: str, timeout: float | None) -> list[Member]:
        """The replicas of `target` that can be given `method`, once there is at least one.

        Raises:
            CallTimeout: There was none within `timeout` seconds.
        """
        return await self._collectives.workers(target, method, timeout)
