"""Whether a value of one annotated type may be passed where another is declared."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

from covey.workflows.graph.hints import field_hints

_PROMOTIONS = {float: (int,), complex: (int, float)}


def _bare(kind: Any) -> Any:
    while get_origin(kind) in (Annotated, Required, NotRequired):
        kind = get_args(kind)[0]
    if isinstance(kind, TypeVar):
        return kind.__bound__ or Any
    return NoneType if kind is None else kind


def _is_typed_dict(kind: Any) -> bool:
    return hasattr(kind, "__required_keys__")


def fits(given: Any, wanted: Any) -> bool:
    """Subtypes fit, containers are covariant, and whatever is not annotated fits everything."""
    given, wanted = _bare(given), _bare(wanted)
    if given is Any or wanted is Any or given == wanted:
        return True
    origin, target = get_origin(given) or given, get_origin(wanted) or wanted
    parts, wanted_parts = get_args(given), get_args(wanted)
    if origin in (Union, UnionType):
        return all(fits(part, wanted) for part in parts)
    if target in (Union, UnionType):
        return any(fits(given, part) for part in wanted_parts)
    if origin is Literal:
        if target is Literal:
            return set(parts) <= set(wanted_parts)
        return all(fits(type(part), wanted) for part in parts)
    if hasattr(given, "__supertype__"):
        return fits(given.__supertype__, wanted)
    if _is_typed_dict(target):
        return _is_typed_dict(origin) and _has_keys(origin, target)
    if not (isinstance(origin, type) and isinstance(target, type)):
        return False
    if getattr(target, "_is_protocol", False):
        return all(hasattr(origin, name) for name in vars(target) if not name.startswith("_"))
    if not issubclass(origin, (target, *_PROMOTIONS.get(target, ()))):
        return False
    if origin is tuple and parts and wanted_parts:
        if target is not tuple or wanted_parts[-1] is ...:
            return all(fits(part, wanted_parts[0]) for part in parts if part is not ...)
        if parts[-1] is ... or len(parts) != len(wanted_parts):
            return False
    return all(map(fits, parts, wanted_parts))


def _has_keys(given: Any, wanted: Any) -> bool:
    has, needs = field_hints(given), field_hints(wanted)
    shared = has.keys() & needs.keys()
    return wanted.__required_keys__ <= given.__required_keys__ and all(
        has[key] == needs[key] or fits(has[key], needs[key]) for key in shared
    )


def item_type(kind: Any) -> Any:
    """What a list of this type holds, or None if a list would not fit it."""
    kind = _bare(kind)
    if (get_origin(kind) or kind) in (list, Sequence):
        return next(iter(get_args(kind)), Any)
    return None


def describe(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)
