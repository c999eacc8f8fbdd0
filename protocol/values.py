"""Walks over values and types, whichever library made their classes."""

import copy
import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args, get_origin, is_typeddict

import msgspec

from covey.protocol.annotations import hints_of

SCALARS = frozenset({str, int, float, bool, type(None)})
SEQUENCES = (list, tuple, deque)
SETS = (set, frozenset)


def is_pydantic(kind: object) -> bool:
    # By attribute, so that an agent that does not use pydantic never imports it.
    return hasattr(kind, "__pydantic_validator__")


def is_record(kind: Any) -> bool:
    """Whether it is a class with declared fields."""
    kind = get_origin(kind) or kind
    marks = ("__struct_fields__", "__dataclass_fields__", "__attrs_attrs__", "_fields")
    return is_pydantic(kind) or is_typeddict(kind) or any(hasattr(kind, mark) for mark in marks)


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, struct, attrs class or pydantic model."""
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    if fields := getattr(kind, "__attrs_attrs__", None):
        return {field.name: getattr(value, field.name, None) for field in fields}
    if is_pydantic(kind):
        declared = {name: getattr(value, name, None) for name in kind.__pydantic_fields__}
        return declared | (value.model_extra or {})
    return None


def types_in(kind: Any) -> Iterator[Any]:
    """`kind`, and every type that it names at any depth."""
    stack, seen = [kind], {}
    while stack:
        if id(item := stack.pop()) in seen:
            continue
        seen[id(item)] = item
        yield item
        stack += get_args(item)
        stack += [getattr(item, n) for n in ("__value__", "__supertype__") if hasattr(item, n)]
        if isinstance(cls := get_origin(item) or item, type) and is_record(cls):
            if fields := getattr(cls, "__pydantic_fields__", None):
                stack += [field.annotation for field in fields.values()]
            else:
                stack += hints_of(cls).values()


def parts_in(value: Any) -> Iterator[Any]:
    """`value`, and every value that it holds at any depth, but for scalars and keys."""
    stack = [value]
    while stack:
        if type(item := stack.pop()) in SCALARS:
            continue
        yield item
        if isinstance(item, Mapping):
            stack += item.values()
        elif isinstance(item, SEQUENCES + SETS):
            stack += item
        else:
            stack += (attributes_of(item) or {}).values()


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to its leaves, in written order. It copies what changes."""
    if type(value) in SCALARS:
        return change(value)
    attributes = None
    if isinstance(value, dict):
        parts = [part for pair in value.items() for part in pair]
    elif isinstance(value, SEQUENCES + SETS):
        parts = list(value)
    elif (attributes := attributes_of(value)) is not None:
        parts = list(attributes.values())
    else:
        return change(value)
    changed = [map_leaves(part, change) for part in parts]
    if all(map(operator.is_, parts, changed)):
        return value
    if isinstance(value, tuple | frozenset):
        return getattr(value, "_make", type(value))(changed)
    result = copy.copy(value)
    if attributes is not None:
        extra = getattr(result, "model_extra", None) or {}
        for name, part in zip(attributes, changed, strict=True):
            if name in extra:
                extra[name] = part
            elif isinstance(result, msgspec.Struct):
                msgspec.structs.force_setattr(result, name, part)
            else:
                object.__setattr__(result, name, part)
        return result
    result.clear()
    if isinstance(result, dict):
        result.update(dict(zip(changed[::2], changed[1::2], strict=True)))
    else:
        (result.update if isinstance(result, set) else result.extend)(changed)
    return result
