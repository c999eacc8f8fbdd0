"""The topologies that a fleet can choose. Each turns the ready members into routes.

Wherever a topology names a member it may name a role, which stands for all its replicas.
"""

import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations, cycle, pairwise, product
from typing import Annotated

from msgspec import Meta, Struct, ValidationError, json

from covey.protocol import ConfigError, suggest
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


class _Generated(_Relayed, frozen=True, kw_only=True):
    """A graph that is worked out from the members in order of name, with the hub first."""

    def _arrange(self, present: _MemberIndex) -> Routes:
        members = present.named(present.first(self.hub), *present.everyone)
        return Graph(members, ((members[a], members[b]) for a, b in self._edges(len(members))))

    def _edges(self, size: int) -> Iterable[tuple[int, int]]:
        return pairwise(range(size))


class Chain(_Generated, frozen=True, tag="chain"):
    """Each member is linked to the next by name.

    Args:
        hub: The member or role at the end where clients enter.
        relays_work: Whether members that relay also take work.
    """


# Every process works the graph out for itself. Of the generator's methods only `random` is
# promised to give the same numbers in every version of Python, so these shapes use no other.
class RandomGraph(_Generated, frozen=True, kw_only=True, tag="random"):
    """A random tree, which keeps the members connected, with further edges drawn at random.

    Args:
        hub: The member or role through which clients enter.
        relays_work: Whether members that relay also take work.
        degree: The mean number of neighbours, as far as the number of members allows.
        seed: The same seed and members give the same graph.
    """

    degree: Annotated[int, Meta(ge=2)] = 3
    seed: int = 0

    def _edges(self, size: int) -> Iterable[tuple[int, int]]:
        draw = random.Random(self.seed).random
        if self.degree >= size - 1:
            return combinations(range(size), 2)
        edges = {(int(draw() * member), member) for member in range(1, size)}
        while len(edges) < size * self.degree // 2:
            a, b = sorted((int(draw() * size), int(draw() * size)))
            if a != b:
                edges.add((a, b))
        return sorted(edges)


class SmallWorld(_Generated, frozen=True, kw_only=True, tag="small-world"):
    """A Watts-Strogatz graph. The outer ring is never rewired, so the members stay connected.

    Args:
        hub: The member or role through which clients enter.
        relays_work: Whether members that relay also take work.
        degree: How many of the nearest members on the ring each is linked to. It is even.
        rewire: The chance that an edge other than the ring's is moved to a random member.
        seed: The same seed and members give the same graph.
    """

    degree: Annotated[int, Meta(ge=2, multiple_of=2)] = 4
    rewire: Annotated[float, Meta(ge=0, le=1)] = 0.2
    seed: int = 0

    def _edges(self, size: int) -> Iterable[tuple[int, int]]:
        draw = random.Random(self.seed).random
        steps = range(1, min(self.degree, size) // 2 + 1)
        lattice = [(step, a, (a + step) % size) for step in steps for a in range(size)]
        edges = {frozenset((a, b)) for _, a, b in lattice}
        for step, a, b in lattice:
            if step > 1 and draw() < self.rewire:
                old, new = frozenset((a, b)), frozenset((a, int(draw() * size)))
                if len(new) == 2 and old in edges and new not in edges:
                    edges ^= {old, new}
        return sorted((min(edge), max(edge)) for edge in edges)


Topology = Mesh | Star | Hierarchical | Chain | RandomGraph | SmallWorld | Custom
"""Any of the topologies that a fleet can choose."""

KINDS: dict[str, type[Topology]] = {
    "mesh": Mesh,
    "star": Star,
    "hierarchical": Hierarchical,
    "chain": Chain,
    "random": RandomGraph,
    "small-world": SmallWorld,
    "custom": Custom,
}
"""The class of each topology, by its name in a fleet file."""


def topology_named(topology: str | Topology) -> Topology:
    """Refuses one that could not be read back, since no process could then join its fleet."""
    if isinstance(topology, Topology):
        try:
            json.decode(json.encode(topology), type=Topology)
        except (TypeError, ValidationError) as error:
            raise ConfigError(f"The topology is not valid: {error}. Correct the value.") from None
        return topology
    name, plain = str(topology).lower(), [kind for kind in KINDS if kind != "custom"]
    if name not in plain:
        raise ConfigError(f"{topology!r} is not a topology. {suggest(name, plain)}")
    return KINDS[name]()  # type: ignore[call-arg]


def checked(topology: Topology, known: Collection[str]) -> Topology:
    """Refuse names that are not `known`."""
    for name in topology.names():
        if name not in known:
            raise ConfigError(f"{name!r} is neither a role nor a member. {suggest(name, known)}")
    return topology
