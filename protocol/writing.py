"""The JSON form of the values that msgspec does not know."""

import sys
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from covey.protocol.arrays import buffer_of, is_array_type, marked_array, plain_array
from covey.protocol.losses import Loss, first_loss, first_private_loss
from covey.protocol.marks import hide_surrogates
from covey.protocol.reading import loader
from covey.protocol.values import SEQUENCES, SETS, attributes_of, is_pydantic, parts_in

# The parts of a pydantic schema whose values come back as they were written.
_FAITHFUL = frozenset(
    {"model", "model-fields", "model-field", "default", "nullable", "definitions", "definition-ref"}
    | {"list", "dict", "str", "int", "float", "bool", "none", "literal", "computed-field"}
)
_REPLACEMENT = "\ufffd".encode()


class Unfaithful(TypeError):
    """A value would not arrive as it was sent."""


def simpler(value: Any) -> Any:
    """The value as one that msgspec knows."""
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    if is_scalar and value.dtype.kind in "biuf" and type(value.item()) in (bool, int, float):
        return value.item()
    if hasattr(value, "get_secret_value"):
        raise Unfaithful(f"a {type(value).__name__} never leaves its process")
    if value is None or isinstance(value, tuple | frozenset):  # As values, msgspec writes them.
        raise TypeError(f"a dict's key is a {type(value).__name__}, but JSON's keys are text")
    hint = " (is an `await` missing?)" if isinstance(value, Awaitable) else ""
    raise TypeError(f"{type(value).__name__} has no JSON form{hint}")


def dump_foreign(value: Any) -> Any:
    if is_pydantic(type(value)):
        return Raw(_dump_model(value))
    return plain_array(value) if is_array_type(type(value)) else simpler(value)


def dump_whole(value: Any) -> Any:
    """Like `dump_foreign`, but it refuses to leave a private attribute behind."""
    kind: Any = type(value)
    if not is_pydantic(kind):
        return marked_array(value, buffer_of(value)) if is_array_type(kind) else simpler(value)
    data = _dump_model(value)
    if _traits(kind).may_hide:
        _check_private(value, data)
    return Raw(data)


def _with_private(value: Any) -> list[Any]:
    return [part for part in parts_in(value) if hasattr(part, "__pydantic_private__")]


def _check_private(value: Any, data: bytes) -> None:
    models = _with_private(value)
    if not any(model.__pydantic_private__ for model in models):
        return
    back, again = (_with_private(loader(type(value))(data)) for _ in range(2))
    if len(back) != len(models):  # Some are in fields typed `Any`, so each is read by itself.
        back, again = ([loader(type(m))(_dump_model(m)) for m in models] for _ in range(2))
    if lost := next(filter(None, map(first_private_loss, models, back, again)), None):
        raise Unfaithful(f"{lost} is set, but a private attribute never leaves its process")


class _Traits(NamedTuple):
    faithful: bool  # It is sure to come back as it was, unless it holds a subclass of `nested`.
    nested: tuple[type, ...]
    holds_json: bool  # It has a `Json[...]` field.
    may_hide: bool  # It may hold private attributes.


@lru_cache(maxsize=1024)
def _traits(kind: Any) -> _Traits:
    found, classes, stack = set(), set(), [kind.__pydantic_core_schema__]
    while stack:
        if isinstance(item := stack.pop(), list | tuple):
            stack += item
        elif isinstance(item, dict):
            if isinstance(item.get("type"), str):
                found.add(item["type"])
                if item["type"] == "model":
                    classes.add(item["cls"])
                found.update(
                    key for key in item if key.startswith("serialization_ex") and item[key]
                )
                if item.get("post_init") or item.get("custom_init"):
                    found.add("function")
                if item.get("config", {}).get("extra_fields_behavior") == "allow":
                    found.add("any")
                item = {
                    key: part for key, part in item.items() if key not in ("default", "metadata")
                }
            stack += item.values()
    if "definition-ref" not in found:  # Otherwise it may hold others of its own class.
        classes.discard(kind)
    return _Traits(
        found <= _FAITHFUL, tuple(classes), "json" in found, bool(found & {"function", "any"})
    )


def _plain(value: Any) -> Any:
    """What a field that is typed `Any` makes of a value, if nothing is hidden or left out."""
    if hasattr(value, "get_secret_value"):
        raise Unfaithful("a secret has no plain form")
    if is_pydantic(type(value)):
        return msgspec.json.decode(_dump_model(value))
    if (attributes := attributes_of(value)) is not None:
        value = attributes
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(part) for key, part in value.items()}
    if isinstance(value, SEQUENCES + SETS):
        return list(map(_plain, value))
    return sys.modules["pydantic_core"].to_jsonable_python(value, fallback=simpler)


def _is_cut_down(loss: Loss) -> bool:
    _, was, becomes = loss
    is_subclass = type(was) is not type(becomes) and isinstance(was, type(becomes))
    return is_subclass and bool(attributes_of(was))


def _is_among(data: bytes) -> Callable[[Any], bool]:
    """A test of whether some object in `data` has all the keys of a record."""
    parts = parts_in(msgspec.json.decode(data))
    shapes = {frozenset(part) for part in parts if type(part) is dict}
    return lambda record: type(plain := _plain(record)) is dict and frozenset(plain) in shapes


def _dump_model(value: Any) -> bytes:
    kind: Any = type(value)
    faithful, nested, holds_json, _ = _traits(kind)
    if nested and any(map(type.__subclasses__, nested)):
        faithful = False
    write: Callable[..., bytes] = value.__pydantic_serializer__.to_json
    if faithful:
        data = write(value, by_alias=True)
    else:
        data = write(value, by_alias=True, round_trip=holds_json, fallback=simpler)
    # Pydantic refuses a surrogate in a value, but in a key it writes U+FFFD.
    if _REPLACEMENT[0] in data and _REPLACEMENT in data and hide_surrogates(value) is not value:
        raise ValueError("a key holds a lone surrogate")
    if faithful:
        return data
    try:
        lost = first_loss(value, loader(kind)(data), _plain)
    except ValueError as error:
        raise Unfaithful(f"{kind.__name__} cannot read its own JSON: {error}") from None
    if lost and _is_cut_down(lost):
        # Pydantic writes a field as its declared class. Like any other record, a subclass is sent
        # whole instead, and a receiver whose type would cut it down refuses it.
        with suppress(ValueError):
            options = {"by_alias": True, "round_trip": holds_json, "fallback": simpler}
            data = write(value, serialize_as_any=True, **options)
            lost = first_loss(value, loader(kind)(data), _plain, _is_among(data))
    if lost:
        # The values are left out of the message, since they may be secret.
        path, was, becomes = lost
        if _is_cut_down(lost):
            base, subclass = type(becomes).__name__, type(was).__name__
            raise Unfaithful(
                f"{kind.__name__}{path} holds a {subclass}, but would keep only the fields of "
                f"{base} unless it is declared `{base} | {subclass}`"
            )
        raise Unfaithful(
            f"{kind.__name__}{path} would not arrive as it is, because it is a secret, is "
            "excluded, or is changed by a serializer, a validator or a union"
        )
    return data
