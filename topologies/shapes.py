"""The topologies that a fleet can choose. Each turns the ready members into routes.

Wherever a topology names a member it may name a role, which stands for all its replicas.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, product
from typing import Annotated

from msgspec import Meta, Struct

from covey.protocol.names import natural_order
from covey.topologies.routes import Direct, Graph, Routes, Tree


class _MemberIndex:
    """Resolves the names of roles and members to the members that are present."""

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
    """The base of the topologies."""

    @property
    def kind(self) -> str:
        """The name of this topology in a fleet file, such as "star"."""
        return str(self.__struct_config__.tag)

    def routes(self, roles: Mapping[str, str]) -> Routes:
        """Compute the routes among some members.

        Args:
            roles: The role of each member, by the member's id.
        """
        return self._arrange(_MemberIndex(roles)) if roles else Direct(())

    def names(self) -> Iterable[str]:
        """The roles and members that this topology mentions."""
        return ()

    def resting(self, routes: Routes) -> frozenset[str]:
        """The members of `routes` that only relay, unless no other member can do the work."""
        return frozenset()

    def _arrange(self, present: _MemberIndex) -> Routes:
        return Direct(present.everyone)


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
    """Every envelope passes through one hub.

    Args:
        hub: The member or role to use as the hub. If it is not given or not present, the first
            member by name is used.
        relays_work: Whether the hub also takes work.
    """

    def _arrange(self, present: _MemberIndex) -> Routes:
        hub = present.first(self.hub)
        return Tree(hub, {member: hub for member in present.everyone if member != hub})


class Hierarchical(_Relayed, frozen=True, kw_only=True, tag="hierarchical"):
    """A tree: of explicit groups, of workers under named relays, or of even fan-out.

    Args:
        hub: The member or role to use as the root.
        relays_work: Whether the root and the other relays also take work.
        fan_out: The most children of a member, at least 1. With `relays`, it applies only among
            the relays, and the other members are spread over the lowest of them.
        relays: The members or roles that form the upper levels.
        groups: Lists of members or roles. The first member of each, or one that is named in
            `relays`, leads it. The leaders, and members in no group, are children of the root.
    """

    fan_out: Annotated[int, Meta(ge=1)] = 4
    relays: Sequence[str] = ()
    groups: Sequence[Sequence[str]] = ()

    def names(self) -> Iterable[str]:
        return [*super().names(), *self.relays, *(name for group in self.groups for name in group)]

    def _arrange(self, present: _MemberIndex) -> Routes:
        if self.groups:
            return self._by_groups(present)
        root = present.first(self.hub, *self.relays)
        upper = present.named(
            root, *(self.relays if present.named(*self.relays) else present.everyone)
        )
        parents = {child: upper[index // self.fan_out] for index, child in enumerate(upper[1:])}
        branching, placed = set(parents.values()), set(upper)
        lowest = cycle(relay for relay in upper if relay not in branching)
        parents.update(
            (member, next(lowest)) for member in present.everyone if member not in placed
        )
        return Tree(root, parents)

    def _by_groups(self, present: _MemberIndex) -> Routes:
        groups = [group for names in self.groups if (group := present.named(*names))]
        preferred = set(present.named(*self.relays))
        leaders = [next((m for m in group if m in preferred), group[0]) for group in groups]
        root = present.first(self.hub, *leaders)
        parents = dict.fromkeys(present.everyone, root)
        for leader, group in zip(leaders, groups, strict=True):
            parents.update(dict.fromkeys(group, leader))
        parents.update(dict.fromkeys(leaders, root))
        del parents[root]
        return Tree(root, parents)


class Custom(_Relayed, frozen=True, kw_only=True, tag="custom"):
    """Shortest paths over the listed edges. A part that is cut off gets an edge to the hub.

    Args:
        edges: Pairs of members or roles, at least one. Each edge runs both ways.
        hub: The member or role through which clients enter. By default, the first in `edges`.
        relays_work: Whether members that relay also take work.
    """

    edges: Annotated[Sequence[tuple[str, str]], Meta(min_length=1)]

    def names(self) -> Iterable[str]:
        return [*super().names(), *(name for edge in self.edges for name in edge)]

    def _arrange(self, present: _MemberIndex) -> Routes:
        members = present.named(present.first(*self.names()), *present.everyone)
        pairs = (
            pair for a, b in self.edges for pair in product(present.named(a), present.named(b))
        )
        return Graph(members, pairs)


Topology = Mesh | Star | Hierarchical | Custom
"""Any of the topologies that a fleet can choose."""

KINDS: dict[str, type[Topology]] = {
    "mesh": Mesh,
    "star": Star,
    "hierarchical": Hierarchical,
    "custom": Custom,
}
"""The class of each topology, by its name in a fleet file."""
