"""Keeps a graph acyclic as edges are added, without walking all of it for each."""

from collections.abc import Iterator

from covey.workflows.errors import CycleError

_SPACING = 1 << 512

# The vertices found, each with the one it was reached from, and the nearest rank beyond them.
_Found = tuple[dict[str, str], int | None]


class TopologicalOrder:
    """Ranks rise along every edge, so an edge that agrees with them closes no cycle.

    For one that disagrees, two searches take turns: forward from its target and back from its
    source, each only among the ranks in between. The first to finish has found what must move.
    """

    def __init__(self) -> None:
        self._ranks: dict[str, int] = {}
        self.successors: dict[str, list[str]] = {}
        self.predecessors: dict[str, list[str]] = {}

    def add(self, name: str) -> None:
        self._ranks[name] = len(self._ranks) * _SPACING
        self.successors[name], self.predecessors[name] = [], []

    def link(self, source: str, target: str) -> None:
        if source == target:
            raise CycleError([source, source])
        if self._ranks[source] >= self._ranks[target]:
            self._reorder(source, target)
        self.successors[source].append(target)
        self.predecessors[target].append(source)

    def unlink(self, source: str, target: str) -> None:
        """Take back the latest edge."""
        self.successors[source].pop()
        self.predecessors[target].pop()

    def _reorder(self, source: str, target: str) -> None:
        searches = [
            (self._search(target, source, 1), source, 1),
            (self._search(source, target, -1), target, -1),
        ]
        while True:
            for search, anchor, direction in searches:
                if found := next(search):
                    if not self._move(found, anchor, direction):
                        self._spread_out()
                        self._reorder(source, target)
                    return

    def _search(self, start: str, goal: str, direction: int) -> Iterator[_Found | None]:
        """Yields None after each edge it follows, then what it found."""
        edges = self.successors if direction > 0 else self.predecessors
        limit = self._ranks[goal] * direction
        parents, stack, beyond = {start: ""}, [start], None
        while stack:
            name = stack.pop()
            for other in edges[name]:
                rank = self._ranks[other] * direction
                if other == goal:
                    path = [goal, name]
                    while path[-1] != start:
                        path.append(parents[path[-1]])
                    path = path[::-direction]  # from the new edge's target to its source
                    raise CycleError([path[-1], *path])
                if rank > limit:
                    beyond = rank if beyond is None else min(beyond, rank)
                elif other not in parents:
                    parents[other] = name
                    stack.append(other)
                yield None
        yield parents, beyond

    def _move(self, found: _Found, anchor: str, direction: int) -> bool:
        """Put the vertices just past `anchor`, in their present order, if there is room."""
        names, beyond = found
        rank = self._ranks[anchor] * direction
        step = _SPACING if beyond is None else (beyond - rank) // (len(names) + 3)
        if step:
            for name in sorted(names, key=self._ranks.__getitem__, reverse=direction < 0):
                rank += step
                self._ranks[name] = rank * direction
        return bool(step)

    def _spread_out(self) -> None:
        names = sorted(self._ranks, key=self._ranks.__getitem__)
        self._ranks = {name: place * _SPACING for place, name in enumerate(names)}
