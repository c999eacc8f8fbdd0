"""One handler's use of an actor: the state that it sees, and the effects that it asks for."""

import math
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any

from covey.protocol import (
    ActorMismatch,
    ConfigError,
    Failure,
    InvalidName,
    InvalidPayload,
    UnknownMethod,
    decode,
    decoder,
    encode,
)
from covey.protocol.limits import MAX_KEY
from covey.protocol.losses import first_dropped
from covey.runtime.core.job import HandlerSpec, Job
from covey.runtime.durable.actors.books import ActorTimer, OutboxTask
from covey.runtime.durable.records import LONGEST_WAIT


class StateCodec:
    """Reads and writes the states of one role's actors."""

    def __init__(self, role: str, kind: Any) -> None:
        self._role, self._kind, self.read = role, kind, decoder(kind)

    def load(self, key: str, data: bytes) -> Any:
        """A stored state, which earlier code may have written, or else a new one."""
        if not data:
            return self._kind()
        try:
            state = self.read(data)
            path = None if encode(state, whole=True) == data else first_dropped(decode(data), state)
        except InvalidPayload as error:
            problem = f"its state no longer fits. {error}".rstrip(".")
        else:
            if path is None:
                return state
            problem = f"its state's class has no place for `${path}`, which would be lost"
        raise ActorMismatch(
            f"The actor {key!r:.80} of {self._role} cannot be loaded: {problem}. A class may only "
            "gain fields with defaults. Put the old class back, or delete the actor."
        )


class ActorTurn:
    """Nothing here touches the actor. Its effects are applied if and when the turn ends well."""

    __slots__ = ("deleted", "ended", "handlers", "sends", "state", "timers", "writable")

    def __init__(
        self,
        state: Any,
        handlers: Mapping[str, HandlerSpec],
        ended: Callable[[Job, bytes | Failure | None], None],
        writable: bool,
    ) -> None:
        self.state, self.handlers, self.ended, self.writable = state, handlers, ended, writable
        # Each timer, or None to cancel it, and whether it is due that long after the turn's end.
        self.timers: dict[str, tuple[ActorTimer | None, bool]] | None = None
        self.sends: list[OutboxTask] | None = None
        self.deleted = False

    def holds_up(self, method: str) -> bool:
        handler = self.handlers.get(method)
        return bool(self.writable and handler and handler.on_actor and not handler.read_only)

    def set_timer(
        self,
        name: str,
        method: str,
        payload: Any,
        after: float | timedelta | None,
        at: datetime | None,
    ) -> None:
        handler = self.handlers.get(method)
        if not handler or not handler.on_actor or ":" in method:
            known = [n for n, h in self.handlers.items() if h.on_actor and ":" not in n]
            raise UnknownMethod("This actor", method, known)
        if handler.streams or handler.read_only:
            raise ConfigError(f"{method} streams or is read-only, so a timer cannot call it.")
        data = encode(payload, whole=True)
        handler.bind(data, None)  # type: ignore[arg-type]  # A misfit fails now, not in days.
        self._change_timer(name, ActorTimer(method, data, _due(after, at)), at is None)

    def cancel_timer(self, name: str) -> None:
        self._change_timer(name, None, False)

    def send(self, task: OutboxTask) -> None:
        self.sends = self.sends or []
        self.sends.append(task)

    def _change_timer(self, name: str, timer: ActorTimer | None, relative: bool) -> None:
        if not isinstance(name, str) or len(name) > MAX_KEY or not name.isprintable():
            raise InvalidName(
                f"{name!r:.80} is not a timer's name. Give up to {MAX_KEY} printable characters."
            )
        self.timers = self.timers or {}
        self.timers[name] = timer, relative


def _due(after: float | timedelta | None, at: datetime | None) -> float:
    if (after is None) == (at is None):
        raise ConfigError("A timer needs its time. Give either `after` or `at`.")
    if at is not None:
        if not isinstance(at, datetime) or at.utcoffset() is None:
            raise ConfigError(f"`at` is {at!r}. Give a datetime with a time zone.")
        return at.timestamp()
    seconds = after.total_seconds() if isinstance(after, timedelta) else after
    if not isinstance(seconds, int | float) or not -math.inf < seconds <= LONGEST_WAIT:
        raise ConfigError(f"`after` is {after!r}. Give seconds or a timedelta, up to ten years.")
    return float(seconds)
