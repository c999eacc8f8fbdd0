"""Routing tables: for each source and target, the member that an envelope is handed to next."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property


class Routes(ABC):
    """The edges among a set of members, and the paths over them.

    Any id that is not a member, such as a client's, sends and receives through the entry.

    Attributes:
        members: The ids of the members.
        entry: The hub or root, or None in a mesh, where everyone is reached directly.
    """

    def __init__(self, members: Iterable[str], entry: str | None) -> None:
        self.members = tuple(members)
        self.entry = entry
        self._inside = frozenset(self.members)

    @abstractmethod
    def neighbours(self, member: str) -> Sequence[str]:
        """The members that share an edge with `member`."""

    @abstractmethod
    def _step(self, source: str, target: str) -> str:
        """The next hop between two different members."""

    def next_hop(self, source: str, target: str) -> str:
        """Return the id to which `source` hands an envelope that is addressed to `target`."""
        entry = self.entry
        if entry is None or source == target:
            return target
        if source not in self._inside:
            return entry
        if target not in self._inside:
            return target if source == entry else self._step(source, entry)
        return self._step(source, target)

    def path(self, source: str, target: str) -> list[str]:
        """List every id that an envelope visits from `source` to `target`, both included."""
        path = [source]
        while path[-1] != target:
            path.append(self.next_hop(path[-1], target))
        return path

    def branches(self, source: str, targets: Iterable[str]) -> dict[str, list[str]]:
        """Group `targets` by the next hop from `source` toward each of them."""
        branches: dict[str, list[str]] = {}
        for target in targets:
            branches.setdefault(self.next_hop(source, target), []).append(target)
        return branches

    def edges(self) -> list[tuple[str, str]]:
        """Each edge once, from the member that is listed first."""
        rank = {member: index for index, member in enumerate(self.members)}
        return [(a, b) for a in self.members for b in self.neighbours(a) if rank[a] < rank[b]]

    @cached_property
    def relays(self) -> frozenset[str]:
        """The members that carry other members' envelopes, the hub or root included."""
        if self.entry is None:
            return frozenset()
        return frozenset(m for m in self.members if m == self.entry or len(self.neighbours(m)) > 1)


class Direct(Routes):
    """An edge between every pair."""

    def __init__(self, members: Iterable[str]) -> None:
        super().__init__(members, entry=None)

    def neighbours(self, member: str) -> Sequence[str]:
        return [other for other in self.members if other != member]

    def _step(self, source: str, target: str) -> str:
        return target


class Tree(Routes):
    """Up to the common ancestor, then down."""

    def __init__(self, root: str, parents: Mapping[str, str]) -> None:
        super().__init__([root, *parents], entry=root)
        self.parents = parents
        self._neighbours: dict[str, list[str]] = {root: []}
        self._neighbours.update((child, [parent]) for child, parent in parents.items())
        for child, parent in parents.items():
            self._neighbours[parent].append(child)

    def neighbours(self, member: str) -> Sequence[str]:
        return self._neighbours[member]

    def _step(self, source: str, target: str) -> str:
        while (parent := self.parents.get(target)) is not None:
            if parent == source:
                return target
            target = parent
        return self.parents[source]


class Graph(Routes):
    """Shortest paths over given edges. A part that is cut off gets an edge to the entry."""

    def __init__(self, members: Sequence[str], edges: Iterable[tuple[str, str]]) -> None:
        super().__init__(members, entry=members[0])
        self._neighbours: dict[str, dict[str, None]] = {member: {} for member in members}
        for a, b in edges:
            self._link(a, b)
        self.bridged: list[str] = []
        reached = set(self._distances(members[0]))
        for member in members:
            if member not in reached:
                reached.update(self._distances(member))
                self._link(members[0], member)
                self.bridged.append(member)
        self._toward: dict[str, dict[str, int]] = {}

    def neighbours(self, member: str) -> Sequence[str]:
        return list(self._neighbours[member])

    def _link(self, a: str, b: str) -> None:
        if a != b:
            self._neighbours[a][b] = self._neighbours[b][a] = None

    def _distances(self, target: str) -> dict[str, int]:
        distances, frontier = {target: 0}, deque([target])
        while frontier:
            nearer = frontier.popleft()
            for member in self._neighbours[nearer]:
                if member not in distances:
                    distances[member] = distances[nearer] + 1
                    frontier.append(member)
        return distances

    def _step(self, source: str, target: str) -> str:
        if target not in self._toward:
            self._toward[target] = self._distances(target)
        # Ties always break the same way, so the paths from one source form a tree.
        return min(self._neighbours[source], key=self._toward[target].__getitem__)
