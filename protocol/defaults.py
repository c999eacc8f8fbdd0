"""Works around a quirk of msgspec, which omits a dataclass's default after it has read one.

The decoder leaves such a default on the class, and the encoder looks only at the instance.
"""

from collections.abc import Callable
from typing import Any

from msgspec import NODEFAULT, Struct, inspect, structs


def completing(kind: Any, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`load`, made to set every default on the dataclasses in a value of type `kind`."""
    top = inspect.type_info(kind)
    places = _dataclasses_in(top)
    defaulted = {
        info.cls: names
        for info in places
        if (names := [field.name for field in info.fields if field.default is not NODEFAULT])
    }
    if not defaulted:
        return load
    if len(places) == 1 and places[0] is top:
        (names,) = defaulted.values()
        return lambda data: _complete(load(data), names)
    # A generic class is described with its arguments, and its instances are of the bare class.
    defaulted = {getattr(cls, "__origin__", cls): names for cls, names in defaulted.items()}
    return lambda data: _complete_all(load(data), defaulted)


def _dataclasses_in(top: inspect.Type) -> list[inspect.DataclassType]:
    """List the dataclasses in a type, once for each place where one is named."""
    found, seen = [], set()
    stack: list[Any] = [top]
    while stack:
        item = stack.pop()
        if isinstance(item, inspect.DataclassType):
            found.append(item)
        if isinstance(item, tuple):
            stack.extend(item)
        elif isinstance(item, inspect.Type | inspect.Field) and id(item) not in seen:
            seen.add(id(item))
            stack.extend(structs.astuple(item))
    return found


def _complete(value: Any, names: list[str]) -> Any:
    for name in names:
        object.__setattr__(value, name, getattr(value, name))
    return value


def _complete_all(whole: Any, defaulted: dict[type, list[str]]) -> Any:
    stack = [whole]
    while stack:
        value = stack.pop()
        if isinstance(value, str | int | float):
            continue
        if isinstance(value, dict):
            stack.extend(value.values())
        elif isinstance(value, list | tuple | set | frozenset):
            stack.extend(value)
        elif isinstance(value, Struct):
            stack.extend(structs.astuple(value))
        elif fields := getattr(value, "__dataclass_fields__", None):
            _complete(value, defaulted.get(type(value), []))
            stack.extend(getattr(value, name, None) for name in fields)
    return whole
