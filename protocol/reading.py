"""Reads JSON as a declared type. msgspec does the work, with adapters for the types it lacks."""

import contextlib
import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import PurePath
from types import UnionType
from typing import (
    Annotated,
    Any,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec
from msgspec import UNSET, Raw

from covey.protocol.aliases import is_one_way, readable
from covey.protocol.arrays import is_array_type, read_array
from covey.protocol.defaults import completing
from covey.protocol.losses import first_dropped
from covey.protocol.values import attributes_of, is_pydantic, is_record

Load = Callable[[bytes | Raw], Any]

_dump, _parse = msgspec.json.encode, msgspec.json.decode


class _Adapter(type):
    """The metaclass of a placeholder for a type that msgspec cannot read.

    msgspec passes the plain JSON value to its hook, which converts it with `read`.
    """

    read: Callable[[Any], Any]

    def __instancecheck__(cls, instance: Any) -> bool:
        return True


def _adapter(read: Callable[[Any], Any]) -> type:
    return _Adapter("Adapter", (), {"read": staticmethod(read)})


def _load_foreign(kind: Any, plain: Any) -> Any:
    if isinstance(kind, _Adapter):
        return kind.read(plain)
    if is_pydantic(kind):
        return loader(kind)(_dump(plain))
    cls, parts = get_origin(kind) or kind, get_args(kind)
    if is_array_type(cls):
        return read_array(plain, kind)
    if cls is deque:
        return deque(_read(list[parts or Any], plain))  # type: ignore[misc]
    if cls in (Counter, OrderedDict, defaultdict):
        key, item = (*parts, Any, Any)[:2]
        items = _read(dict[key, item], plain)  # type: ignore[valid-type]
        if cls is not defaultdict:
            return cls(items)
        factory = get_origin(item) or item
        return defaultdict(None if factory is Any or not callable(factory) else factory, items)
    if isinstance(plain, cls):
        return plain
    if isinstance(plain, dict) and cls.__init__ is dict.__init__:  # a dict with added methods
        return cls(plain)
    if issubclass(cls, PurePath):
        return cls(_read(str, plain))
    for base in (str, int, float):
        if issubclass(cls, base):
            return cls(_read(base, plain))
    if cls.__module__ == "numpy" and type(example := cls().item()) in (bool, int, float):
        if (number := cls(_read(type(example), plain))).item() == plain:
            return number
        raise ValueError(f"{cls.__name__} cannot hold {plain}")
    raise TypeError(f"{cls.__name__} cannot be read from JSON")


def _read(kind: Any, plain: Any, first: bool = False) -> Any:
    return loader(kind, first)(_dump(plain))


def loader(kind: Any, first: bool = False) -> Load:
    """Make a function that reads JSON as `kind`, or raise TypeError or NameError if none can.

    If several classes in a union fit equally well, `first` takes the first instead of refusing.
    """
    # Unions that differ only in order are equal, so the text is part of the key.
    return _loader(kind, first, "" if isinstance(kind, type) else repr(kind))


@lru_cache(maxsize=1024)
def _loader(kind: Any, first: bool, _: str) -> Load:
    if isinstance(kind, type) and is_pydantic(kind):
        return _validating(kind, kind.__pydantic_validator__.validate_json)  # type: ignore[attr-defined]
    known = _adapted(kind, first)
    return completing(known, msgspec.json.Decoder(known, dec_hook=_load_foreign).decode)


def _validating(kind: Any, validate: Callable[[bytes], Any]) -> Load:
    if is_one_way(kind):
        return lambda data: validate(_dump(readable(kind, _parse(data))))
    return lambda data: validate(bytes(data))


def _adapted(kind: Any, first: bool) -> Any:
    """Return `kind` with an adapter in place of each part that msgspec refuses."""
    try:
        msgspec.json.Decoder(kind)
    except TypeError:
        origin, parts = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            members = [(member, loader(member, first)) for member in parts if member is not UNSET]
            return _adapter(partial(_read_union, members, first))
        if origin is Annotated:
            if any(type(note).__module__.startswith("pydantic") for note in parts[1:]):
                load = _validating(kind, sys.modules["pydantic"].TypeAdapter(kind).validate_json)
                return _adapter(lambda plain: load(_dump(plain)))
            return Annotated[(_adapted(parts[0], first), *parts[1:])]
        if is_record(kind):
            return _adapter(partial(_read_record, kind, first))
        if hasattr(kind, "__value__"):  # a `type` statement, which may name itself
            return _adapter(lambda plain: _read(kind.__value__, plain, first))
        if not parts:
            raise
        return origin[tuple(part if part is ... else _adapted(part, first) for part in parts)]
    return kind


def _read_union(members: list[tuple[Any, Load]], first: bool, plain: Any) -> Any:
    """Read `plain` as the member that drops no data and needs the fewest defaults."""
    data, problems = _dump(plain), []
    fits: list[tuple[tuple[bool, int, int], Any]] = []
    for member, load in members:
        try:
            value = load(data)
        # A validator that is given another member's data may miss a key, as LangChain's do.
        except (ValueError, KeyError, msgspec.DecodeError) as error:
            problems.append(f"as {getattr(member, '__name__', member)}, {error}")
            continue
        fields = attributes_of(value)
        unfilled = max(len(fields) - len(plain), 0) if fields and isinstance(plain, dict) else 0
        preference = 0 if fields is not None else 1 if type(value) is type(plain) else 2
        fits.append(((first_dropped(plain, value) is not None, unfilled, preference), value))
    if not fits:
        raise ValueError("; ".join(problems))
    best = min(rank for rank, _ in fits)
    value, *rivals = (value for rank, value in fits if rank == best)
    for rival in () if first else rivals:
        if _classes(rival) != _classes(value):
            raise ValueError(
                f"{value!r:.60} and {rival!r:.60} cannot be told apart. "
                "Give each class a Literal field with a value of its own"
            )
    return value


def _classes(value: Any) -> list[type]:
    """The class of a record, or those of the records in a container."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [cls for part in parts for cls in _classes(part)]
    return [] if attributes_of(value) is None else [type(value)]


@lru_cache(maxsize=1024)
def _fields_loader(kind: Any, first: bool) -> Load:
    """Reads a record's fields into a struct. Made on first use, since a record may name itself."""
    cls = get_origin(kind) or kind
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(kind), strict=False))
    hints, options = get_type_hints(cls, include_extras=True), dict[str, Any]()
    if issubclass(cls, msgspec.Struct):
        config, names = cls.__struct_config__, cls.__struct_fields__
        kept = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
        options = {name: getattr(config, name) for name in kept}
        options["rename"] = dict(zip(names, cls.__struct_encode_fields__, strict=True))
        hints = {name: hints[name] for name in names}
    elif dataclasses.is_dataclass(cls):
        hints = {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    elif issubclass(cls, tuple):
        options["array_like"] = True
    fields = []
    for name, hint in hints.items():
        if get_origin(hint) in (Required, NotRequired):
            (hint,) = get_args(hint)
        if given and get_origin(hint) and (open := getattr(hint, "__parameters__", ())):
            hint = hint[tuple(given.get(parameter, Any) for parameter in open)]
        fields.append((name, _adapted(given.get(hint, hint), first), UNSET))
    return loader(msgspec.defstruct(cls.__name__, fields, **options), first)


def _read_record(kind: Any, first: bool, plain: Any) -> Any:
    read = msgspec.structs.asdict(_fields_loader(kind, first)(_dump(plain)))
    fields = {name: part for name, part in read.items() if part is not UNSET}
    cls = get_origin(kind) or kind
    if is_typeddict(cls) and (missing := cls.__required_keys__ - fields.keys()):
        raise ValueError(f"Object missing required field `{min(missing)}`")
    late = {}
    with contextlib.suppress(TypeError):  # only dataclasses have fields outside `__init__`
        late = {f.name: fields.pop(f.name, UNSET) for f in dataclasses.fields(cls) if not f.init}
    record = cls(**fields)
    for name, part in late.items():
        if part is not UNSET:
            object.__setattr__(record, name, part)
    return record
