"""The live values of a run, and the writes made to them since the last barrier."""

from collections.abc import Mapping
from copy import copy
from itertools import islice
from sys import getrefcount
from typing import Any

from covey.workflows.errors import ConflictingWrites
from covey.workflows.graph.schema import Field, Values

_ABSENT: Any = object()


def _count_sole_references() -> int:
    values: Values = {"": []}
    current = values.get("")
    return getrefcount(current)


# What `getrefcount` says of a value that only the state holds.
_SOLE = _count_sole_references()


def first(items: Any, count: int) -> Any:
    """The start of a list or dict."""
    return items[:count] if type(items) is list else dict(islice(items.items(), count))


def after(items: Any, count: int) -> Any:
    """The rest of a list or dict, found without passing its start."""
    if type(items) is list:
        return items[count:]
    return dict([*islice(reversed(items.items()), max(len(items) - count, 0))][::-1])


def joined(items: Any, more: Any) -> Any:
    return items + more if type(items) is list else items | more


class State:
    def __init__(self, fields: Mapping[str, Field], values: Values) -> None:
        self._fields = fields
        self.values = values
        # Since the last barrier: lists and dicts that only grew, with their earlier lengths, and
        # every other field written, with its earlier value.
        self.grown: dict[str, int] = {}
        self.replaced: Values = {}
        self._writers: dict[str, str] = {}
        self._message_ids: dict[str, set[str]] = {}
        # As the last write left them. One that a node has since changed must be stored whole.
        self._lengths = {k: len(v) for k, v in values.items() if isinstance(v, list | dict)}

    def apply(self, writer: str, updates: list[Values]) -> None:
        values = self.values
        for update in updates:
            for key, value in update.items():
                field = self._fields[key]
                current = values.get(key, _ABSENT)
                if field.reducer is None:
                    if key in self._writers:
                        raise ConflictingWrites(key, self._writers[key], writer)
                    self._writers[key] = writer
                    self.replaced[key], values[key] = current, value
                elif self._only_adds(field, current, value):
                    self._lengths[key] += len(value)
                    if key not in self.replaced:
                        self.grown.setdefault(key, len(current))
                    # Nobody can see a change to a value that only the state holds. Growing that in
                    # place keeps the cost of a step from rising with the length of the run.
                    if getrefcount(current) != _SOLE:
                        values[key] = joined(current, value)
                    elif field.extends is list:
                        current += value
                    else:
                        current |= value
                else:
                    earlier = first(current, self.grown.pop(key)) if key in self.grown else current
                    self.replaced.setdefault(key, earlier)
                    if isinstance(current, list | dict | set):
                        current = copy(current)  # the reducer may work in place
                    values[key] = value if current is _ABSENT else field.reducer(current, value)
                    self._note_rewritten(key)

    def _note_rewritten(self, key: str) -> None:
        self._message_ids.pop(key, None)
        if isinstance(value := self.values.get(key), list | dict):
            self._lengths[key] = len(value)

    def _only_adds(self, field: Field, current: Any, value: Any) -> bool:
        kind: Any = field.extends
        alike = kind is type(current) is type(value)
        if not alike or len(current) != self._lengths.get(field.name):
            return False
        if not field.holds_messages:
            return field.extends is list or current.keys().isdisjoint(value)
        seen = self._ids_in(field.name)
        expected = len(seen) + len(value)
        seen.update(message["id"] for message in value)
        return len(seen) == expected and all(message["role"] != "remove" for message in value)

    def _ids_in(self, key: str) -> set[str]:
        """The id of every message that was written to a field and is still there."""
        if key not in self._message_ids:
            held = self.values.get(key, [])[: self._lengths.get(key, 0)]
            self._message_ids[key] = {message["id"] for message in held}
        return self._message_ids[key]

    def new_messages(self, updates: list[Values]) -> list[Any]:
        return [
            message
            for update in updates
            for key in update
            if self._fields[key].holds_messages
            for message in update[key]
            if message["id"] not in self._ids_in(key) and message["role"] != "remove"
        ]

    def preview(self, writer: str, updates: list[Values]) -> Values:
        """The values as one writer would leave them, for its routers to read."""
        trial = State(self._fields, dict(self.values))
        trial.apply(writer, updates)
        return trial.values

    def undo(self) -> None:
        """Go back to the last barrier."""
        for key, length in self.grown.items():
            self.values[key] = first(self.values[key], length)
        for key, earlier in self.replaced.items():
            if earlier is _ABSENT:
                del self.values[key]
            else:
                self.values[key] = earlier
        for key in (*self.grown, *self.replaced):
            self._note_rewritten(key)
        self.settle()

    def settle(self) -> bool:
        """Pass the barrier. Says whether anything was written."""
        written = bool(self.grown or self.replaced)
        self.grown, self.replaced, self._writers = {}, {}, {}
        return written
