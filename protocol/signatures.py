"""What a handler's annotations say, in a form that another process can read."""

import sys
import types
from functools import lru_cache, reduce
from pathlib import PurePath
from typing import (
    Annotated,
    Any,
    Literal,
    NewType,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
)

import msgspec
from msgspec import Struct

_ANY, _LITERAL, _UNION, _NONE, _REST = "Any", "Literal", "Union", "None", "..."


class TypeShape(Struct, frozen=True, omit_defaults=True):
    """A type, by the name "module:Class", with its bases and its parameters."""

    name: str
    bases: "tuple[TypeShape, ...]" = ()
    parameters: "tuple[TypeShape, ...]" = ()
    values: tuple[Any, ...] = ()  # of a Literal


class Signature(Struct, frozen=True):
    """A handler that takes no payload has no `takes`. `fields` are its payload's required ones."""

    doc: str
    takes: TypeShape | None
    fields: dict[str, TypeShape]
    returns: TypeShape
    takes_schema: dict[str, Any] | None
    returns_schema: dict[str, Any]


def json_schema(kind: Any) -> dict[str, Any]:
    """The JSON Schema of a payload's type. What cannot be described is left open."""
    foreign: dict[str, Any] = {}

    def describe_foreign(other: Any) -> dict[str, Any]:
        if isinstance(other, type) and issubclass(other, PurePath):
            return {"type": "string"}
        found = other.model_json_schema() if hasattr(other, "model_json_schema") else {}
        foreign.update(found.pop("$defs", {}))
        return found or {"title": other.__name__}

    try:
        schema = msgspec.json.schema(kind, schema_hook=describe_foreign)
    except (TypeError, NameError):
        return {}
    definitions = {**foreign, **schema.pop("$defs", {})}
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        schema |= definitions[name]
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema


def holding(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """The schema of an object with one field, for the places where only an object will do."""
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    shared = {key: value for key, value in schema.items() if key == "$defs"}
    return {"type": "object", "properties": {name: inner}, "required": [name], **shared}


def shape_of(kind: Any) -> TypeShape:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Annotated, Required, NotRequired):
        return shape_of(parts[0])
    if origin is Literal:
        return TypeShape(_LITERAL, values=parts)
    if origin and origin is not kind:
        outer = TypeShape(_UNION) if origin in (Union, types.UnionType) else shape_of(origin)
        return TypeShape(outer.name, outer.bases, tuple(map(shape_of, parts)))
    if kind is ... or kind in (None, types.NoneType):
        return TypeShape(_REST if kind is ... else _NONE)
    if isinstance(kind, NewType):
        return TypeShape(f"{kind.__module__}:{kind.__name__}", (shape_of(kind.__supertype__),))
    if kind is Any or not isinstance(kind, type):
        return TypeShape(_ANY)
    bases = tuple(shape_of(base) for base in kind.__bases__ if base is not object)
    return TypeShape(f"{kind.__module__}:{kind.__qualname__}", bases)


class StandIn:
    """The base of placeholder classes, which represent types that this process has not imported."""


def type_of(shape: TypeShape) -> Any:
    """The type itself if it is imported here, and else a stand-in. It never imports anything."""
    parts = tuple(map(type_of, shape.parameters))
    if shape.name == _UNION:
        return Union[parts]  # noqa: UP007
    if shape.name == _LITERAL:
        return Literal[shape.values]
    if ":" not in shape.name:
        return {_NONE: types.NoneType, _REST: ...}.get(shape.name, Any)
    module, _, path = shape.name.partition(":")
    try:
        kind: Any = reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        kind = _stand_in(shape.name, tuple(map(type_of, shape.bases)))
    return types.GenericAlias(kind, parts) if parts else kind


@lru_cache(maxsize=10_000)
def _stand_in(name: str, bases: tuple[Any, ...]) -> type:
    module, _, path = name.partition(":")
    attributes = {"__module__": module, "__qualname__": path}
    try:
        ordered = bases if any(issubclass(base, StandIn) for base in bases) else (*bases, StandIn)
        return types.new_class(
            path.rpartition(".")[2], ordered, exec_body=lambda body: body.update(attributes)
        )
    except TypeError:  # some bases, such as Generic and bool, cannot be derived from like this
        return _stand_in(name, bases[:-1])
