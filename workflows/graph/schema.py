"""What a state type declares: its fields, their types and their reducers."""

import dataclasses
import inspect
from collections import abc
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin

import msgspec

from covey.protocol import decode, encode, suggest
from covey.protocol.annotations import hints_of
from covey.protocol.tracebacks import message_of
from covey.protocol.values import attributes_of
from covey.workflows.codec import Codec
from covey.workflows.control import EDIT, START
from covey.workflows.copies import detached, lazy_copy, lazy_fields
from covey.workflows.errors import InvalidGraph, InvalidUpdateError
from covey.workflows.faults import UserCodeGuard
from covey.workflows.graph.hints import field_hints, parameters_of
from covey.workflows.graph.reducers import CONCATENATIONS, appends_lists, merges_dicts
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
# These factories always make the same value, so it need not be drawn once and kept.
_EMPTY = (list, dict, set, tuple, frozenset, str)


class _MessagesCodec(Codec):
    def load(self, data: bytes | bytearray, *, lenient: bool = False) -> Any:
        return [Message(item) for item in super().load(data)]


class StateField:
    def __init__(self, name: str, hint: Any) -> None:
        self.name = name
        self.reducer: Callable[[Any, Any], Any] | None = None
        limits: list[msgspec.Meta] = []
        while get_origin(hint) in (Annotated, Required, NotRequired):
            hint, *notes = get_args(hint)
            if any(note is Any for note in notes):
                raise InvalidGraph(
                    f"The annotation of {name!r} holds a name that is not defined, which may be "
                    "its reducer. Define or import it at module level, outside TYPE_CHECKING."
                )
            limits += [note for note in notes if isinstance(note, msgspec.Meta)]
            self.reducer = next(filter(callable, reversed(notes)), self.reducer)
        self.kind = hint
        self.limited: Any = Annotated[hint, *limits] if limits else None
        self.guard = UserCodeGuard(f"The reducer of {name!r}")
        self.holds_messages = self.reducer is add_messages
        # The type of value to which the reducer only adds, so that a step need store only that.
        self.extends: type | None = None
        origin = get_origin(hint) or hint
        if self.holds_messages or appends_lists(self.reducer):
            self.extends = list
        elif merges_dicts(self.reducer) and _CONCRETE.get(origin, origin) is dict:
            self.extends = dict

        label = "The state" if name == ROOT else f"The field {name!r}"
        self.codec = Codec(label, hint)
        self.update_codec = self.codec
        if self.holds_messages:
            self.codec = self.update_codec = _MessagesCodec(label, list[dict[str, Any]])
        elif self.reducer and self.reducer not in CONCATENATIONS:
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
        return decode(encode(plain)) if self.holds_messages else self.update_codec.convert(plain)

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
            field.name: field.default is field.default_factory is dataclasses.MISSING
            for field in dataclasses.fields(kind)
            if field.init
        }
    if issubclass(kind, msgspec.Struct):
        return {field.name: field.required for field in msgspec.structs.fields(kind)}
    if hasattr(kind, "model_fields"):
        return {name: field.is_required() for name, field in kind.model_fields.items()}
    return None


def _default_factories(kind: Any) -> list[str]:
    """The fields whose defaults are made anew for each instance."""
    if hasattr(kind, "model_fields"):
        fields = kind.model_fields
    else:
        listed: Any = (
            dataclasses.fields if dataclasses.is_dataclass(kind) else msgspec.structs.fields
        )
        fields = {field.name: field for field in listed(kind) if getattr(field, "init", True)}
    factories = {name: field.default_factory for name, field in fields.items()}
    return [name for name, made in factories.items() if callable(made) and made not in _EMPTY]


def _same(one: Any, other: Any) -> bool:
    try:
        return one is other or (type(one) is type(other) and bool(one == other))
    except ValueError:  # Arrays compare item by item.
        return False


class Schema:
    """A TypedDict, dataclass, struct or pydantic model; any other type is a single root value."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        declared = _declared_fields(kind)
        hints = {ROOT: kind} if declared is None else field_hints(kind)
        self.is_root = declared is None
        names = {ROOT: False} if declared is None else declared
        self.fields = {name: StateField(name, hints[name]) for name in names}
        self.required = [name for name, required in names.items() if required]
        self._is_model = not (self.is_root or hasattr(kind, "__required_keys__"))
        self._is_pydantic = self._is_model and hasattr(kind, "__pydantic_validator__")
        self._validates = self._is_pydantic or hasattr(kind, "__post_init__")
        self._limited = {name: f.limited for name, f in self.fields.items() if f.limited}
        self._factories = _default_factories(kind) if self._is_model else []
        self.has_rules = bool(self._validates or self._limited or self._factories)
        self._guard = UserCodeGuard("The state's validator")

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
        """This schema's part of the state, as nodes receive it: a copy that is theirs to change."""
        picked = self.pick(values)
        if self.is_root:
            return lazy_copy(picked)
        if not self._is_model:
            return lazy_fields(picked)
        try:
            return self._build(picked)
        except (TypeError, ValueError) as error:
            raise self._invalid(error) from error

    def _build(self, picked: Values) -> Any:
        # Pydantic bypasses a list subclass's methods, so it needs an eager copy.
        copy = detached if self._is_pydantic else lazy_copy
        own = {name: copy(value) for name, value in picked.items()}
        with self._guard:
            if hasattr(self.kind, "model_validate"):
                return self.kind.model_validate(own, by_name=True)
            return self.kind(**own)

    def _invalid(self, error: Exception) -> InvalidUpdateError:
        name = getattr(self.kind, "__name__", "value")
        return InvalidUpdateError(f"The state is not a valid {name}: {message_of(error)}")

    def check_fields(self, values: Values, names: Collection[str]) -> None:
        """Refuse a value among `names` that breaks its own field's rules, whatever the others."""
        for name in self._limited.keys() & names:
            try:
                msgspec.convert(values[name], self._limited[name])
            except msgspec.ValidationError as error:
                raise self._invalid(ValueError(f"{name!r}: {error}")) from None
        if self._is_pydantic and names:
            try:
                self._build(self.pick(values))
            except ValueError as error:
                problems = error.errors() if hasattr(error, "errors") else ()
                if any(p["loc"] and p["loc"][0] in names for p in problems):
                    raise self._invalid(error) from error

    def validate(self, values: Values, written: Collection[str]) -> Values:
        """Refuse a state that breaks the model's rules. Gives the values that the model sets."""
        if any(name not in values for name in self.required):  # A later node may supply it.
            self.check_fields(values, written)
            return {}
        if self._limited:
            self.check_fields(values, written)
        # A default such as a new id is drawn once, so that every node and every resume sees it.
        unset = [name for name in self._factories if name not in values]
        if not (self._validates or unset):
            return {}
        model = self.view(values)
        tidied = {
            name: getattr(model, name)
            for name in self.fields.keys() & written
            if not (self.fields[name].holds_messages or _same(getattr(model, name), values[name]))
        }
        if tidied:
            # Each view validates again, so a validator that is not idempotent keeps its input.
            try:
                again = self._build(self.pick(values | tidied))
                tidied = {k: v for k, v in tidied.items() if _same(getattr(again, k), v)}
            except (TypeError, ValueError):
                tidied = {}
        return tidied | {name: getattr(model, name) for name in unset}


def convert_update(fields: Mapping[str, StateField], plain: Any) -> Any:
    """An update that came as JSON, with its values as the fields declare them."""
    if ROOT in fields:
        return fields[ROOT].convert(plain)
    if not isinstance(plain, dict):
        return plain
    return {key: fields[key].convert(v) if key in fields else v for key, v in plain.items()}


def _writer(node: str) -> str:
    return "The input" if node in (START, EDIT) else f"Node {node!r}"


def to_update(given: Any, fields: Mapping[str, StateField], node: str) -> Values:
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
    # The writer may go on to change what it gave, so the run takes a copy.
    update = {key: detached(value) for key, value in update.items()}
    for key in update:
        if (field := fields.get(key)) is None:
            raise InvalidUpdateError(
                f"{_writer(node)} gave {key!r}, which the state lacks. {suggest(str(key), fields)}"
            )
        if field.holds_messages:
            # Ids are drawn once, so that streams, routers and checkpoints all see the same ones.
            update[key] = to_messages(update[key])
    return update
