"""A vertex program, and one partition of the graph that it runs on. No I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar, get_args, get_origin
from zlib import crc32

from msgspec import Struct

from covey.workflows.copies import SCALARS, detached
from covey.workflows.errors import InvalidGraph
from covey.workflows.faults import UserCodeGuard, add_note

Id = int | str
Value = TypeVar("Value")
Message = TypeVar("Message")

Combine = Callable[[Any, Any], Any]
Edges = Iterable[tuple[Id, Id] | tuple[Id, Id, float]]
Adjacency = dict[Id, dict[Id, float]]
Mail = dict[Id, list[Any]]


class Vertex(Generic[Value, Message]):
    """Subclass it and write `compute`. Only `value` is kept between supersteps."""

    # Merges two messages to one vertex. It must be associative and commutative.
    combine: ClassVar[Combine | None] = None
    # For each name, how the values given to `aggregate` in one superstep are merged.
    aggregators: ClassVar[Mapping[str, Combine]] = {}

    id: Id
    value: Value
    edges: Mapping[Id, float]  # target: weight
    superstep: int
    vertex_count: int
    parameters: Any
    aggregated: Mapping[str, Any]  # from the superstep before

    def __init__(self) -> None:
        self._halted = False
        self._outbox: dict[Id, Any] = {}
        self._aggregates: dict[str, Any] = {}
        self._combine = type(self).combine

    def compute(self, messages: Sequence[Message]) -> None:
        """Called on every vertex in superstep 0, then on each that is awake or has messages."""
        raise NotImplementedError

    def send(self, target: Id, message: Message) -> None:
        """Send `message` to the vertex `target`, which receives it in the next superstep."""
        self._send((target,), message)

    def send_to_neighbours(self, message: Message) -> None:
        """Send `message` along every outgoing edge."""
        self._send(self.edges, message)

    def _send(self, targets: Iterable[Id], message: Message) -> None:
        outbox, combine = self._outbox, self._combine
        if type(message) not in SCALARS:
            # Each receiver gets a copy, as it does on a fleet and after a rollback.
            for target in targets:
                own = detached(message)
                if combine:
                    outbox[target] = combine(outbox[target], own) if target in outbox else own
                else:
                    outbox.setdefault(target, []).append(own)
        elif combine:
            for target in targets:
                outbox[target] = combine(outbox[target], message) if target in outbox else message
        else:
            for target in targets:
                outbox.setdefault(target, []).append(message)

    def vote_to_halt(self) -> None:
        """Sleep until a message arrives. The program ends when all sleep and none is in flight."""
        self._halted = True

    def aggregate(self, name: str, value: Any) -> None:
        """Merge `value` into the aggregate `name`, which all vertices read in the next superstep.

        Raises:
            InvalidGraph: `name` is not in `aggregators`.
        """
        merge_aggregates(type(self), self._aggregates, {name: detached(value)})


_AGGREGATOR = UserCodeGuard("An aggregator")

Program = type[Vertex[Any, Any]]


def declared_types(program: Program) -> tuple[Any, Any]:
    """The types of its values and messages, as in `class Rank(Vertex[float, float])`."""
    bases = (base for kind in program.__mro__ for base in vars(kind).get("__orig_bases__", ()))
    given = next((get_args(b) for b in bases if issubclass(get_origin(b) or object, Vertex)), ())
    value, message = given if len(given) == 2 else (Any, Any)
    return tuple(Any if isinstance(kind, TypeVar) else kind for kind in (value, message))  # type: ignore[return-value]


def merge_aggregates(program: Program, into: dict[str, Any], more: Mapping[str, Any]) -> None:
    for name, value in more.items():
        if name not in program.aggregators:
            raise InvalidGraph(f"{program.__name__} has no aggregator {name!r}. Declare it.")
        with _AGGREGATOR:
            into[name] = program.aggregators[name](into[name], value) if name in into else value


def adjacency_of(edges: Edges, vertices: Iterable[Id], *, directed: bool) -> Adjacency:
    adjacency: Adjacency = {vertex: {} for vertex in vertices}
    for edge in edges:
        match edge:
            case (source, target):
                weight: float = 1.0
            case (source, target, int() | float() as weight):
                pass
            case _:
                raise InvalidGraph(
                    f"{edge!r:.80} is no edge. Use (from, to) or (from, to, weight)."
                )
        leaving = adjacency.setdefault(source, {})
        if leaving.setdefault(target, weight) != weight:
            raise InvalidGraph(f"The edge {source!r} -> {target!r} has two weights. Keep one.")
        returning = adjacency.setdefault(target, {})
        if not directed:
            returning[source] = weight
    for vertex in adjacency:
        if type(vertex) not in (int, str):
            raise InvalidGraph(f"{vertex!r:.80} is no vertex id. Use integers or strings.")
    return adjacency


def owner(vertex: Id, partitions: int) -> int:
    """The same in every process, which `hash` of a string is not."""
    return crc32(str(vertex).encode(errors="replace")) % partitions


def split(by_vertex: Mapping[Id, Any], partitions: int) -> list[dict[Id, Any]]:
    parts: list[dict[Id, Any]] = [{} for _ in range(partitions)]
    for vertex, item in by_vertex.items():
        parts[owner(vertex, partitions)][vertex] = item
    return parts


class Superstep(Struct, frozen=True):
    """What every vertex may know in one superstep."""

    superstep: int
    vertex_count: int
    parameters: Any
    aggregated: dict[str, Any]


class Partition:
    def __init__(
        self, program: Program, adjacency: Adjacency, values: dict[Id, Any], awake: list[Id]
    ) -> None:
        self.program, self.adjacency, self.values, self.awake = program, adjacency, values, awake

    def step(
        self, round: Superstep, deliveries: Iterable[Mapping[Id, Any]]
    ) -> tuple[dict[Id, Any], dict[str, Any]]:
        """Run one superstep on the outboxes sent here. Gives its own outbox and aggregates."""
        with UserCodeGuard(self.program.__name__):
            return self._compute(round, self._sort(deliveries))

    def _compute(self, round: Superstep, inbox: Mail) -> tuple[dict[Id, Any], dict[str, Any]]:
        # One object stands for each vertex in turn, so a vertex costs only its value and edges.
        vertex = self.program()
        vertex.superstep, vertex.vertex_count = round.superstep, round.vertex_count
        vertex.parameters, vertex.aggregated = detached(round.parameters), round.aggregated
        adjacency, values, awake = self.adjacency, self.values, []
        for id in dict.fromkeys([*self.awake, *inbox]):
            if id not in adjacency:
                raise InvalidGraph(f"A message was sent to {id!r}, which is not a vertex. Add it.")
            vertex.id, vertex.value, vertex.edges = id, values.get(id), adjacency[id]
            vertex._halted = False
            try:
                vertex.compute(inbox.get(id, ()))
            except Exception as error:
                add_note(error, f"At vertex {id!r}, superstep {round.superstep}.")
                raise
            values[id] = vertex.value
            if not vertex._halted:
                awake.append(id)
        self.awake = awake
        return vertex._outbox, vertex._aggregates

    def _sort(self, deliveries: Iterable[Mapping[Id, Any]]) -> Mail:
        inbox: Mail = {}
        combine = self.program.combine
        for delivery in deliveries:
            for id, sent in delivery.items():
                if not combine:
                    inbox.setdefault(id, []).extend(sent)
                else:
                    inbox[id] = [combine(inbox[id][0], sent) if id in inbox else sent]
        return inbox
