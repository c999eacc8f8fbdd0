"""A LangGraph program's values as MessagePack, so that loading them runs no code that they choose.

LangGraph's serializer either imports and calls whatever the data names, or turns the program's own
classes into dicts. Here an object is stored as its attributes, which are put back on a class that
the process has already loaded, without calling its constructor or its validators.
"""

import dataclasses
import sys
from collections import deque
from contextlib import suppress
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

import ormsgpack
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send
from pydantic import BaseModel

from covey.workflows.errors import InvalidValue

_TYPE = "covey"
_LEAF, _COLLECTION, _SEND, _MODEL, _DATACLASS, _NAMED_TUPLE, _ENUM = range(7)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_OPTIONS = (
    ormsgpack.OPT_NON_STR_KEYS
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
    | ormsgpack.OPT_REPLACE_SURROGATES
)
# Dates, paths, arrays and the like are left to LangGraph, which holds them to a fixed list.
_leaves = JsonPlusSerializer(
    allowed_msgpack_modules=[
        ("pydantic.types", "SecretStr"),
        ("pydantic.types", "SecretBytes"),
        ("langgraph.store.base", "SearchItem"),
    ]
)
# A class that was defined inside a function can be found only here.
_written: WeakValueDictionary[str, type] = WeakValueDictionary()


class SafeSerializer:
    """Implements LangGraph's `SerializerProtocol`."""

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        return _TYPE, _pack(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] != _TYPE:
            raise InvalidValue(
                f"This was stored by another serializer, as {data[0]!r:.40}. Pass that as `serde`."
            )
        problems: list[InvalidValue] = []
        try:
            return _unpack(data[1], problems)
        except ValueError:
            if problems:  # ormsgpack replaces the error of its hook with one that says nothing.
                raise problems[0] from None
            raise


def _pack(value: Any) -> bytes:
    return ormsgpack.packb(value, default=_take_apart, option=_OPTIONS)


def _unpack(data: bytes, problems: list[InvalidValue]) -> Any:
    def hook(code: int, data: bytes) -> Any:
        try:
            return _put_together(code, *_unpack(data, problems))
        except InvalidValue as error:
            problems.append(error)
            raise

    return ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)


def _name(value: Any) -> str:
    kind = type(value)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _written.get(name) is not kind:
        _written[name] = kind
    return name


def _storable(attributes: dict[str, Any]) -> dict[str, Any]:
    """What an object keeps beside its fields may be a lock or a client, which is left out."""
    kept = {}
    for name, value in attributes.items():
        with suppress(TypeError):
            _pack(value)
            kept[name] = value
    return kept


def _take_apart(value: Any) -> ormsgpack.Ext:
    kind = type(value)
    parts: list[Any]
    if isinstance(value, BaseModel):
        declared, held = kind.__pydantic_fields__, vars(value)
        fields = {k: held[k] for k, field in declared.items() if k in held and not field.exclude}
        private = value.__pydantic_private__ and _storable(value.__pydantic_private__)
        given = sorted(value.model_fields_set)
        code, parts = _MODEL, [_name(value), fields, given, value.__pydantic_extra__, private]
    elif _COLLECTIONS.get(kind.__name__) is kind:
        code, parts = _COLLECTION, [kind.__name__, list(value), getattr(value, "maxlen", None)]
    elif isinstance(value, Send):
        code, parts = _SEND, [value.node, value.arg, value.timeout]
    elif isinstance(value, Enum):
        code, parts = _ENUM, [_name(value), value.value]
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        others = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in fields}
        code, parts = _DATACLASS, [_name(value), fields | _storable(others)]
    # A transcript needs more of a checkpointer than storing it, and LangGraph's error says so.
    elif _is_named_tuple(kind) and kind.__name__ != "_TranscriptWrite":
        code, parts = _NAMED_TUPLE, [_name(value), list(value)]
    else:
        code, parts = _LEAF, list(_leaves.dumps_typed(value))
    return ormsgpack.Ext(code, _pack(parts))


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _find(name: str) -> Any:
    """Nothing is imported, and no module's `__getattr__` is asked."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("[")[0].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found := _written.get(name, found), type):
        raise InvalidValue(
            f"The stored value is a {name!r:.200}, which is no class that this process has loaded. "
            "Import it first, or keep the old name as an alias if it has moved."
        )
    return found


def _put_together(code: int, first: Any, *rest: Any) -> Any:
    if code == _LEAF and first != "json":
        return _leaves.loads_typed((first, *rest))
    if code == _COLLECTION:
        return deque(*rest) if first == "deque" else _COLLECTIONS[first](rest[0])
    if code == _SEND:
        return Send(first, rest[0], timeout=rest[1])
    kind = _find(first)
    if code == _MODEL and issubclass(kind, BaseModel):
        return _model(kind, *rest)
    if code == _DATACLASS and dataclasses.is_dataclass(kind):
        return _dataclass(kind, *rest)
    if code == _NAMED_TUPLE and _is_named_tuple(kind):
        return tuple.__new__(kind, *rest)
    if code == _ENUM and issubclass(kind, Enum):
        return kind(*rest)
    raise InvalidValue(f"{first!r:.200} is not the kind of class that was stored. Restore it.")


def _model(kind: Any, fields: Any, given: Any, extra: Any, private: Any) -> Any:
    value = object.__new__(kind)
    for name, field in kind.__pydantic_fields__.items():
        if name not in fields and not field.is_required():
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    if declared := kind.__private_attributes__:
        private = private or {}
        for name in declared.keys() - private.keys():
            made = declared[name].default_factory
            private[name] = made() if made else declared[name].get_default()
    object.__setattr__(value, "__dict__", fields)
    object.__setattr__(value, "__pydantic_fields_set__", set(given))
    if not kind.__pydantic_root_model__:
        object.__setattr__(value, "__pydantic_extra__", extra)
        object.__setattr__(value, "__pydantic_private__", private)
    return value


def _dataclass(kind: Any, attributes: dict[str, Any]) -> Any:
    value = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name in attributes:
            object.__setattr__(value, field.name, attributes.pop(field.name))
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
    getattr(value, "__dict__", {}).update(attributes)
    return value
