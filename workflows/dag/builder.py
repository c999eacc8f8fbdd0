"""`Dag`: tasks and edges, each checked as it is added."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from covey.protocol import suggest
from covey.workflows.compiled import CompiledStateGraph
from covey.workflows.dag.order import TopologicalOrder
from covey.workflows.dag.runner import DagRunner, as_graph
from covey.workflows.dag.schedule import KINDS, Choice, Definition, Feed, Kind
from covey.workflows.dag.types import describe, fits, item_type
from covey.workflows.errors import CycleError, InvalidGraph
from covey.workflows.graph.nodes import Action, NodeSignature, Retry, Timeout
from covey.workflows.log.savers import Saver
from covey.workflows.remote import Remote

_EXTRAS = ("config", "writer", "runtime")


class Dag:
    """Builds an acyclic graph of tasks. Each new edge is checked for cycles and types."""

    def __init__(self) -> None:
        self._definitions: dict[str, Definition] = {}
        self._order = TopologicalOrder()
        # By the function's id, which is unique only because a definition keeps it alive.
        self._signatures: dict[int, NodeSignature] = {}

    def add_task(
        self,
        name: str,
        function: Callable[..., Any] | Remote,
        *,
        kind: Kind = "io",
        arguments: Mapping[str, Any] | None = None,
        retry_policy: Retry = None,
        timeout: Timeout = None,
    ) -> Self:
        """Add a task. A data edge, `arguments` or the run's input fills each of its parameters.

        Args:
            name: The task's name, under which its output is returned.
            function: A function or a `Remote`.
            kind: "io" or "compute", which says which concurrency limit it counts against.
            arguments: Fixed values for parameters.
            retry_policy: One policy or several. The first that covers an error applies.
            timeout: The limit on each attempt, in seconds or as a timedelta.

        Raises:
            InvalidGraph: The name is taken, or the kind or an argument is unknown.
        """
        if name in self._definitions:
            raise InvalidGraph(f"There is already a task {name!r}. Choose another name.")
        if kind not in KINDS:
            raise InvalidGraph(f"There is no kind of task {kind!r}. {suggest(kind, KINDS)}")
        if isinstance(function, Remote):
            function = function.as_task()
        action = Action(name, function, retry_policy, timeout, self._signatures.get(id(function)))
        parameters = action.signature.types
        action.extras = {extra: extra for extra in _EXTRAS if extra in parameters}
        if action.extras:
            parameters = {p: kind for p, kind in parameters.items() if p not in _EXTRAS}
        for unknown in (arguments or {}).keys() - parameters.keys():
            raise InvalidGraph(f"{name!r} takes no {unknown!r}. {suggest(unknown, parameters)}")
        self._definitions[name] = Definition(action, kind, parameters, dict(arguments or {}))
        self._signatures[id(function)] = action.signature
        self._order.add(name)
        return self

    def add_template(
        self,
        name: str,
        function: Callable[..., Any] | Remote,
        *,
        spawned_by: str | Collection[str],
        **options: Any,
    ) -> Self:
        """Declare a function that tasks may add instances of, with `spawn`.

        An edge from a template waits for all its instances, and a data edge gathers their outputs.

        Args:
            name: The template's name.
            function: A function or a `Remote`.
            spawned_by: The tasks that may spawn it, besides its own instances.
            **options: As for `add_task`.

        Raises:
            InvalidGraph: `spawned_by` is empty or names an unknown task.
        """
        spawners = [spawned_by] if isinstance(spawned_by, str) else list(spawned_by)
        if not [self._definition(spawner) for spawner in spawners]:
            raise InvalidGraph(f"Nothing spawns {name!r}. Name a task in `spawned_by`.")
        self.add_task(name, function, **options)
        self._definitions[name].spawners = {name, *spawners}
        for spawner in spawners:
            self._order.link(spawner, name)
        return self

    def add_order_edge(self, source: str, target: str) -> Self:
        """Start `target` only after `source` has finished.

        Raises:
            InvalidGraph: A task is unknown, or `target` is a template.
            CycleError: The edge would close a cycle.
        """
        self._definition(source)
        self._target(target)
        self._order.link(source, target)
        return self

    def add_data_edge(self, source: str, target: str, parameter: str | None = None) -> Self:
        """Pass the output of `source` to `target`.

        Args:
            source: The task that gives the value.
            target: The task that takes it.
            parameter: The parameter to fill. The default is the one named like `source`, or else
                the first with no value yet. A list of the output's type gathers every edge into it.

        Raises:
            InvalidGraph: A task or parameter is unknown, or the types do not fit.
            CycleError: The edge would close a cycle.
        """
        self._definition(source)
        taker = self._target(target)
        if parameter is None:
            gathering = (p for p, feed in taker.feeds.items() if feed.gathers)
            free = taker.unfed
            parameter = source if source in free else next(iter(free), None) or next(gathering, "")
            if not parameter:
                raise InvalidGraph(
                    f"{target!r} has no free parameter for the output of {source!r}. "
                    "Name one with `parameter`, or use an order edge."
                )
        if parameter not in taker.parameters or parameter in taker.arguments:
            raise InvalidGraph(
                f"{target!r} has no open parameter {parameter!r}. {suggest(parameter, taker.unfed)}"
            )
        gathers = self._gathers(source, target, parameter)
        self._order.link(source, target)
        taker.feeds.setdefault(parameter, Feed([], gathers)).sources.append(source)
        return self

    def _gathers(self, source: str, target: str, parameter: str) -> bool:
        giver, taker = self._definitions[source], self._definitions[target]
        given, wanted = giver.action.returns, taker.parameters[parameter]
        item, feed = item_type(wanted), taker.feeds.get(parameter)
        whole = not giver.spawners and fits(given, wanted)
        part = wanted is Any if item is None else fits(given, item)
        if feed and (part if feed.gathers else whole):
            return feed.gathers
        if not feed and (whole or part):
            return not whole
        gives = f"list[{describe(given)}]" if giver.spawners else describe(given)
        raise InvalidGraph(
            f"{source!r} gives {gives}, but {parameter!r} of {target!r} takes {describe(wanted)}. "
            "Change one of the annotations, or put a task between them."
        )

    def add_control_edge(
        self,
        source: str,
        condition: Callable[[Any], Any],
        branches: Mapping[Any, str | Sequence[str]] | Sequence[str],
    ) -> Self:
        """Run one branch after `source`, and skip the others.

        Args:
            source: The task whose output decides.
            condition: A function of that output, which returns a key of `branches`.
            branches: Maps each key to a task or tasks. In a list of tasks, each is its own key.

        Raises:
            InvalidGraph: A task is unknown or is a template.
            CycleError: An edge would close a cycle.
        """
        if self._definition(source).spawners:
            raise InvalidGraph(f"{source!r} is a template. Gather it in a task, and branch there.")
        if not isinstance(branches, Mapping):
            branches = {name: name for name in branches}
        paths = {key: [to] if isinstance(to, str) else list(to) for key, to in branches.items()}
        targets = {target: self._target(target) for path in paths.values() for target in path}
        linked: list[str] = []
        try:
            for target in targets:
                self._order.link(source, target)
                linked.append(target)
        except CycleError:
            for target in linked:
                self._order.unlink(source, target)
            raise
        for definition in targets.values():
            definition.controlled = True
        self._definitions[source].choices += (Choice(condition, paths),)
        return self

    def compile(
        self,
        checkpointer: Saver | None = None,
        *,
        io_limit: int = 64,
        compute_limit: int | None = None,
        name: str = "dag",
    ) -> CompiledStateGraph:
        """Return a graph that takes a dict and returns each task's output by name.

        Args:
            checkpointer: Where threads are stored. Without one, a run cannot be resumed.
            io_limit: How many "io" tasks may run at once.
            compute_limit: How many "compute" tasks may run at once. The default is the CPU count.
            name: The graph's name.

        Raises:
            InvalidGraph: A limit is below 1.
        """
        limits: dict[Kind, int] = {"io": io_limit, "compute": os.cpu_count() or 1}
        if compute_limit is not None:
            limits["compute"] = compute_limit
        if min(limits.values()) < 1:
            raise InvalidGraph(f"The limits are {limits}. Use 1 or more for each.")
        definitions = {
            task: replace(
                known, feeds={p: Feed(list(f.sources), f.gathers) for p, f in known.feeds.items()}
            )
            for task, known in self._definitions.items()
        }
        successors = {task: tuple(targets) for task, targets in self._order.successors.items()}
        return CompiledStateGraph(
            as_graph(DagRunner(definitions, successors, limits), name), checkpointer
        )

    def _definition(self, name: str) -> Definition:
        if name not in self._definitions:
            near = [known for known in self._definitions if known[:1].lower() == name[:1].lower()]
            raise InvalidGraph(
                f"There is no task {name!r}. Add it first. {suggest(name, near[:30])}"
            )
        return self._definitions[name]

    def _target(self, name: str) -> Definition:
        if (definition := self._definition(name)).spawners:
            raise InvalidGraph(
                f"{name!r} is a template. Its instances get their inputs from spawn."
            )
        return definition
