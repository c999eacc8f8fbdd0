"""Finds the role, method and result type that a handler's function stands for."""

import contextlib
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args, get_origin
from weakref import WeakKeyDictionary

from covey.protocol import ConfigError
from covey.protocol.annotations import hints_of, layers_of, name_of, written_hints


class _Omitted(str):
    """Tells an argument that was left out from an empty payload."""


OMITTED: Any = _Omitted()
_UNREAD: Any = object()
_BY_NAME = "Give the role and the method by name instead."


@dataclass
class _Target:
    names: set[tuple[str, str]]
    streams: bool
    result: Any = _UNREAD  # An annotation may name a class that is defined further down.


_targets: WeakKeyDictionary[Callable[..., Any], _Target] = WeakKeyDictionary()


def register(function: Callable[..., Any], role: str, method: str, *, streams: bool) -> None:
    # A callable object may have no hash or weak reference. It is then called only by name.
    with contextlib.suppress(TypeError):
        _targets.setdefault(function, _Target(set(), streams)).names.add((role, method))


def resolve(
    function: Callable[..., Any], second: Any, third: Any, returns: Any
) -> tuple[str, str, Any, Any]:
    """The role, method, payload and result type of a call whose arguments begin with a handler."""
    try:
        target = _targets[function]
    except (KeyError, TypeError):
        raise ConfigError(
            f"{name_of(function)} is not what `@agent.handler` was given. {_BY_NAME}"
        ) from None
    if len(target.names) > 1:
        names = " and ".join(sorted(map(".".join, target.names)))
        raise ConfigError(f"{name_of(function)} serves as {names}. {_BY_NAME}")
    ((role, method),) = target.names
    if second is not OMITTED and third is not None:
        raise ConfigError(f"{method} takes one payload. Put the values in one dataclass.")
    if returns is Any:
        if target.result is _UNREAD:
            target.result = _result_type(function, target.streams)
        returns = target.result
    return role, method, third if second is OMITTED else second, returns


def _result_type(function: Callable[..., Any], streams: bool) -> Any:
    hints, (*_, inner) = hints_of(function), layers_of(function)
    if "return" not in hints and (written := written_hints(inner).get("return")):
        raise ConfigError(
            f"The result of {name_of(function)} cannot be read as {written!r}. Import its names "
            "at the top level of its module, outside `if TYPE_CHECKING`, or give `returns=`."
        )
    hint = hints.get("return", Any)
    origin, arguments = get_origin(hint), get_args(hint) or (Any,)
    if streams:
        return arguments[0]
    return arguments[-1] if origin in (abc.Awaitable, abc.Coroutine) else hint
