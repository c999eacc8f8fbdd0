"""A state's annotations. A name that is missing at run time is Any, so the reducer is kept."""

import ast
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, ForwardRef, get_type_hints

from covey.protocol.annotations import written_hints

# Reading these as Any would drop the reducer inside them.
_WRAPPERS = {name: getattr(typing, name) for name in ("Annotated", "NotRequired", "Required")}


def unbound(function: Any) -> Any:
    """What a partial calls."""
    while isinstance(function, partial):
        function = function.func
    return function


def field_hints(kind: type) -> dict[str, Any]:
    try:
        return get_type_hints(kind, include_extras=True)
    except NameError:
        return {
            name: _resolve(hint, {**vars(base), **_module_scope(base.__module__)})
            for base in reversed(kind.__mro__)
            for name, hint in written_hints(base).items()
        }


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-ins have no signature
        return []


def _module_scope(name: str) -> dict[str, Any]:
    return getattr(sys.modules.get(name), "__dict__", {})


def _resolve(hint: Any, scope: dict[str, Any]) -> Any:
    if isinstance(hint, ForwardRef):
        scope = _module_scope(hint.__forward_module__ or "") or scope
        hint = hint.__forward_arg__
    missing: dict[str, Any] = {}
    while True:
        try:
            if missing and isinstance(hint, str):
                hint = ast.unparse(_Shortener(missing).visit(ast.parse(hint, mode="eval")))
            holder = SimpleNamespace(__annotations__={"hint": hint})
            return get_type_hints(holder, scope, missing, include_extras=True)["hint"]
        except NameError as error:
            if not error.name or error.name in missing:
                return Any
            missing[error.name] = _WRAPPERS.get(error.name, Any)
        except (TypeError, AttributeError, SyntaxError):
            if "Annotated" in str(hint) and not missing.keys() - _WRAPPERS.keys():
                raise
            return Any


class _Shortener(ast.NodeTransformer):
    """Cuts `Missing[int]`, `missing.Thing` and `missing(1)` down to the name that is missing."""

    def __init__(self, missing: Mapping[str, Any]) -> None:
        self._missing = missing

    def visit(self, node: ast.AST) -> Any:
        node = self.generic_visit(node)
        inner = getattr(node, "func", None) or getattr(node, "value", None)
        is_missing = isinstance(inner, ast.Name) and self._missing.get(inner.id) is Any
        return inner if is_missing else node
