"""What the planner can use: local functions, and the handlers of a fleet."""

import inspect
import math
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any

from covey.protocol import ConfigError
from covey.protocol.signatures import Signature, type_of


def name_of(kind: Any) -> str:
    """A type's name as it is written, without its module."""
    if parts := typing.get_args(kind):
        return f"{name_of(typing.get_origin(kind))}[{', '.join(map(name_of, parts))}]"
    return getattr(kind, "__name__", None) or repr(kind)


@dataclass(frozen=True)
class RoleHandler:
    role: str
    method: str
    by_fields: bool  # whether the inputs are the payload's fields, rather than the payload


@dataclass(frozen=True)
class Tool:
    """Something that the planner can run. `Tool.of` makes one from a function.

    Attributes:
        name: A name that no other tool of the planner has.
        takes: The type of each parameter.
        gives: The type of the result.
        cost: What one use costs.
        work: The function, or the handler of a role.

    Raises:
        ConfigError: The cost is negative or not finite, a type is missing, or two parameters have
            the same type.
    """

    name: str
    takes: Mapping[str, Any]
    gives: Any
    cost: float
    work: Callable[..., Any] | RoleHandler

    def __post_init__(self) -> None:
        if not 0 <= self.cost < math.inf:
            raise ConfigError(f"The cost of {self.name} is {self.cost}. Give 0 or more.")
        if problem := _problem(self.takes, self.gives):
            raise ConfigError(f"{self.name} cannot be planned with. {problem}")

    @classmethod
    def of(cls, function: Callable[..., Any], *, cost: float = 1, name: str = "") -> "Tool":
        """Make a tool from an annotated function.

        Args:
            function: Its parameters that have no default are the tool's inputs.
            cost: What one use costs.
            name: The tool's name. The default is the function's.

        Raises:
            ConfigError: The cost or the annotations are not valid for a `Tool`.
        """
        hints = typing.get_type_hints(function)
        takes = {
            parameter.name: hints.get(parameter.name, Any)
            for parameter in inspect.signature(function).parameters.values()
            if parameter.default is parameter.empty
        }
        return cls(name or function.__name__, takes, hints.get("return", Any), cost, function)


def _problem(takes: Mapping[str, Any], gives: Any) -> str:
    kinds = list(takes.values())
    if Any in kinds or gives in (Any, NoneType):
        return "Annotate each parameter and the result, since types are what joins tools."
    if len(set(kinds)) < len(kinds):
        return "Two inputs have one type, and so would get one value. Tell them apart with NewType."
    return ""


def tools_of(role: str, method: str, signature: Signature, cost: float) -> Iterator[Tool]:
    """A handler takes its payload whole, or, if each field has a type of its own, in pieces."""
    name, gives = f"{role}.{method}", type_of(signature.returns)
    whole = {"payload": type_of(signature.takes)} if signature.takes else {}
    if not _problem(whole, gives):
        yield Tool(name, whole, gives, cost, RoleHandler(role, method, by_fields=False))
    fields = {field: type_of(shape) for field, shape in signature.fields.items()}
    distinctive = all(getattr(kind, "__module__", "") != "builtins" for kind in fields.values())
    if len(fields) > 1 and distinctive and not _problem(fields, gives):
        yield Tool(name, fields, gives, cost, RoleHandler(role, method, by_fields=True))
