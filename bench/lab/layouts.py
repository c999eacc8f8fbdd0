"""Turns the name of a topology in a sweep into a topology for a given set of members."""

from collections.abc import Sequence

from covey.bench.lab.plugins import plug_in
from covey.bench.lab.trial import ROLE
from covey.protocol import ConfigError
from covey.topologies import Custom, Hierarchical, Mesh, Routes, Star, Topology
from covey.topologies.routes import Graph

LAYOUTS = ("star", "mesh", "hierarchical", "hierarchical:FAN_OUT", "groups:COUNT", "ring")


def lay_out(name: str, members: Sequence[str]) -> Topology:
    kind, colon, number = name.partition(":")
    match kind, int(number) if number.isdecimal() else colon:
        case "star", "":
            return Star()
        case "mesh", "":
            return Mesh()
        case "hierarchical", "":
            return Hierarchical()
        case "ring", "":
            return Custom(edges=list(zip(members, [*members[1:], members[0]], strict=True)))
        case "hierarchical", int(fan_out) if fan_out:
            return Hierarchical(fan_out=fan_out)
        case "groups", int(count) if 0 < count <= len(members):
            return Hierarchical(groups=[members[first::count] for first in range(count)])
        case (("hierarchical" | "groups"), _):
            raise ConfigError(f"{name!r} needs a number from 1 to {len(members)} after a colon.")
    return _users_own(name, members)


def routes_of(topology: Topology, members: Sequence[str]) -> Routes:
    return topology.routes(dict.fromkeys(members, ROLE))


def _users_own(name: str, members: Sequence[str]) -> Topology:
    function = plug_in(name, "topology", LAYOUTS)
    try:
        given = function(list(members))
        made = given if isinstance(given, Topology) else Custom(edges=[(a, b) for a, b in given])
        strangers = set(made.names()) - {ROLE, *members}
    except Exception as error:
        raise ConfigError(
            f"{name} failed for {len(members)} members: {error!r}. It must take the list of "
            "members, and return pairs of them or a topology."
        ) from error
    if strangers:
        raise ConfigError(f"{name} names {strangers.pop()!r}. Use only the members it is given.")
    routes = routes_of(made, members)
    if isinstance(routes, Graph) and routes.bridged:
        raise ConfigError(f"In {name} no edges lead to {routes.bridged[0]}. Add some.")
    return made
