"""What a handler or hook can see of its surroundings."""

import math
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack

from covey.protocol import ConfigError, Member, encode
from covey.runtime.client.blocking import BlockingFleet
from covey.runtime.client.fleet import Fleet
from covey.runtime.core.job import Job
from covey.runtime.durable.actors.books import OutboxTask
from covey.runtime.durable.actors.turn import ActorTurn
from covey.runtime.durable.records import OptionsGiven, TaskOptions
from covey.runtime.durable.submitting import check_keyed, check_target

if TYPE_CHECKING:  # A bare `Context` stays valid. Python has defaults only from 3.13.
    import typing_extensions

    State = typing_extensions.TypeVar("State", default=Any)
else:
    State = TypeVar("State")


class Context(Generic[State]):
    """Given to a handler or hook that has a parameter named `ctx`, or annotated with this class.

    On an actor, `Context[Case]` says what type `actor` has.

    Args:
        job: The piece of work that is running, or None in a hook.

    Attributes:
        fleet: The fleet, for calling other agents.
        state: A namespace that this replica's handlers share. It is lost when the process ends.
    """

    __slots__ = ("_job", "fleet", "state")

    def __init__(self, fleet: Fleet, state: SimpleNamespace, job: Job | None = None) -> None:
        self.fleet, self.state, self._job = fleet, state, job

    @property
    def blocking(self) -> BlockingFleet:
        """The fleet, for a plain `def` handler."""
        return BlockingFleet(self.fleet)

    @property
    def member(self) -> Member:
        """This replica's record in the fleet."""
        return self.fleet.view.members[self.fleet.id]

    @property
    def sender(self) -> str:
        """The id of the caller. It is empty in a hook."""
        return self._job.request.sender if self._job else ""

    @property
    def attempt(self) -> int:
        """Which attempt at this piece of work is running, counted from 1."""
        return self._job.request.attempt if self._job else 1

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this piece of work."""
        if not self._job:
            return ""
        return self._job.request.idempotency_key or self._job.request.correlation_id

    @property
    def time_left(self) -> float:
        """Seconds until the deadline. It is infinite in a hook."""
        return self._job.deadline - self.fleet.services.clock.monotonic() if self._job else math.inf

    @property
    def cancelled(self) -> bool:
        """Whether the work was cancelled. A long plain `def` handler should check this often."""
        return bool(self._job and self._job.cancelled_at)

    @property
    def key(self) -> str:
        """The key that the call or task was given, which names its actor. Empty if it has none."""
        return (self._job and self._job.request.key) or ""

    @property
    def actor(self) -> State:
        """The actor's state. Change it in place, or assign to it."""
        return self._turn("actor").state  # type: ignore[no-any-return]

    @actor.setter
    def actor(self, state: State) -> None:
        self._turn("actor", writes=True).state = state

    def set_timer(
        self,
        name: str,
        payload: Any = None,
        *,
        after: float | timedelta | None = None,
        at: datetime | None = None,
        method: str = "",
    ) -> None:
        """Have a handler called on this actor, once. Setting the same timer again moves it.

        Args:
            name: The timer's name.
            payload: The handler's argument.
            after: Seconds, or a timedelta, from the end of this turn.
            at: A time with a zone, instead of `after`.
            method: The handler to call. By default it is `name`.

        Raises:
            UnknownMethod: The actor has no such handler.
            InvalidPayload: The handler would refuse the payload.
        """
        self._turn("set_timer", writes=True).set_timer(name, method or name, payload, after, at)

    def cancel_timer(self, name: str) -> None:
        """Cancel this actor's timer of that `name`, if there is one."""
        self._turn("cancel_timer", writes=True).cancel_timer(name)

    def send(
        self, role: str, method: str, payload: Any = None, **options: Unpack[OptionsGiven]
    ) -> None:
        """Submit a task, which exists if and only if this turn commits.

        Args:
            role: The role that runs it.
            method: The handler's name.
            payload: The handler's argument.
            **options: As for `Fleet.submit`. `key` names another actor.

        Raises:
            UnknownTarget: The fleet has no such role.
            UnknownMethod: The role has no such handler.
        """
        turn, checked = self._turn("send", writes=True), TaskOptions.of(options)
        check_target(self.fleet.view, role, method, checked)
        check_keyed(self.fleet.view, role, method, checked.key)
        turn.send(OutboxTask(role, method, encode(payload, whole=True), checked))

    def delete_actor(self) -> None:
        """Erase this actor's state and timers when the turn commits. Its sends still go."""
        self._turn("delete_actor", writes=True).deleted = True

    def _turn(self, what: str, *, writes: bool = False) -> ActorTurn:
        job = self._job
        turn = job.turn if job else None
        if type(turn) is ActorTurn and (turn.writable or not writes):
            return turn
        if turn:
            raise ConfigError(f"A read-only handler cannot use `ctx.{what}`. Drop `read_only`.")
        if job and job.handler.on_actor:
            raise ConfigError(f"The turn has ended, so `ctx.{what}` would be lost. Use it sooner.")
        raise ConfigError(
            f"Only an actor's handler has `ctx.{what}`. Use `Agent(role, actor=...)`."
        )
