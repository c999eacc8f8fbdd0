"""The user's functions, inspected once so that calling them is cheap."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Protocol, get_args, get_origin, runtime_checkable

from covey.protocol.annotations import hints_of
from covey.workflows.control import Command, NodeError, RetryPolicy
from covey.workflows.errors import InvalidGraph
from covey.workflows.faults import UserCodeGuard
from covey.workflows.graph.hints import parameters_of, unbound
from covey.workflows.graph.schema import Schema

Retry = RetryPolicy | Sequence[RetryPolicy] | None
Timeout = float | timedelta | None

EXTRAS = ("config", "writer", "runtime", "error")

# These decide what a node is given and where it leads, even if imported under TYPE_CHECKING.
_KNOWN = {"Command": Command, "NodeError": NodeError}


def name_of(function: Any) -> str:
    name = getattr(function, "name", None) or getattr(function, "__name__", type(function).__name__)
    return str(name)


@runtime_checkable
class Runnable(Protocol):
    """Such as a LangChain chain."""

    async def ainvoke(self, input: Any, config: Any = None) -> Any: ...


def _langgraphs_part(runnable: Any) -> type | None:
    """LangGraph's own runnables need its runtime, even inside a chain or behind a fallback."""
    if any(kind.__module__.startswith("langgraph.") for kind in type(runnable).__mro__):
        return type(runnable)
    held = getattr(runnable, "__dict__", {})
    parts = [held.get(name) for name in ("bound", "runnable", "first", "last")]
    parts += [part for name in ("middle", "fallbacks") for part in held.get(name) or ()]
    parts += held.get("steps__", {}).values()
    return next(filter(None, (_langgraphs_part(p) for p in parts if isinstance(p, Runnable))), None)


def as_function(runnable: Runnable) -> Callable[..., Any]:
    if kind := _langgraphs_part(runnable):
        raise InvalidGraph(
            f"LangGraph's {kind.__name__} runs only inside LangGraph. Build this graph with "
            "LangGraph, and serve it with `covey.workflows.langgraph.host`."
        )

    async def node(state: Any, config: Any) -> Any:
        return await runnable.ainvoke(state, config)

    return node


class NodeSignature:
    """What a function takes and gives."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InvalidGraph(f"{function!r:.80} is not callable. Give a function.")
        called = unbound(function)
        self.is_async = any(map(inspect.iscoroutinefunction, (called, type(called).__call__)))
        hints, parameters = hints_of(function, _KNOWN), parameters_of(function)
        self.returns = hints.get("return", Any)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        # What a partial has bound is not filled again.
        bound = function.keywords if isinstance(function, partial) else ()
        named = [p for p in named if p.name not in bound or p.name not in EXTRAS]
        self.types = {parameter.name: hints.get(parameter.name, Any) for parameter in named}
        self.optional = {p.name for p in named if p.default is not p.empty}


class Action:
    """A function with its retries and time limit. Its first parameter is for the state."""

    __slots__ = (
        "extras",
        "function",
        "guard",
        "in_place",
        "is_async",
        "name",
        "retries",
        "signature",
        "timeout",
    )

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        retry: Retry = None,
        timeout: Timeout = None,
        signature: NodeSignature | None = None,
    ) -> None:
        self.name, self.function = name, function
        self.guard = UserCodeGuard(repr(name))
        self.signature = signature or NodeSignature(function)
        self.is_async = self.signature.is_async
        self.retries = (retry,) if isinstance(retry, RetryPolicy) else tuple(retry or ())
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if self.timeout is not None and not self.timeout > 0:
            raise InvalidGraph(f"The timeout of {name!r} is {timeout}. Use more than 0 seconds.")
        # If this is set, the function is called directly, with no move to a thread or a loop.
        self.in_place: bool = getattr(function, "in_place", False)
        # Further parameters are filled by name, and an error's also by its annotation.
        self.extras = {
            parameter: "error" if kind is NodeError else parameter
            for parameter, kind in list(self.signature.types.items())[1:]
            if parameter in EXTRAS or kind is NodeError
        }

    @property
    def takes(self) -> Any:
        return next(iter(self.signature.types.values()), Any)

    @property
    def returns(self) -> Any:
        return self.signature.returns

    def retry_delay(self, error: Exception, attempt: int) -> float | None:
        """Seconds to wait before the next attempt, or None if there is to be none."""
        with self.guard:
            policy = next((policy for policy in self.retries if policy.covers(error)), None)
        return policy.delay(attempt) if policy and attempt < policy.max_attempts else None


def named_destinations(hint: Any) -> list[str] | None:
    """The names in `Literal[...]` or `Command[Literal[...]]`, wherever `hint` holds them."""
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    found = [name for part in get_args(hint) for name in named_destinations(part) or ()]
    return found or None


def commanded_destinations(hint: Any) -> list[str]:
    if get_origin(hint) is Command:
        return named_destinations(hint) or []
    return [name for part in get_args(hint) for name in commanded_destinations(part)]


@dataclass(frozen=True)
class Branch:
    """A conditional edge. `ends` maps what the router returns to nodes, where that is declared."""

    router: Action
    schema: Schema
    ends: Mapping[Hashable, str] | None


@dataclass(frozen=True)
class Join:
    """Fires `target` once every one of `sources` has run."""

    sources: frozenset[str]
    target: str

    @property
    def name(self) -> str:
        return f"{'+'.join(sorted(self.sources))} -> {self.target}"


@dataclass(slots=True)
class GraphNode:
    name: str
    action: Action
    schema: Schema
    deferred: bool = False
    destinations: Sequence[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    announces: bool = True  # whether its update is streamed
    edges: list[str] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    error_edge: str | None = None
