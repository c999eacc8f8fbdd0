"""A vertex program in this process, with no bus."""

from collections.abc import Mapping
from typing import Any

from covey.workflows.copies import detached
from covey.workflows.errors import GraphRecursionError
from covey.workflows.vertex.program import Edges, Id, Partition, Program, Superstep, adjacency_of

MAX_SUPERSTEPS = 10_000


def run_vertices(
    program: Program,
    edges: Edges,
    *,
    values: Mapping[Id, Any] | None = None,
    parameters: Any = None,
    directed: bool = True,
    recursion_limit: int = MAX_SUPERSTEPS,
) -> dict[Id, Any]:
    """Run a vertex program in this process, and return each vertex's final value.

    Args:
        program: A subclass of `Vertex`.
        edges: (from, to) or (from, to, weight) tuples. Ids are integers or strings.
        values: Initial values by id. It may add vertices that have no edge.
        parameters: What every vertex reads as `self.parameters`.
        directed: If false, each edge also leads back.
        recursion_limit: The largest number of supersteps.

    Raises:
        InvalidGraph: An edge or id is invalid, or a message is sent to an unknown vertex.
        GraphRecursionError: The program reached `recursion_limit`.
    """
    adjacency = adjacency_of(edges, values or (), directed=directed)
    partition = Partition(program, adjacency, detached(dict(values or {})), list(adjacency))
    outbox: dict[Id, Any] = {}
    aggregated: dict[str, Any] = {}
    for superstep in range(recursion_limit):
        round = Superstep(superstep, len(adjacency), parameters, aggregated)
        outbox, aggregated = partition.step(round, [outbox])
        if not (outbox or partition.awake):
            return partition.values
    raise GraphRecursionError(recursion_limit, [program.__name__])
