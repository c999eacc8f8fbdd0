"""What a search asks, and what it answers."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from covey.agents.memory.errors import InvalidQuery
from covey.agents.memory.facts import Edge

MAX_HOPS = 12
MAX_LIMIT = 10_000
MAX_QUESTION = 2_000
MAX_OFFSET = 1_000_000

Direction = Literal["both", "out", "in"]
Reason = Literal["layer", "relation", "hops", "threshold"]


class Query(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A search from an entity, from a question, or both.

    Attributes:
        start: The name or alias of the entity to start from.
        question: A question in words, which names an entity unless `start` does.
        relations: The relation types that a path may use.
        via: The type of each step in turn. ">wrote" goes only from subject to object, and "<wrote"
            only back.
        hops: The most steps in a path.
        threshold: The lowest score that a path may have.
        direction: Which way edges may be followed.
        layers: The layers that a path may enter, or ["*"] for all.
        at: A past moment at which to search.
        limit: The most paths to return.
        explain: Whether to report the steps that each rule refused.
        offset: How many paths to skip. An answer's `next_offset` continues it.
        revisit: Whether a chain may pass an entity twice. By default a question's may, unless it
            asks for others, and a `via` may only when it comes with a question.

    Raises:
        InvalidQuery: There is no start and no question, or a field is out of range.
    """

    start: str | None = None
    question: str | None = None
    relations: Sequence[str] | None = None
    via: Sequence[str] = ()
    hops: int = 3
    threshold: float = 0.1
    direction: Direction = "both"
    layers: Sequence[str] | None = None
    at: datetime | None = None
    limit: int = 20
    explain: bool = False
    offset: int = 0
    revisit: bool | None = None

    def __post_init__(self) -> None:
        if not self.start and not self.question:
            raise InvalidQuery("A query needs a `start` entity or a `question`.")
        for name in ("relations", "via", "layers"):
            if isinstance(getattr(self, name), str):
                raise InvalidQuery(f"`{name}` must be a list of names, not one string.")
        if self.direction not in ("both", "out", "in"):
            raise InvalidQuery(f"`direction` is {self.direction!r}. Use 'both', 'out' or 'in'.")
        for name, value, low, high in (
            ("`hops`", self.hops, 1, MAX_HOPS),
            ("`threshold`", self.threshold, 0, 1),
            ("`limit`", self.limit, 1, MAX_LIMIT),
            ("`offset`", self.offset, 0, MAX_OFFSET),
            ("The length of `via`", len(self.via), 0, MAX_HOPS),
            ("The length of the question", len(self.question or ""), 0, MAX_QUESTION),
        ):
            if not low <= value <= high:
                raise InvalidQuery(f"{name} must be from {low} to {high:,}, but is {value:,}.")


class Path(Struct):
    """A way from the start to `entity`. `score` multiplies its weights and importances."""

    entity: str
    score: float
    edges: list[Edge]

    def __str__(self) -> str:
        return "; ".join(map(str, self.edges))


class Pruned(Struct):
    """How many steps one rule refused, and a few of them as the paths they would have made."""

    count: int = 0
    examples: list[Path] = field(default_factory=list)


class Interpretation(Struct):
    """One way to read a question.

    Attributes:
        via: Its chain of relations, in the form of `Query.via`.
        reading: The chain in words.
        confidence: How likely it is to be what was meant, from 0 to 1.
        paths: The first few of its results.
    """

    via: list[str]
    reading: str
    confidence: float
    paths: list[Path] = field(default_factory=list)


class Answer(Struct):
    """The best paths from `start`. For a question, one for each result of its likeliest reading.

    Attributes:
        start: The entity that the paths leave.
        paths: The paths, best first.
        chains: The ways a question was read, likeliest first, each in the form of `Query.via`.
        pruned: With `explain`, the steps that each rule refused.
        complete: False if the search gave up at its work limit. The paths are then still the best,
            but there may be more.
        reading: The chain that the paths follow, in words.
        confidence: How likely that reading is to be what was meant, from 0 to 1. It is 0 if no
            reading fits, and None if no wording had to be read.
        others: Less likely readings, with their own results.
        next_offset: If the list was cut at `limit`, the `offset` that continues it.
        relations: If a question has no answer, the steps that lead from `start`.
        note: If a question has no answer, a sentence that says so.
    """

    start: str
    paths: list[Path]
    chains: list[list[str]] = field(default_factory=list)
    pruned: dict[Reason, Pruned] = field(default_factory=dict)
    complete: bool = True
    reading: str = ""
    confidence: float | None = None
    others: list[Interpretation] = field(default_factory=list)
    next_offset: int | None = None
    relations: list[str] = field(default_factory=list)
    note: str = ""
