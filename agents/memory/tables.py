"""The columns that a graph is stored in.

Edges are rows in append-only columns. Edge `e` has two halves: `2e` leaves its subject and
`2e + 1` leaves its object, so `half ^ 1` is the way back. A half's *kind* is its relation, layer
and direction. Times are *ticks*: microseconds since the Unix epoch.
"""

from array import array
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from covey.agents.memory.facts import Entity, Lesson, Passage, Relation

if TYPE_CHECKING:
    Ints: TypeAlias = array[int]
    Floats: TypeAlias = array[float]
else:  # snapshots read these annotations, and Python 3.11 cannot subscript an array
    Ints = Floats = array
Halves: TypeAlias = Ints

# The `until` of an edge that still holds.
FOREVER = 2**62
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TICK = timedelta(microseconds=1)


def to_ticks(moment: datetime) -> int:
    return (moment.astimezone(UTC) - _EPOCH) // _TICK


def from_ticks(ticks: int) -> datetime:
    return _EPOCH + ticks * _TICK


class PastEntity(Struct, array_like=True, gc=False):
    """What an entity was until `until`."""

    until: int
    entity: Entity


@dataclass
class Tables:
    """Everything a graph knows. The rest of `FactGraph` is derived from this."""

    time: int = 0
    relations: dict[str, Relation] = field(default_factory=dict)
    # Relation and layer. Kind `k` is `types[k >> 1]`, walked backwards if `k` is odd.
    types: list[tuple[str, str]] = field(default_factory=list)
    replaced: list[PastEntity] = field(default_factory=list)
    # By node.
    names: list[str] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    importance: Floats = field(default_factory=lambda: array("d"))
    aliases: dict[int, tuple[str, ...]] = field(default_factory=dict)
    descriptions: dict[int, str] = field(default_factory=dict)
    # By half.
    origins: Ints = field(default_factory=lambda: array("i"))
    kinds: Ints = field(default_factory=lambda: array("i"))
    # By edge.
    weights: Floats = field(default_factory=lambda: array("d"))
    since: Ints = field(default_factory=lambda: array("q"))
    until: Ints = field(default_factory=lambda: array("q"))
    passages: list[tuple[Passage, ...]] = field(default_factory=list)
    # When each of an edge's last passages came, for those that came after the edge.
    restated: dict[int, list[int]] = field(default_factory=dict)
    # By folded question.
    lessons: dict[str, Lesson] = field(default_factory=dict)
