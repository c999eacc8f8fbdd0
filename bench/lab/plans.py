"""What one round of a workload sends. Closed forms and the simulation both start from this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from covey.bench.lab.trial import CLIENT
from covey.topologies import Routes


@dataclass(frozen=True)
class Call:
    """A call to one member, as part of a plan.

    Args:
        target: The id of the member.
        method: The handler that is called.
        size: The bytes in the request's payload.
        reply: The bytes in the reply's payload.
    """

    target: str
    method: str
    size: int
    reply: int


@dataclass(frozen=True)
class Gather:
    """A request to every member and the collection of their answers, as part of a plan.

    Args:
        method: The handler that is called.
        size: The bytes in the request's payload.
        reply: The bytes in each member's answer.
        reducer: The reducer that merges the answers, if there is one.
        grows: Whether a merged answer is as large as all its parts, instead of as one.
        thinks: Whether the handler calls `Seat.think`.
        merge_thinks: Whether the reducer calls `Seat.think`.
        nested: Given a member's id, returns what that member sends before it answers.
    """

    method: str
    size: int
    reply: int
    reducer: str = ""
    grows: bool = False
    thinks: bool = True
    merge_thinks: bool = True
    nested: "Callable[[str], Plan] | None" = None


@dataclass(frozen=True)
class Broadcast:
    """A broadcast to every member, as part of a plan.

    Args:
        topic: The topic that is broadcast.
        size: The bytes in the payload.
    """

    topic: str
    size: int


Exchange = Call | Gather | Broadcast
Plan = Sequence[Sequence[Exchange]]
"""The steps of a round, in order. The exchanges of one step run at the same time."""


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
