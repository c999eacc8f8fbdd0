"""Which items and namespaces a search of the store selects. No I/O."""

import operator
from collections.abc import Mapping
from typing import Any

from langgraph.store.base import MatchCondition

from covey.protocol import ConfigError, suggest

_OPERATORS = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


def fits(value: Any, wanted: Any) -> bool:
    """A dict selects by the keys that it has, or compares if its keys are operators."""
    if isinstance(wanted, Mapping):
        if any(str(key).startswith("$") for key in wanted):
            return all(_compare(value, name, operand) for name, operand in wanted.items())
        return isinstance(value, Mapping) and all(fits(value.get(k), w) for k, w in wanted.items())
    if isinstance(wanted, list | tuple):
        is_alike = isinstance(value, list | tuple) and len(value) == len(wanted)
        return is_alike and all(map(fits, value, wanted))
    return bool(value == wanted)


def _compare(value: Any, name: str, operand: Any) -> bool:
    if name not in _OPERATORS:
        raise ConfigError(f"A filter has no operator {name!r}. {suggest(name, _OPERATORS)}")
    try:
        return bool(_OPERATORS[name](value, operand))
    except TypeError:  # The item lacks the field, or holds another type there.
        return False


def is_under(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    size = len(condition.path)
    part = namespace[:size] if condition.match_type == "prefix" else namespace[::-1][:size][::-1]
    return len(part) == size and all(
        wanted in ("*", label) for wanted, label in zip(condition.path, part, strict=True)
    )
