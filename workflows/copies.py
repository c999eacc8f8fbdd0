"""Private copies of a run's values, made lazily.

Users' code never holds a value that the run holds. So a change made in place reaches no other node
and no later attempt, just as it would reach no resumed run. Copies are made when they are read,
which keeps a step from paying for the parts of a large state that it does not touch.
"""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from copy import copy
from itertools import islice
from typing import Any

import msgspec

from covey.workflows.messages import Message

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})

# A list or dict of up to this many items is copied whole, and a longer one item by item.
LONG = 256


def first(items: Any, count: int) -> Any:
    """The start of a list or dict."""
    if type(items) is list:
        return items[:count]
    return items.copy() if count == len(items) else dict(islice(items.items(), count))


def detached(value: Any) -> Any:
    """A deep copy of plain data and models. Like a stored value, it holds no object twice.

    Any other object, such as a client, is shared: no checkpoint could hold it either.
    """
    if type(value) in SCALARS:
        return value
    try:
        return _copy(value)
    except RecursionError:  # It holds itself, so it cannot be stored.
        return value


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict or kind is LazyDict:
        return {k: v if type(v) in SCALARS else _copy(v) for k, v in dict.items(value)}
    if kind is list or kind is LazyList:
        return [v if type(v) in SCALARS else _copy(v) for v in value]
    if kind in SCALARS:
        return value
    if kind is Message:
        return Message(_copy(dict(value)))
    if kind is tuple:
        return tuple(map(_copy, value))
    if kind in (set, bytearray, Counter):
        return value.copy()
    if kind is deque:
        return deque(map(_copy, value), value.maxlen)
    if kind in (defaultdict, OrderedDict):
        twin = value.copy()
        twin.update({key: _copy(item) for key, item in value.items()})
        return twin
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(_copy, value))
    return _copy_model(value, kind)


def _copy_model(value: Any, kind: Any) -> Any:
    """Fields are set from outside, so that no validator runs twice."""
    assign: Callable[[Any, str, Any], None] = object.__setattr__
    if isinstance(value, msgspec.Struct):
        names, assign = kind.__struct_fields__, msgspec.structs.force_setattr
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__ if hasattr(value, field.name)]
    elif hasattr(kind, "model_fields_set"):
        names = ("__dict__", "__pydantic_extra__", "__pydantic_private__")
        names = [name for name in names if getattr(value, name, None)]
    else:
        return value
    twin = copy(value)
    for name in names:
        if type(part := getattr(value, name)) not in SCALARS:
            assign(twin, name, _copy(part))
    return twin


def lazy_copy(value: Any, length: int | None = None) -> Any:
    """A copy for users' code to read. A list or dict is cut to `length`, if that is given."""
    kind = type(value)
    if kind is not list and kind is not dict:
        return detached(value)
    if length is not None and length != len(value):
        value = first(value, length)
    if len(value) <= LONG:
        return detached(value)
    return LazyList(value) if kind is list else LazyDict(value, dict.fromkeys(value))


def lazy_fields(values: dict[str, Any]) -> dict[str, Any]:
    """Takes over a new dict of a state's fields, which copies each field when it is first read."""
    # The run adds to its lists and dicts in place, so the copy remembers where each one ends now.
    shared = {
        key: len(value) if type(value) in (list, dict) else None
        for key, value in values.items()
        if type(value) not in SCALARS
    }
    return LazyDict(values, shared) if shared else values


class LazyDict(dict[Any, Any]):
    __slots__ = ("_shared",)

    def __init__(self, items: Any = (), shared: dict[Any, int | None] | None = None) -> None:
        super().__init__(items)
        self._shared = shared or {}

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        if key in self._shared:
            self[key] = value = lazy_copy(value, self._shared.get(key))
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, key, value)
        self._shared.pop(key, None)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Any:
        # Overriding this makes `dict(state)` and `{**state}` read through `__getitem__`.
        return dict.__iter__(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)

    def copy_all(self) -> None:
        for key in list(self._shared):
            self[key]


class LazyList(list[Any]):
    __slots__ = ("_copied", "_length")

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        # Up to `_length`, the items that are not among `_copied` are still the run's own.
        self._length, self._copied = len(self), set[int]()

    def __getitem__(self, at: Any) -> Any:
        item = list.__getitem__(self, at)
        if type(item) in SCALARS:
            return item
        index = range(len(self))[at]
        if isinstance(index, range):
            return [self[each] for each in index]
        if index < self._length and index not in self._copied:
            self._copied.add(index)
            list.__setitem__(self, index, item := detached(item))
        return item

    def __radd__(self, other: Any) -> Any:
        self.copy_all()
        return NotImplemented

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)

    def copy_all(self) -> None:
        for index, item in enumerate(islice(list.__iter__(self), self._length)):
            if type(item) not in SCALARS and index not in self._copied:
                list.__setitem__(self, index, detached(item))
        self._length = 0


def _copy_before(kind: Any, names: str) -> None:
    """These methods hand out or move any item, so every item is copied before they run."""

    def wrap(method: Any) -> Any:
        def owning(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.copy_all()
            return method(self, *args, **kwargs)

        return owning

    for name in names.split():
        setattr(kind, name, wrap(getattr(kind.__base__, name)))


_copy_before(LazyDict, "items values pop popitem setdefault update clear __delitem__ __ior__")
_copy_before(LazyDict, "__eq__ __ne__ __repr__")
_copy_before(LazyList, "__iter__ __reversed__ __add__ __iadd__ __mul__ __rmul__ __imul__ copy")
_copy_before(LazyList, "__setitem__ __delitem__ insert pop remove clear sort reverse")
