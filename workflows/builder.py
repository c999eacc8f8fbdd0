"""`StateGraph`: nodes and edges go in, a runnable graph comes out."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self

from covey.workflows.compiled import CompiledStateGraph
from covey.workflows.control import END, START
from covey.workflows.errors import InvalidGraph
from covey.workflows.graph.hints import unbound
from covey.workflows.graph.nodes import (
    Action,
    Branch,
    GraphNode,
    Join,
    Retry,
    Runnable,
    Timeout,
    as_function,
    commanded_destinations,
    name_of,
    named_destinations,
)
from covey.workflows.graph.plan import Blueprint
from covey.workflows.graph.schema import ROOT, Schema, StateField
from covey.workflows.log.savers import Saver
from covey.workflows.remote import Remote

NodeFunction = Callable[..., Any] | CompiledStateGraph | Remote | Runnable


class StateGraph:
    """Builds a graph of nodes that read and update a shared state.

    Args:
        state_schema: A TypedDict, dataclass, struct or pydantic model. Any other type is one value.
        context_schema: The type of the read-only `context` that a run is given.
        input_schema: The fields that a run accepts. The default is the state's.
        output_schema: The fields that a run returns. The default is the state's.

    Raises:
        InvalidGraph: A field has two different reducers, or a reducer is invalid.
    """

    def __init__(
        self,
        state_schema: Any,
        context_schema: Any = None,
        *,
        input_schema: Any = None,
        output_schema: Any = None,
    ) -> None:
        self._context_schema = context_schema
        self._fields: dict[str, StateField] = {}
        self._schemas: dict[Any, Schema] = {}
        self._state = self._schema(state_schema)
        self._input = self._schema(input_schema or state_schema)
        self._output = self._schema(output_schema or state_schema)
        self._nodes = {START: GraphNode(START, Action(START, lambda given: given), self._input)}
        self._edges: list[tuple[str, str]] = []
        self._joins: list[Join] = []
        self._branches: list[tuple[str, Branch]] = []
        self._error_edges: dict[str, str] = {}

    def _schema(self, kind: Any) -> Schema:
        """Every schema that the graph mentions adds its fields to the state."""
        if kind not in self._schemas:
            schema = self._schemas[kind] = Schema(kind)
            for name, field in schema.fields.items():
                known = schema.fields[name] = self._fields.setdefault(name, field)
                if field.reducer and field.reducer is not known.reducer:
                    raise InvalidGraph(
                        f"{name!r} is declared twice, with different reducers. "
                        "Give it one, in the graph's state."
                    )
        return self._schemas[kind]

    def _schema_of(self, action: Action) -> Schema:
        """A function sees the schema that its first parameter names, or else the graph's."""
        if ROOT in self._fields or not Schema.has_fields(action.takes):
            return self._state
        return self._schema(action.takes)

    def add_node(
        self,
        node: str | NodeFunction,
        action: NodeFunction | None = None,
        *,
        input_schema: Any = None,
        retry_policy: Retry = None,
        timeout: Timeout = None,
        error_handler: Callable[..., Any] | None = None,
        destinations: Collection[str] = (),
        defer: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> Self:
        """Add a function, a compiled graph, a `Remote` or a runnable as a node.

        Args:
            node: The node's name, or the function itself, which then gives the name.
            action: The function, if `node` is a name.
            input_schema: The fields it reads. The default is its first parameter's annotation.
            retry_policy: One policy or several. The first that covers an error applies.
            timeout: The limit on each attempt, in seconds or as a timedelta.
            error_handler: A function to run if the last attempt fails, as in `add_error_edge`.
            destinations: The nodes that its Commands may go to, for drawing.
            defer: Whether it waits until no other node is due.
            metadata: Added to `config["metadata"]` inside the node.

        Raises:
            InvalidGraph: The name is taken or reserved, the function or timeout is invalid, or
                it is a runnable of LangGraph's own, such as `ToolNode`.
        """
        name, given = (node, action) if isinstance(node, str) else (name_of(unbound(node)), node)
        if name in self._nodes or name == END or not name:
            raise InvalidGraph(f"The node name {name!r} is taken or reserved. Choose another.")
        if given is None:
            raise InvalidGraph(f"Node {name!r} has no function: use add_node(name, function).")
        schema = input_schema and self._schema(input_schema)
        if isinstance(given, CompiledStateGraph | Remote):
            given = given.as_node(self._fields)
        elif isinstance(given, Runnable):
            given = as_function(given)
        runs = Action(name, given, retry_policy, timeout)
        destinations = [*destinations, *commanded_destinations(runs.returns)]
        schema = schema or self._schema_of(runs)
        self._nodes[name] = GraphNode(name, runs, schema, defer, destinations, dict(metadata or {}))
        if error_handler:
            handler = f"{name}.error_handler"
            self.add_node(handler, error_handler).add_error_edge(name, handler)
        return self

    def add_sequence(self, nodes: Sequence[NodeFunction | tuple[str, NodeFunction]]) -> Self:
        """Add `nodes`, each a function or a (name, function) pair, with an edge from each to the
        next.

        Raises:
            InvalidGraph: A name is taken or reserved.
        """
        named = [
            node if isinstance(node, tuple) else (name_of(unbound(node)), node) for node in nodes
        ]
        for name, function in named:
            self.add_node(name, function)
        self._edges += pairwise(name for name, _ in named)
        return self

    def add_edge(self, start_key: str | Sequence[str], end_key: str) -> Self:
        """Run `end_key` after `start_key`, or after all of them if `start_key` is a list."""
        if isinstance(start_key, str):
            self._edges.append((start_key, end_key))
        else:
            self._joins.append(Join(frozenset(start_key), end_key))
        return self

    def add_conditional_edges(
        self,
        source: str,
        path: Callable[..., Any],
        path_map: Mapping[Any, str] | Sequence[str] | None = None,
    ) -> Self:
        """After `source`, go where a router says.

        Args:
            source: The node to leave.
            path: A function of the state that returns node names, `Send`s, or keys of `path_map`.
            path_map: Maps the router's results to nodes, or lists the nodes that it may return.
        """
        router = Action(name_of(path), path)
        router.in_place = not router.is_async  # a thread switch would cost ten times the step
        paths = named_destinations(router.returns) if path_map is None else path_map
        ends: Mapping[Hashable, str] | None = None
        if paths is not None:
            ends = dict(paths) if isinstance(paths, Mapping) else {name: name for name in paths}
        self._branches.append((source, Branch(router, self._schema_of(router), ends)))
        return self

    def add_error_edge(self, source: str, target: str) -> Self:
        """If `source` fails its last attempt, run `target(state, error: NodeError)` and go on.

        Raises:
            InvalidGraph: `source` already has an error edge.
        """
        if source in self._error_edges:
            raise InvalidGraph(f"{source!r} already has an error edge. Keep one of the two.")
        self._error_edges[source] = target
        return self

    def set_entry_point(self, key: str) -> Self:
        """Add an edge from START to the node `key`."""
        return self.add_edge(START, key)

    def set_conditional_entry_point(
        self, path: Callable[..., Any], path_map: Mapping[Any, str] | Sequence[str] | None = None
    ) -> Self:
        """Add conditional edges from START, with `path` and `path_map` as for any others."""
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        """Add an edge from the node `key` to END."""
        return self.add_edge(key, END)

    def compile(
        self,
        checkpointer: Saver | None = None,
        *,
        interrupt_before: str | Collection[str] | None = None,
        interrupt_after: str | Collection[str] | None = None,
        name: str = "graph",
    ) -> CompiledStateGraph:
        """Check the graph and return it in a form that runs.

        Args:
            checkpointer: Where threads are stored. Without one, a run cannot be resumed.
            interrupt_before: The nodes to pause before, or "*" for all.
            interrupt_after: The nodes to pause after, or "*" for all.
            name: The graph's name, which is the default role of `as_agent`.

        Raises:
            InvalidGraph: The graph has no entry, names an unknown node, or has a foreign
                checkpointer.
        """
        graph = self._build(name)
        return CompiledStateGraph(
            graph,
            checkpointer,
            graph.breakpoints(interrupt_before),
            graph.breakpoints(interrupt_after),
            self._context_schema,
        )

    def _build(self, name: str) -> Blueprint:
        nodes = {k: replace(n, edges=[], branches=[], joins=[]) for k, n in self._nodes.items()}
        fields, required = dict(self._fields), self._state.required
        model = self._state if self._state.has_rules else None
        graph = Blueprint(name, nodes, fields, self._input, self._output, None, required, model)

        def leads_on(target: str) -> bool:
            if target == START:
                raise InvalidGraph("An edge cannot lead to START. Point it at the first node.")
            return target != END and bool(graph.node(target))

        for source, target in self._edges:
            edges = graph.node(source).edges
            if leads_on(target) and target not in edges:
                edges.append(target)
        for join in dict.fromkeys(self._joins):
            for node in map(graph.node, join.sources):
                if leads_on(join.target):
                    node.joins.append(join)
        for source, branch in self._branches:
            graph.node(source).branches.append(branch)
            for target in (branch.ends or {}).values():
                leads_on(target)
        for source, target in self._error_edges.items():
            leads_on(target)
            graph.node(source).error_edge = graph.node(target).name
        if all(source != START for source, _ in (*self._edges, *self._branches)):
            raise InvalidGraph("The graph has no entry. Add an edge from START.")
        return graph
