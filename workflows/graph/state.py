"""The live values of a run, and the writes made to them during the current step."""

from collections.abc import Mapping
from copy import copy
from itertools import islice
from typing import Any

from covey.workflows.copies import detached, first
from covey.workflows.errors import ConflictingWrites
from covey.workflows.graph.schema import Schema, StateField, Values

_ABSENT: Any = object()


def after(items: Any, count: int) -> Any:
    """The rest of a list or dict, found without passing its start."""
    if type(items) is list:
        return items[count:]
    return dict([*islice(reversed(items.items()), max(len(items) - count, 0))][::-1])


def replace_rest(items: Any, count: int, rest: Any) -> None:
    """Put `rest` in the place of what follows the first `count` items of a list or dict."""
    if type(items) is list:
        items[count:] = rest
        return
    while len(items) > count:
        items.popitem()
    items.update(rest)


class RunState:
    """Only the run holds these values: users' code gets copies, and what it gives is copied."""

    def __init__(self, fields: Mapping[str, StateField], values: Values) -> None:
        self._fields = fields
        self.values = values
        # Since the last barrier: lists and dicts that only grew, with their earlier lengths, and
        # every other field written, with its earlier value.
        self.grown: dict[str, int] = {}
        self.replaced: Values = {}
        self._writers: dict[str, str] = {}
        self._message_ids: dict[str, set[str]] = {}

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
                    if key not in self.replaced:
                        self.grown.setdefault(key, len(current))
                    # Growing in place keeps a step's cost from rising with the length of the run.
                    replace_rest(current, len(current), value)
                else:
                    self.rewrite(key, self._reduced(field, current, value))

    @staticmethod
    def _reduced(field: StateField, current: Any, value: Any) -> Any:
        assert field.reducer
        if current is _ABSENT:
            return detached(value)
        if field.holds_messages:
            return field.reducer(current, value)
        # A reducer may work in place, at any depth, and may return something that it keeps.
        with field.guard:
            merged = field.reducer(detached(current), detached(value))
        return copy(merged) if type(merged) in (list, dict) else merged

    def rewrite(self, key: str, value: Any) -> None:
        current = self.values.get(key, _ABSENT)
        earlier = first(current, self.grown.pop(key)) if key in self.grown else current
        self.replaced.setdefault(key, earlier)
        self.values[key] = value
        self._message_ids.pop(key, None)

    def validate(self, model: Schema) -> None:
        """Hold the writes to the model's rules, and take on the values that the model sets."""
        for key, value in model.validate(self.values, [*self.grown, *self.replaced]).items():
            self.rewrite(key, detached(value))

    def _only_adds(self, field: StateField, current: Any, value: Any) -> bool:
        kind: Any = field.extends
        if not kind is type(current) is type(value):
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
            held = self.values.get(key, [])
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
        written = {key for update in updates for key in update if self._fields[key].extends}
        values = {key: copy(v) if key in written else v for key, v in self.values.items()}
        trial = RunState(self._fields, values)
        trial.apply(writer, updates)
        return trial.values

    def undo(self) -> None:
        """Undo the writes of the current step."""
        for key, length in self.grown.items():
            self.values[key] = first(self.values[key], length)
        for key, earlier in self.replaced.items():
            if earlier is _ABSENT:
                del self.values[key]
            else:
                self.values[key] = earlier
        for key in (*self.grown, *self.replaced):
            self._message_ids.pop(key, None)
        self.settle()

    def settle(self) -> bool:
        """End the step, after which its writes cannot be undone. Returns whether there were any."""
        written = bool(self.grown or self.replaced)
        self.grown, self.replaced, self._writers = {}, {}, {}
        return written
