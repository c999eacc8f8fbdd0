"""Which tasks of a DAG are ready, given those that have finished. No I/O."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from covey.protocol import suggest
from covey.workflows.dag.types import fits
from covey.workflows.errors import InvalidGraph, InvalidUpdateError
from covey.workflows.graph.nodes import Action

Kind = Literal["io", "compute"]
KINDS: tuple[Kind, ...] = ("io", "compute")  # in the order they are started

Key = str | int


@dataclass(slots=True)
class Feed:
    """The data edges into one parameter. They are gathered into a list, or are alternatives."""

    sources: list[str]
    gathers: bool


@dataclass(frozen=True)
class Choice:
    condition: Callable[[Any], Any]
    branches: Mapping[Any, Sequence[str]]

    def targets(self, source: str, output: Any) -> Sequence[str]:
        chosen = self.condition(output)
        if chosen not in self.branches:
            raise InvalidUpdateError(
                f"The condition after {source!r} gave {chosen!r:.80}, which has no branch. "
                + suggest(str(chosen), map(str, self.branches))
            )
        return self.branches[chosen]


@dataclass(slots=True)
class Definition:
    """A task, or a template: a function that other tasks add instances of."""

    action: Action
    kind: Kind
    parameters: Mapping[str, Any]
    arguments: Mapping[str, Any]
    spawners: Collection[str] = ()
    feeds: dict[str, Feed] = field(default_factory=dict)
    choices: tuple[Choice, ...] = ()
    controlled: bool = False

    @property
    def unfed(self) -> list[str]:
        return [p for p in self.parameters if p not in self.feeds and p not in self.arguments]


@dataclass(slots=True)
class DagJob:
    name: str
    definition: str
    arguments: dict[str, Any]


def instance_name(template: str, key: Key) -> str:
    return f"{template}:{key}"


class Schedule:
    """Each edge is looked at once, when its source finishes or is skipped."""

    def __init__(
        self,
        definitions: Mapping[str, Definition],
        successors: Mapping[str, Sequence[str]],
        given: Mapping[str, Any],
    ) -> None:
        self._definitions, self._successors, self._given = definitions, successors, given
        self.ready: dict[Kind, deque[DagJob]] = {kind: deque() for kind in KINDS}
        self.outputs: dict[str, Any] = {}
        self._waits = dict.fromkeys(definitions, 0)
        for targets in successors.values():
            for target in targets:
                self._waits[target] += 1
        self._reached: set[str] = set()  # those with a predecessor that ran
        self._chosen: set[str] = set()
        self._instances: dict[str, dict[str, tuple[Key, dict[str, Any]]]] = {}
        for name, waits in self._waits.items():
            if not waits:
                self._release(name)

    def finish(
        self,
        job: DagJob,
        output: Any,
        chosen: Collection[str] = (),
        added: Sequence[tuple[str, Key, dict[str, Any]]] = (),
    ) -> None:
        self.outputs[job.name] = output
        self._chosen.update(chosen)
        for template, key, arguments in added:
            self._add(template, key, arguments)
        # A template waits for its spawners and its instances, as a task does for its inputs.
        is_instance = job.name != job.definition
        arrivals = [job.definition] if is_instance else self._successors[job.name]
        pending = deque((target, True) for target in arrivals)
        while pending:
            name, ran = pending.popleft()
            if ran:
                self._reached.add(name)
            self._waits[name] -= 1
            if self._waits[name]:
                continue
            if self._definitions[name].spawners:
                pending.extend((target, name in self._reached) for target in self._successors[name])
            elif not (self._is_wanted(name) and self._release(name)):
                pending.extend((target, False) for target in self._successors[name])

    def _add(self, template: str, key: Key, arguments: dict[str, Any]) -> None:
        instances, name = self._instances.setdefault(template, {}), instance_name(template, key)
        if name not in instances:
            instances[name] = key, arguments
            self._waits[template] += 1
            self.ready[self._definitions[template].kind].append(DagJob(name, template, arguments))
        elif instances[name][1] != arguments:
            raise InvalidGraph(f"{name!r} was added twice, with different arguments. Use two keys.")

    def _is_wanted(self, name: str) -> bool:
        return name in (self._chosen if self._definitions[name].controlled else self._reached)

    def _release(self, name: str) -> bool:
        """Make a task ready, unless an input that it cannot do without was skipped."""
        definition = self._definitions[name]
        arguments = {p: self._given[p] for p in definition.unfed if p in self._given}
        for parameter, feed in definition.feeds.items():
            values = self._delivered(feed)
            if feed.gathers:
                arguments[parameter] = values
            elif len(values) > 1:
                raise InvalidUpdateError(
                    f"{parameter!r} of {name!r} got a value from more than one of {feed.sources}. "
                    "Declare it as a list, or put those tasks on different branches."
                )
            elif values:
                arguments[parameter] = values[0]
            elif parameter not in definition.action.signature.optional:
                kind = definition.parameters[parameter]
                if kind is Any or not fits(None, kind):
                    return False
                arguments[parameter] = None
        self.ready[definition.kind].append(DagJob(name, name, arguments))
        return True

    def _delivered(self, feed: Feed) -> list[Any]:
        values = []
        for source in feed.sources:
            if source in self.outputs:
                values.append(self.outputs[source])
            elif instances := self._instances.get(source):
                # By key, numbers first, so that the order does not depend on who finished when.
                keys = sorted((isinstance(key, str), key) for key, _ in instances.values())
                values += [self.outputs[instance_name(source, key)] for _, key in keys]
        return values
