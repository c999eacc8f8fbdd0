"""A finished graph, and the rules that say what runs in its next step."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from covey.protocol import suggest
from covey.workflows.control import END, START, Command, Send, Task, node_of
from covey.workflows.copies import detached
from covey.workflows.errors import InvalidGraph, InvalidUpdateError, Unwinding
from covey.workflows.graph.nodes import Branch, GraphNode
from covey.workflows.graph.schema import Schema, StateField, Values, to_update

# For each join that is part way, the sources that have run. Deferred nodes wait here too.
Waiting = dict[str, list[str]]
DEFERRED = ""


class Outcome(Struct):
    """What one task did. A task that failed follows none of its node's ordinary edges."""

    node: str
    updates: list[Values]
    goto: list[Task]
    duration: float = 0.0
    failed: bool = False


class ParentCommand(Unwinding):
    """Carries `Command(graph=Command.PARENT)` out of a subgraph."""

    def __init__(self, command: Command[Any]) -> None:
        self.command = Command[Any](update=command.update, goto=command.goto)


@dataclass(frozen=True)
class Blueprint:
    name: str
    nodes: Mapping[str, GraphNode]  # START among them
    fields: Mapping[str, StateField]
    input: Schema
    output: Schema
    drawing: Callable[[], Any] | None = None  # where the nodes are not what users should see
    required: Sequence[str] = ()  # the fields that the graph's state cannot be built without
    model: Schema | None = None  # the state's schema, if it has rules or defaults of its own

    def empty_values(self) -> Values:
        return {key: v for field in self.fields.values() for key, v in field.empty().items()}

    def node(self, name: str) -> GraphNode:
        if name not in self.nodes:
            raise InvalidGraph(f"There is no node {name!r}. {self._suggest(name)}")
        return self.nodes[name]

    def _suggest(self, name: object) -> str:
        return suggest(str(name), self.nodes.keys() - {START})

    def outcome(self, node: str, result: Any, schema: Schema | None = None) -> Outcome:
        """Read what a node returned: nothing, an update, a Command or Send, or a list of those."""
        outcome = Outcome(node, [], [])
        many = isinstance(result, list | tuple) and any(
            isinstance(part, Command | Send) for part in result
        )
        for part in result if many else (result,):
            if isinstance(part, Send):
                part = Command(goto=part)
            if isinstance(part, Command):
                if part.graph == Command.PARENT:
                    raise ParentCommand(part)
                outcome.goto += self.targets(node, part.goto)
                part = part.update
            if part is not None:
                outcome.updates.append(to_update(part, (schema or self).fields, node))
        return outcome

    def targets(self, source: str, chosen: Any, branch: Branch | None = None) -> list[Task]:
        """Check where a router or a Command says to go."""
        targets: list[Task] = []
        for target in chosen if isinstance(chosen, list | tuple) else (chosen,):
            if isinstance(target, Send):
                name, target = target.node, Send(target.node, detached(target.arg))
            elif branch is None or branch.ends is None:
                name = target
            else:
                try:
                    name = target = branch.ends[target]
                except (KeyError, TypeError):
                    raise InvalidUpdateError(
                        f"The router after {source!r} returned {target!r:.80}, which is not among "
                        f"its paths. {suggest(str(target), map(str, branch.ends))}"
                    ) from None
            if target == END:
                continue
            if not isinstance(name, str) or name not in self.nodes or name == START:
                raise InvalidUpdateError(
                    f"{source!r} leads to {name!r:.80}, which is not a node. {self._suggest(name)}"
                )
            targets.append(target)
        return targets

    def plan(self, outcomes: Iterable[Outcome], waiting: Waiting) -> list[Task]:
        """The next step, in the order its writes will apply: nodes by name, then Sends as sent.

        Brings `waiting` up to date.
        """
        names: set[str] = set()
        others: list[Task] = []
        for outcome in outcomes:
            for task in outcome.goto:
                if isinstance(task, str):
                    names.add(task)
                else:
                    others.append(task)
            if outcome.failed:
                continue
            node = self.nodes[outcome.node]
            names.update(node.edges)
            for join in node.joins:
                arrived = {node.name, *waiting.pop(join.name, ())}
                if arrived == join.sources:
                    names.add(join.target)
                else:
                    waiting[join.name] = sorted(arrived)
        if waiting:
            names.update(waiting.pop(DEFERRED, ()))
        ready = [name for name in names if not self.nodes[name].deferred]
        if len(ready) < len(names) and (ready or others):
            waiting[DEFERRED] = sorted(names.difference(ready))
            return [*sorted(ready), *others]
        return [*sorted(names), *others]

    def breakpoints(self, names: str | Collection[str] | None) -> frozenset[str]:
        if names == "*":
            return frozenset(self.nodes.keys() - {START})
        listed = [names] if isinstance(names, str) else names or ()
        return frozenset(self.node(name).name for name in listed)


def names_of(tasks: Sequence[Task]) -> tuple[str, ...]:
    return tuple(map(node_of, tasks))
