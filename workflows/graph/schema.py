"""What a state type declares: its fields, their types and their reducers."""

import dataclasses
import inspect
import operator
from collections import abc
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints

import msgspec

from covey.protocol import suggest
from covey.workflows.codec import Codec, attributes_of
from covey.workflows.control import EDIT, START
from covey.workflows.errors import InvalidGraph, InvalidUpdateError
from covey.workflows.messages import Message, add_messages, to_messages

# The one field of a state that is a single value.
ROOT = "__root__"

Values = dict[str, Any]

_CONCRETE: dict[Any, type] = {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: set,
    abc.MutableSet: set,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}
_CONCATENATIONS = (operator.add, operator.iadd, operator.concat, operator.iconcat)
_LIST_EXTENDERS = (*_CONCATENATIONS, lambda a, b: a + b, lambda a, b: [*a, *b])
_DICT_EXTENDERS = (operator.or_, operator.ior, lambda a, b: a | b, lambda a, b: {**a, **b})


def _is_among(reducer: Any, known: tuple[Any, ...]) -> bool:
    """Whether it is one of `known`, or compiles to the same instructions and so does the same."""

    def identity(function: Any) -> Any:
        if type(function) is not FunctionType:
            return function
        return function.__code__.co_argcount, function.__code__.co_code

    return identity(reducer) in map(identity, known)


def hints_of(thing: Any) -> dict[str, Any]:
    """A function's annotations, leaving out those that cannot be resolved."""
    while isinstance(thing, partial):
        thing = thing.func
    function = thing if inspect.isroutine(thing) else type(thing).__call__
    try:
        return get_type_hints(function, include_extras=True)
    except (NameError, TypeError):
        written = getattr(function, "__annotations__", {})
        return {name: hint for name, hint in written.items() if not isinstance(hint, str)}


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-ins have no signature
        return []


class _MessagesCodec(Codec):
    def load(self, data: bytes | bytearray) -> Any:
        return [Message(item) for item in super().load(data)]


class Field:
    def __init__(self, name: str, hint: Any) -> None:
        self.name = name
        self.reducer: Callable[[Any, Any], Any] | None = None
        while get_origin(hint) in (Annotated, Required, NotRequired):
            hint, *notes = get_args(hint)
            self.reducer = next(filter(callable, reversed(notes)), self.reducer)
        self.kind = hint
        self.holds_messages = self.reducer is add_messages
        # The type of value to which the reducer only adds, so that a step need store only that.
        self.extends: type | None = None
        origin = get_origin(hint) or hint
        if self.holds_messages or _is_among(self.reducer, _LIST_EXTENDERS):
            self.extends = list
        elif _is_among(self.reducer, _DICT_EXTENDERS) and _CONCRETE.get(origin, origin) is dict:
            self.extends = dict

        label = "The state" if name == ROOT else f"The field {name!r}"
        self.codec = Codec(label, hint)
        self.update_codec = self.codec
        if self.holds_messages:
            self.codec = self.update_codec = _MessagesCodec(label, list[dict[str, Any]])
        elif self.reducer and self.reducer not in _CONCATENATIONS:
            self.update_codec = Codec(label, *self._update_kinds(self.reducer))

    def _update_kinds(self, reducer: Callable[..., Any]) -> list[Any]:
        """A reducer may take something other than the field's type: one item, for example."""
        parameters = parameters_of(reducer)
        if len(parameters) == 1 and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            raise InvalidGraph(f"The reducer of {self.name!r} must take (current, update).")
        declared = [hints_of(reducer).get(parameter.name) for parameter in parameters[1:2]]
        kinds = [self.kind, *declared, *get_args(self.kind)[:1], Any]
        return [kind for kind in kinds if kind is not None]

    def convert(self, plain: Any) -> Any:
        """An update to this field, from plain JSON values."""
        return plain if self.holds_messages else self.update_codec.convert(plain)

    def empty(self) -> Values:
        """A reduced field starts from its type's empty value, if there is one."""
        if self.reducer is None:
            return {}
        kind = list if self.holds_messages else get_origin(self.kind) or self.kind
        try:
            return {self.name: _CONCRETE.get(kind, kind)()}
        except (TypeError, ValueError):
            return {}


def _declared_fields(kind: Any) -> dict[str, bool] | None:
    """Each field's name, and whether the type cannot be built without it."""
    if not isinstance(kind, type):
        return None
    if hasattr(kind, "__required_keys__"):
        return dict.fromkeys(kind.__annotations__, False)
    if dataclasses.is_dataclass(kind):
        return {
            field.name: field.default is field.default_factory
            for field in dataclasses.fields(kind)
            if field.init
        }
    if issubclass(kind, msgspec.Struct):
        return {field.name: field.required for field in msgspec.structs.fields(kind)}
    if hasattr(kind, "model_fields"):
        return {name: field.is_required() for name, field in kind.model_fields.items()}
    return None


class Schema:
    """A TypedDict, dataclass, struct or pydantic model; any other type is a single root value."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        try:
            declared = _declared_fields(kind)
            hints = {ROOT: kind} if declared is None else get_type_hints(kind, include_extras=True)
        except NameError as error:
            raise InvalidGraph(
                f"The annotations of {kind.__name__} cannot be resolved: {error}. "
                "Define the types it names at module level."
            ) from None
        self.is_root = declared is None
        names = {ROOT: False} if declared is None else declared
        self.fields = {name: Field(name, hints[name]) for name in names}
        self.required = [name for name, required in names.items() if required]
        self._is_dict = hasattr(kind, "__required_keys__")

    @staticmethod
    def has_fields(kind: Any) -> bool:
        return _declared_fields(kind) is not None

    def convert(self, plain: Any) -> Any:
        return convert_update(self.fields, plain)

    def receive(self, given: Any) -> Any:
        """A run's input, as an update."""
        return given

    def select(self, values: Values) -> Any:
        """The input that it takes from the state of an outer graph."""
        return self.pick(values)

    def pick(self, values: Values) -> Any:
        """This schema's part of the state, as callers receive it."""
        if self.is_root:
            return values.get(ROOT)
        return {name: values[name] for name in self.fields if name in values}

    def view(self, values: Values) -> Any:
        """This schema's part of the state, as nodes receive it."""
        picked = self.pick(values)
        if self._is_dict or self.is_root:
            return picked
        try:
            if hasattr(self.kind, "model_validate"):
                return self.kind.model_validate(picked, by_name=True)
            return self.kind(**picked)
        except (TypeError, ValueError) as error:
            raise InvalidUpdateError(
                f"The state is not a valid {self.kind.__name__}: {error}"
            ) from error


def convert_update(fields: Mapping[str, Field], plain: Any) -> Any:
    """An update that came as JSON, with its values as the fields declare them."""
    if ROOT in fields:
        return fields[ROOT].convert(plain)
    if not isinstance(plain, dict):
        return plain
    return {key: fields[key].convert(v) if key in fields else v for key, v in plain.items()}


def _writer(node: str) -> str:
    return "The input" if node in (START, EDIT) else f"Node {node!r}"


def to_update(given: Any, fields: Mapping[str, Field], node: str) -> Values:
    """An input or a node's result, as writes to known fields."""
    if ROOT in fields:
        update = {ROOT: given}
    elif isinstance(given, dict):
        update = given
    elif (attributes := attributes_of(given)) is None:
        raise InvalidUpdateError(
            f"{_writer(node)} gave {given!r:.80}. Use a dict of the fields to update, or a Command."
        )
    else:
        # A pydantic field that was left at None says nothing about the state.
        explicit = getattr(given, "model_fields_set", attributes)
        update = {key: v for key, v in attributes.items() if v is not None or key in explicit}
    for key in update:
        if (field := fields.get(key)) is None:
            raise InvalidUpdateError(
                f"{_writer(node)} gave {key!r}, which the state lacks. {suggest(str(key), fields)}"
            )
        if field.holds_messages:
            # Ids are drawn once, so that streams, routers and checkpoints all see the same ones.
            update = {**update, key: to_messages(update[key])}
    return update
