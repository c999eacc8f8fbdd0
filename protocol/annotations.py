"""What a function or class declares, through partials, decorators and `TYPE_CHECKING`."""

import contextlib
import inspect
import sys
import typing
from collections import abc
from collections.abc import Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

# Linters move these imports under TYPE_CHECKING, and there is no doubt about what they mean.
_WELL_KNOWN = {
    name: getattr(m, name) for m in (typing, abc) for name in m.__all__ if name in vars(m)
}


def layers_of(function: Any) -> Iterator[Any]:
    """A callable, and then each one that it stands for, down to the function that was written."""
    while True:
        yield function
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = inspect.unwrap(function, stop=lambda inner, f=function: inner is not f)  # type: ignore[misc]
        elif inspect.isfunction(type(function).__call__) and not isinstance(function, type):
            function = type(function).__call__
        else:
            return


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def written_hints(thing: Any) -> dict[str, Any]:
    """The annotations of one function or class, as they were written."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        return get_annotations(thing, format=Format.FORWARDREF)
    return inspect.get_annotations(thing)


def hints_of(thing: Any, known: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The annotations of a callable, or a class's fields, less those that cannot be resolved.

    `known` holds names to fall back on.
    """
    *_, inner = layers_of(thing)
    with contextlib.suppress(NameError, TypeError, AttributeError):
        return typing.get_type_hints(inner, include_extras=True)
    hints: dict[str, Any] = {}
    for owner in reversed(inner.__mro__) if isinstance(inner, type) else [inner]:
        module = getattr(inspect.getmodule(owner), "__dict__", {})
        names = {**_WELL_KNOWN, **(known or {}), **getattr(owner, "__globals__", module)}
        for name, hint in written_hints(owner).items():
            with contextlib.suppress(NameError, TypeError, AttributeError):
                one = SimpleNamespace(__annotations__={name: hint})
                hints |= typing.get_type_hints(one, names, include_extras=True)
    return hints
