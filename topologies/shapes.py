"""The topologies that a fleet can choose. Each turns the ready members into routes.

Wherever a topology names a member it may name a role, which stands for all its replicas.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, product
from typing import Annotated

from msgspec import Meta, Struct

from covey.protocol.names import natural_order
from covey.topologies.routes import Direct, Graph, Routes, Tree


class _Roster:
    def __init__(self, roles: Mapping[str, str]) -> None:
        self.everyone = sorted(roles, key=natural_order)
        self._named: dict[str, list[str]] = {}
        for member in self.everyone:
            self._named.setdefault(roles[member], []).append(member)
            self._named.setdefault(member, [member])

    def named(self, *names: str) -> list[str]:
        """The present members that `names` stand for, in order, each once."""
        return list(dict.fromkeys(m for name in names for m in self._named.get(name, ())))

    def first(self, *names: str) -> str:
        return (self.named(*names) or self.everyone)[0]


class Shape(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def routes(self, roles: Mapping[str, str]) -> Routes:
        """Routes among the given members. `roles` maps each one's id to its role."""
        return self._arrange(_Roster(roles)) if roles else Direct(())

    def names(self) -> Iterable[str]:
        """The roles and members that this topology mentions."""
        return ()

    def resting(self, routes: Routes) -> frozenset[str]:
        """The members that only relay."""
        return frozenset()

    def _arrange(self, roster: _Roster) -> Routes:
        return Direct(roster.everyone)


class Mesh(Shape, frozen=True, tag="mesh"):
    """Every member talks to every other directly."""


class _Relayed(Shape, frozen=True, kw_only=True):
    hub: str = ""
    relays_work: bool = True

    def names(self) -> Iterable[str]:
        return [self.hub] if self.hub else []

    def resting(self, routes: Routes) -> frozenset[str]:
        return frozenset() if self.relays_work else routes.relays


class Star(_Relayed, frozen=True, tag="star"):
    """Everything passes through one hub."""

    def _arrange(self, roster: _Roster) -> Routes:
        hub = roster.first(self.hub)
        return Tree(hub, {member: hub for member in roster.everyone if member != hub})


class Hierarchical(_Relayed, frozen=True, kw_only=True, tag="hierarchical"):
    """A tree: of explicit groups, of workers under named relays, or of even fan-out."""

    fan_out: Annotated[int, Meta(ge=1)] = 4
    relays: Sequence[str] = ()
    groups: Sequence[Sequence[str]] = ()

    def names(self) -> Iterable[str]:
        return [*super().names(), *self.relays, *(name for group in self.groups for name in group)]

    def _arrange(self, roster: _Roster) -> Routes:
        if self.groups:
            return self._by_groups(roster)
        root = roster.first(self.hub, *self.relays)
        upper = roster.named(
            root, *(self.relays if roster.named(*self.relays) else roster.everyone)
        )
        parents = {child: upper[index // self.fan_out] for index, child in enumerate(upper[1:])}
        branching, placed = set(parents.values()), set(upper)
        lowest = cycle(relay for relay in upper if relay not in branching)
        parents.update((member, next(lowest)) for member in roster.everyone if member not in placed)
        return Tree(root, parents)

    def _by_groups(self, roster: _Roster) -> Routes:
        groups = [group for names in self.groups if (group := roster.named(*names))]
        preferred = set(roster.named(*self.relays))
        leaders = [next((m for m in group if m in preferred), group[0]) for group in groups]
        root = roster.first(self.hub, *leaders)
        parents = dict.fromkeys(roster.everyone, root)
        for leader, group in zip(leaders, groups, strict=True):
            parents.update(dict.fromkeys(group, leader))
        parents.update(dict.fromkeys(leaders, root))
        del parents[root]
        return Tree(root, parents)


class Custom(_Relayed, frozen=True, kw_only=True, tag="custom"):
    """Shortest paths over the listed edges, each of which runs both ways."""

    edges: Annotated[Sequence[tuple[str, str]], Meta(min_length=1)]

    def names(self) -> Iterable[str]:
        return [*super().names(), *(name for edge in self.edges for name in edge)]

    def _arrange(self, roster: _Roster) -> Routes:
        members = roster.named(roster.first(*self.names()), *roster.everyone)
        pairs = (pair for a, b in self.edges for pair in product(roster.named(a), roster.named(b)))
        return Graph(members, pairs)


Topology = Mesh | Star | Hierarchical | Custom

KINDS: dict[str, type[Topology]] = {
    "mesh": Mesh,
    "star": Star,
    "hierarchical": Hierarchical,
    "custom": Custom,
}
