"""How an agent is written: a role, and functions registered on it."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, TypeVar, get_origin, overload

from msgspec import Raw

from covey.protocol import ConfigError, CoveyError, Method, check_name, decoder, encode
from covey.protocol.annotations import hints_of, layers_of, name_of, written_hints
from covey.protocol.members import DELETE_ACTOR, REDUCER, TOPIC, TURN
from covey.protocol.payloads import NULL
from covey.runtime.client import targets
from covey.runtime.core.job import current_job
from covey.runtime.durable.keyed import Rest, WorkTurn
from covey.runtime.durable.keyed_records import ACTORS
from covey.runtime.worker.context import Context
from covey.runtime.worker.misfits import MisfitFinder, actor_misfits

F = TypeVar("F", bound=Callable[..., Any])
Bind = Callable[[Raw, Context | None], Callable[[], Any]]


def _is_special(function: Any) -> bool:
    kinds = (inspect.isasyncgenfunction, inspect.isgeneratorfunction, inspect.iscoroutinefunction)
    return any(is_kind(function) for is_kind in kinds)


class Handler:
    """A function, and what its signature says about how to call it."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        at_most_once: bool = False,
        passive: bool = False,
        on_actor: bool = False,
        read_only: bool = False,
    ) -> None:
        self.on_actor, self.read_only = on_actor, read_only
        self.name, self.function, self.at_most_once = name, function, at_most_once
        # A plain decorator around a generator still streams. One around an `async def` may run
        # the coroutine to its end itself, so it is run in a thread.
        layers = list(layers_of(function))
        special = next((layer for layer in layers if _is_special(layer)), None)
        is_async_generator = inspect.isasyncgenfunction(special)
        self.streams = is_async_generator or inspect.isgeneratorfunction(special)
        outermost = next((layer for layer in layers if inspect.isfunction(layer)), function)
        is_async = any(map(inspect.iscoroutinefunction, (function, outermost)))
        self.threaded = not is_async_generator and not is_async
        # Whether it has been seen to wait for anything.
        self.waits = self.streams or self.threaded or passive or name.startswith(TURN)
        self.passive, self.slots = passive, 0 if passive or name.startswith(REDUCER) else 1

    @cached_property
    def hints(self) -> dict[str, Any]:
        # Read late, since an annotation may name a class that is defined further down.
        return hints_of(self.function, {"Context": Context})

    def _needed_hint(self, name: str) -> Any:
        """Only a payload's annotation has to be readable."""
        *_, inner = layers_of(self.function)
        if name not in self.hints and (written := written_hints(inner).get(name)):
            raise ConfigError(
                f"An annotation of {self.name} cannot be read: {written!r}. Define or import its "
                "names at the top level of its module, outside `if TYPE_CHECKING`."
            )
        return self.hints.get(name, Any)

    @cached_property
    def _open_parameters(self) -> list[inspect.Parameter]:
        """The parameters that no `functools.partial` has filled."""
        partials = [f for f in layers_of(self.function) if isinstance(f, functools.partial)]
        filled = {name for partial in partials for name in partial.keywords}
        parameters = inspect.signature(self.function).parameters
        return [parameter for name, parameter in parameters.items() if name not in filled]

    @cached_property
    def parameters(self) -> tuple[inspect.Parameter | None, inspect.Parameter | None]:
        """The parameter that takes the payload, and the one that takes the context."""
        payloads, context = [], None
        for parameter in self._open_parameters:
            hint = self.hints.get(parameter.name)
            if (get_origin(hint) or hint) is Context or parameter.name == "ctx":
                context = parameter
            else:
                payloads.append(parameter)
        if any(parameter.default is parameter.empty for parameter in payloads[1:]):
            raise ConfigError(
                f"{self.name} takes {', '.join(p.name for p in payloads)}, but a handler gets one "
                "payload and, if it wants it, `ctx`. Put the values in one dataclass."
            )
        return payloads[0] if payloads else None, context

    @cached_property
    def wants_context(self) -> bool:
        return self.parameters[1] is not None

    @property
    def payload_type(self) -> Any:
        payload = self.parameters[0]
        return self._needed_hint(payload.name) if payload else None

    @cached_property
    def bind(self) -> Bind:
        """Makes the call for a payload, having checked it against the annotation."""
        (payload, context), function = self.parameters, self.function
        kind = self.payload_type
        try:
            read = decoder(kind)
        except (CoveyError, TypeError) as error:
            raise ConfigError(f"The payload of {self.name} cannot be typed so: {error}") from None
        optional = payload is not None and payload.default is not payload.empty
        if payload and not context and not optional and payload.kind != payload.KEYWORD_ONLY:
            return lambda data, _: functools.partial(function, read(data))

        by_position = [p.name for p in self._open_parameters if p.kind is p.POSITIONAL_ONLY]

        def bind(data: Raw, ctx: Context | None) -> Callable[[], Any]:
            arguments = {context.name: ctx} if context else {}
            if payload and not (optional and data == NULL):
                arguments[payload.name] = read(data)
            if not by_position:
                return functools.partial(function, **arguments)
            leading = [arguments.pop(name) for name in by_position if name in arguments]
            return functools.partial(function, *leading, **arguments)

        return bind


class Agent:
    """A role. Run any number of replicas of it, each a process with its own `ctx.state`.

    Args:
        role: The name that callers address.
        actor: The type of a durable state, of which each key has one. Every field needs a default.

    Raises:
        InvalidName: If `role` is not a valid name.
    """

    def __init__(self, role: str, *, actor: Any = None) -> None:
        self.role, self.actor = check_name(role, "role"), actor
        self.handlers: dict[str, Handler] = {}
        self.starts: list[Handler] = []
        self.stops: list[Handler] = []
        self.backgrounds: list[Handler] = []
        self.misfit_finders: list[MisfitFinder] = []  # These are asked before a roll.
        self.late_imports: list[str] = []  # It needs these later, so its template imports them.
        if actor is not None:
            self.misfit_finders.append(functools.partial(actor_misfits, actor, self.handlers))
            self._add(Handler(DELETE_ACTOR, _delete_actor, on_actor=True))

    @overload
    def handler(
        self, function: F, /, *, name: str = "", at_most_once: bool = False, read_only: bool = False
    ) -> F: ...

    @overload
    def handler(
        self, /, *, name: str = "", at_most_once: bool = False, read_only: bool = False
    ) -> Callable[[F], F]: ...

    def handler(
        self,
        function: F | None = None,
        /,
        *,
        name: str = "",
        at_most_once: bool = False,
        read_only: bool = False,
    ) -> F | Callable[[F], F]:
        """Register a method: `async def`, plain `def` (run in a thread), or a generator.

        Args:
            function: Takes at most one payload, and `ctx` if it wants it.
            name: The method's name. By default it is the function's.
            at_most_once: After a failover, fail the call with `OutcomeUnknown` rather than risk
                running it twice.
            read_only: On an actor, read the committed state beside any turn, and commit nothing.

        Raises:
            InvalidName: If the name is not valid.
            ConfigError: If this agent already has a method of that name, or has no actor to read.
        """
        if read_only and self.actor is None:
            raise ConfigError(f"{self.role} has no actor, so `read_only` means nothing. Drop it.")

        def register(function: F) -> F:
            on_actor = self.actor is not None
            method = check_name(name or name_of(function), "method")
            self._add(
                Handler(
                    method,
                    function,
                    at_most_once=at_most_once,
                    on_actor=on_actor,
                    read_only=read_only,
                )
            )
            targets.register(function, self.role, method, streams=self.handlers[method].streams)
            return function

        return register if function is None else register(function)

    def passive(self, function: F, /, *, name: str = "") -> F:
        """Register an async method that only waits for durable work, and so holds no slot.

        Args:
            function: As for `handler`.
            name: The method's name. By default it is the function's.
        """
        self._add(Handler(check_name(name or name_of(function), "method"), function, passive=True))
        return function

    def keyed(self, kind: str, function: Callable[[WorkTurn, Context], Awaitable[Rest]]) -> None:
        """Serve a kind of keyed work. Served graphs are built on this.

        Args:
            kind: The kind's name.
            function: Takes a turn at one key, in a slot and with no time limit.
        """
        self._add(_Turns(TURN + check_name(kind, "kind"), function))

    def on(self, topic: str) -> Callable[[F], F]:
        """Register a listener for broadcasts.

        Args:
            topic: The topic to listen to.

        Raises:
            InvalidName: If `topic` is not a valid name.
            ConfigError: If this agent already listens to it.
        """
        name = TOPIC + check_name(topic, "topic")

        def register(function: F) -> F:
            self._add(Handler(name, function))
            return function

        return register

    @overload
    def reducer(self, function: F, /, *, name: str = "") -> F: ...

    @overload
    def reducer(self, /, *, name: str = "") -> Callable[[F], F]: ...

    def reducer(self, function: F | None = None, /, *, name: str = "") -> F | Callable[[F], F]:
        """Register a merge of two answers, for `gather`. Order and grouping must not matter.

        Args:
            function: Takes two answers and returns one of the same type.
            name: The reducer's name. By default it is the function's.

        Raises:
            InvalidName: If the name is not valid.
            ConfigError: If this agent already has a reducer of that name.
        """

        def register(function: F) -> F:
            reducer = check_name(name or name_of(function), "reducer")
            self._add(_Fold(REDUCER + reducer, function))
            return function

        return register if function is None else register(function)

    def on_start(self, function: F) -> F:
        """Register a `function` that runs before this replica is given any work."""
        self.starts.append(Handler(name_of(function), function))
        return function

    def on_stop(self, function: F) -> F:
        """Register a `function` that runs after this replica has drained. The last runs first."""
        self.stops.append(Handler(name_of(function), function))
        return function

    def background(self, function: F) -> F:
        """Run an async `function` while the replica serves. If it raises, the replica exits."""
        self.backgrounds.append(Handler(name_of(function), function))
        return function

    def check(self) -> None:
        """Raise ConfigError if any function's signature cannot be served."""
        for handler in (*self.handlers.values(), *self.starts, *self.stops, *self.backgrounds):
            _ = handler.bind
        if self.actor is not None:
            try:
                decoder(self.actor)(encode(self.actor(), whole=True))
            except (CoveyError, TypeError, ValueError) as error:
                raise ConfigError(
                    f"{self.actor!r} cannot be the state of {self.role}'s actors: {error}. Give "
                    "a type that a payload may have, with a default for every field."
                ) from None

    def offer(self) -> dict[str, Any]:
        """The fields of a member's record that say what it can do."""
        names = self.handlers
        return {
            "methods": {
                n: Method(h.streams, h.at_most_once, h.passive, h.on_actor, h.read_only)
                for n, h in names.items()
                if ":" not in n
            },
            "topics": tuple(n.removeprefix(TOPIC) for n in names if n.startswith(TOPIC)),
            "reducers": tuple(n.removeprefix(REDUCER) for n in names if n.startswith(REDUCER)),
        }

    def _add(self, handler: Handler) -> None:
        if handler.name in self.handlers:
            raise ConfigError(f"{self.role} already has {handler.name!r}. Rename one of the two.")
        self.handlers[handler.name] = handler


async def _delete_actor(ctx: Context) -> bool:
    """Its turn is given, in place of the state, whether there is one."""
    ctx.delete_actor()
    return bool(ctx.actor)


def actor_turns(role: str, take_turn: Callable[[WorkTurn], Awaitable[Rest]]) -> Handler:
    """The queue leases actors to this handler. Their own handlers hold the slots."""

    async def serve(turn: WorkTurn, _: Context) -> Rest:
        return await take_turn(turn)

    return _Turns(TURN + ACTORS + role, serve, passive=True)


class _Turns(Handler):
    """The code of keyed work. The job that runs it is the turn."""

    wants_context = True

    @cached_property
    def bind(self) -> Bind:
        async def run(ctx: Context | None) -> None:
            turn = current_job.get()
            assert isinstance(turn, WorkTurn)
            await turn.run(lambda turn: self.function(turn, ctx))

        return lambda _, ctx: functools.partial(run, ctx)


class _Fold(Handler):
    """A function of two answers, served as a handler of a list of them."""

    wants_context = False

    @cached_property
    def bind(self) -> Bind:
        names = [parameter.name for parameter in self._open_parameters]
        if len(names) != 2:
            raise ConfigError(f"{self.name} must take two answers and return their merge.")
        read = decoder(list[self._needed_hint(names[0])])  # type: ignore[misc]
        if self.threaded:
            return lambda data, _: functools.partial(functools.reduce, self.function, read(data))
        return lambda data, _: functools.partial(self._fold, read(data))

    async def _fold(self, values: list[Any]) -> Any:
        merged = values[0]
        for value in values[1:]:
            merged = await self.function(merged, value)
        return merged


relay = Agent("relay")
"""An agent with no handlers, for a role that exists only to be a hub or a relay."""
