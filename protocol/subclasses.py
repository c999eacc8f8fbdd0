"""Refuses to read the JSON of a subclass as its base, which would drop the subclass's fields.

JSON does not name classes, so the sign is a key that only a subclass declares. Other unknown keys
are ignored, so that a sender may be upgraded before its receiver.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, get_origin, is_typeddict

import msgspec
from msgspec import Raw

from covey.protocol.losses import all_dropped, fields_by_key
from covey.protocol.reading import Load
from covey.protocol.values import is_record, types_in

_subclasses: Callable[[type], list[type]] = type.__subclasses__


def refusing_subclasses(kind: Any, load: Load) -> Load:
    """`load`, but it raises ValueError where it would cut a subclass down to a class in `kind`."""
    parts = (get_origin(part) or part for part in types_in(kind))
    bases = {p for p in parts if isinstance(p, type) and is_record(p) and not is_typeddict(p)}

    def checked(data: bytes | Raw) -> Any:
        value = load(data)
        for base in bases:
            if _subclasses(base):  # One may be defined at any time, so this is not cached.
                _check(base, bytes(data), value)
        return value

    return checked if bases else load


def _check(base: type, data: bytes, value: Any) -> None:
    added = _added_keys(base, *_descendants(base))
    if not any(key.encode() in data for key in added):
        return
    for path, record, key in all_dropped(msgspec.json.decode(data), value):
        if record is base and key in added:
            name, subclass = base.__name__, added[key].__name__
            raise ValueError(
                f"`${path}` is a field of {subclass}, and would be lost in a {name}. "
                f"Declare `{name} | {subclass}`, or send a {name}"
            )


def _descendants(cls: type) -> Iterator[type]:
    for subclass in _subclasses(cls):
        yield subclass
        yield from _descendants(subclass)


@lru_cache(maxsize=1024)
def _added_keys(base: type, *subclasses: type) -> dict[str, type]:
    own = _keys(base)
    return {key: cls for cls in reversed(subclasses) for key in _keys(cls) if key not in own}


def _keys(cls: Any) -> set[str]:
    attrs = [field.name for field in getattr(cls, "__attrs_attrs__", ())]
    return {*(fields_by_key(cls) or getattr(cls, "__dataclass_fields__", attrs))}
