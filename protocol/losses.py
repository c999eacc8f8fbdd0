"""Finds what a value loses on its way through JSON, and what a type drops when it reads some."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from covey.protocol.aliases import keys_of, reshapes
from covey.protocol.arrays import is_array_type
from covey.protocol.marks import zone_of
from covey.protocol.values import SCALARS, SEQUENCES, SETS, attributes_of, is_pydantic

Loss = tuple[str, Any, Any]  # the path to a part, what it was, and what it becomes


def first_loss(
    value: Any,
    back: Any,
    plain: Callable[[Any], Any] | None = None,
    is_written: Callable[[Any], bool] = lambda _: False,
) -> Loss | None:
    """The first part of `value` that `back` fails to keep. Gaining a type is no loss.

    Losing a type is none either if `plain` is given, which makes a value's plain JSON form.
    Then a subclass may come back as its base, if it adds no field or all its fields `is_written`.
    """
    kind = type(value)
    pairs: Iterable[tuple[Any, Any, Any]]
    if kind in SCALARS and type(back) in SCALARS:
        # Text may be tidied or parsed by the type that reads it, but only on its first way in.
        return None if value == back or (kind is str and not plain) else ("", value, back)
    if isinstance(value, SEQUENCES) and isinstance(back, SEQUENCES):
        if len(value) != len(back) or (not plain and _differ_in(value, back, "maxlen")):
            return "", value, back
        pairs = zip(range(len(value)), value, back, strict=True)
    elif isinstance(value, dict) and isinstance(back, dict):
        retyped = not plain and any(type(key) is not str and key not in back for key in value)
        refilled = isinstance(back, defaultdict) and _differ_in(value, back, "default_factory")
        if len(back) < len(value) or retyped or (refilled and not plain):
            return "", value, back
        pairs = ((key, part, back[key]) for key, part in value.items() if key in back)
    elif not plain and kind in (dict, list, str, int):
        return None
    elif (had := attributes_of(value)) is not None and (has := attributes_of(back)) is not None:
        as_base = plain and isinstance(value, type(back))
        as_base = as_base and (had.keys() <= has.keys() or is_written(value))
        if not _same_class(kind, type(back)) and not as_base:
            return "", value, back
        pairs = ((name, had.get(name), part) for name, part in has.items())
    elif _equal(value, back, zones=not plain) or (plain and _equal_as(plain, value, back)):
        return None
    else:
        return "", value, back
    for step, was, becomes in pairs:
        if lost := first_loss(was, becomes, plain, is_written):
            return f".{step}{lost[0]}", lost[1], lost[2]
    return None


def _differ_in(value: Any, back: Any, name: str) -> bool:
    """Whether two containers differ in a setting that both have."""
    return hasattr(back, name) and getattr(value, name, getattr(back, name)) != getattr(back, name)


def _same_class(one: type, other: type) -> bool:
    """Pydantic makes a class for `Box[int]`, which stands for the same thing as `Box`."""
    origins = [getattr(k, "__pydantic_generic_metadata__", {}).get("origin") for k in (one, other)]
    return (origins[0] or one) is (origins[1] or other)


def _equal(value: Any, back: Any, *, zones: bool) -> bool:
    if isinstance(value, datetime) and isinstance(back, datetime):
        # In an hour that the clocks repeat, `==` is false between any two zones.
        if value.isoformat() != back.isoformat():
            return False
        # A zone whose offset depends on the date is lost unless it came back by name.
        varies = value.tzinfo is not None and value.tzinfo.utcoffset(None) is None
        return not (zones and varies) or (zone_of(value) or "") == zone_of(back)
    if is_array_type(type(value)) or is_array_type(type(back)):
        if not is_array_type(type(value)) or not is_array_type(type(back)):
            return False
        alike = (value.dtype, value.shape) == (back.dtype, back.shape)
        return alike and value.tobytes() == back.tobytes()
    try:
        return bool(value == back)
    except (TypeError, ValueError, RecursionError):  # arrays compare item by item
        return False


def first_private_loss(model: Any, back: Any, again: Any) -> str | None:
    """A private attribute of `model` that two readings of its JSON agree is something else.

    One that differs at each reading, such as a lock, belongs to its process and is no data.
    """
    had, has, has_again = (each.__pydantic_private__ or {} for each in (model, back, again))
    for name, part in had.items():
        read = has.get(name)
        if not _equal(part, read, zones=False) and _equal(read, has_again.get(name), zones=False):
            return f"{type(model).__name__}.{name}"
    return None


def _equal_as(plain: Callable[[Any], Any], value: Any, back: Any) -> bool:
    try:
        return bool(plain(value) == plain(back))
    except (TypeError, ValueError):
        return False


@lru_cache(maxsize=1024)
def fields_by_key(kind: Any) -> dict[str, str | None] | None:
    """The attribute that each key of the JSON fills, if the keys are not the attributes' names."""
    if issubclass(kind, msgspec.Struct):
        keys = dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))
        tag = kind.__struct_config__.tag_field
        return {**keys, tag: None} if tag else {**keys}
    return keys_of(kind) if is_pydantic(kind) else None


class Dropped(NamedTuple):
    path: str
    record: type | None = None  # the class that has no field for `key`, if that is the cause
    key: str = ""


def first_dropped(plain: Any, value: Any) -> str | None:
    """The path to the first part of `plain` with no place in `value`, which was read from it."""
    return next((part.path for part in all_dropped(plain, value)), None)


def all_dropped(plain: Any, value: Any, path: str = "") -> Iterator[Dropped]:
    if is_array_type(type(value)):
        return
    if not isinstance(plain, dict | list):
        if type(plain) is int and type(value) is float and plain != value:
            yield Dropped(path)
        return
    pairs: Iterable[tuple[Any, Any, Any]] = ()
    attributes = attributes_of(value)
    if getattr(value, "__pydantic_root_model__", False):
        yield from all_dropped(plain, value.root, path)
    elif isinstance(plain, list):
        if isinstance(value, msgspec.Struct):
            tag = [None] if value.__struct_config__.tag_field else []
            value = [*tag, *msgspec.structs.astuple(value)]
        if isinstance(value, SEQUENCES + SETS) and len(value) < len(plain):
            yield Dropped(f"{path}.{len(value)}")
        if isinstance(value, SEQUENCES):
            pairs = zip(range(len(plain)), plain, value, strict=False)
        elif isinstance(value, SETS) and value:
            # Order is lost, so each item need only have its place in one of the members.
            for index, item in enumerate(plain):
                if all(first_dropped(item, member) is not None for member in value):
                    yield from all_dropped(item, next(iter(value)), f"{path}.{index}")
    elif attributes is not None:
        names = {name: name for name in attributes}
        extra = {name: name for name in getattr(value, "model_extra", None) or ()}
        fields = (fields_by_key(type(value)) or names) | extra  # type: ignore[arg-type]
        unknown = [key for key in plain if key not in fields]
        if unknown and not (is_pydantic(type(value)) and reshapes(type(value))):
            yield from (Dropped(f"{path}.{key}", type(value), key) for key in unknown)
        pairs = ((k, part, attributes.get(fields.get(k) or "")) for k, part in plain.items())
    elif isinstance(value, dict):
        if len(value) < len(plain):
            yield Dropped(f"{path}.{next(key for key in plain if key not in value)}")
        typed = zip(plain.items(), value.values(), strict=False)
        pairs = ((key, part, value.get(key, other)) for (key, part), other in typed)
    for step, part, read in pairs:
        if isinstance(part, dict | list) or type(read) is float:
            yield from all_dropped(part, read, f"{path}.{step}")
