"""What one round of a workload sends. Closed forms and the simulation both start from this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from covey.bench.lab.trial import CLIENT
from covey.topologies import Routes


@dataclass(frozen=True)
class Call:
    """A call to one member, with `size` bytes there and `reply` bytes back."""

    target: str
    method: str
    size: int
    reply: int


@dataclass(frozen=True)
class Gather:
    method: str
    size: int
    reply: int
    reducer: str = ""
    grows: bool = False  # a merged answer is as large as all its parts, not as one
    thinks: bool = True
    merge_thinks: bool = True
    nested: "Callable[[str], Plan] | None" = None  # what a member sends before it answers


@dataclass(frozen=True)
class Broadcast:
    topic: str
    size: int


Exchange = Call | Gather | Broadcast
# Steps in order. The exchanges of one step run at the same time.
Plan = Sequence[Sequence[Exchange]]


def closed_form(plan: Plan, routes: Routes, source: str = CLIENT) -> int:
    """How many envelopes cross an edge when `source` carries out `plan`."""
    return sum(_envelopes(exchange, routes, source) for step in plan for exchange in step)


def _envelopes(exchange: Exchange, routes: Routes, source: str) -> int:
    if isinstance(exchange, Call):
        return 2 * _distance(routes, source, exchange.target)
    # A scatter spans the fleet with a tree: one edge into each member but its source.
    edges = len(routes.members) - (source != CLIENT)
    if isinstance(exchange, Broadcast):
        return 2 * edges
    nested = exchange.nested
    inner = sum(closed_form(nested(m), routes, m) for m in routes.members) if nested else 0
    if routes.entry is None:
        # With no relay to merge on the way, the source has one member merge afterwards.
        return inner + 2 * edges + 2 * bool(exchange.reducer)
    if exchange.reducer:
        return inner + 2 * edges
    return inner + edges + sum(_distance(routes, source, member) for member in routes.members)


def _distance(routes: Routes, source: str, target: str) -> int:
    return len(routes.path(source, target)) - 1
