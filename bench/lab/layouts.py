"""Turns the name of a topology in a sweep into a topology for a given set of members."""

import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any

from covey.bench.lab.plugins import plug_in
from covey.bench.lab.trial import ROLE
from covey.protocol import ConfigError
from covey.topologies import (
    Chain,
    Custom,
    Hierarchical,
    Mesh,
    RandomGraph,
    Routes,
    SmallWorld,
    Star,
    Topology,
)
from covey.topologies.routes import Graph

LAYOUTS = (
    "star",
    "mesh",
    "hierarchical",
    "hierarchical:FAN_OUT",
    "groups:COUNT",
    "ring",
    "chain",
    "random",
    "random:DEGREE",
    "small-world",
    "small-world:DEGREE",
)


def lay_out(name: str, members: Sequence[str], seed: int = 0) -> Topology:
    kind, colon, number = name.partition(":")
    match kind, int(number) if number.isdecimal() else colon:
        case "star", "":
            return Star()
        case "mesh", "":
            return Mesh()
        case "hierarchical", "":
            return Hierarchical()
        case "chain", "":
            return Chain()
        case "random", "":
            return RandomGraph(seed=seed)
        case "small-world", "":
            return SmallWorld(seed=seed)
        case "random", int(degree) if degree >= 2:
            return RandomGraph(degree=degree, seed=seed)
        case "small-world", int(degree) if degree >= 2 and degree % 2 == 0:
            return SmallWorld(degree=degree, seed=seed)
        case (("random" | "small-world"), _):
            raise ConfigError(f"{name!r} needs a degree of 2 or more, even for a small world.")
        case "ring", "":
            return Custom(edges=list(zip(members, [*members[1:], members[0]], strict=True)))
        case "hierarchical", int(fan_out) if fan_out:
            return Hierarchical(fan_out=fan_out)
        case "groups", int(count) if 0 < count <= len(members):
            return Hierarchical(groups=[members[first::count] for first in range(count)])
        case (("hierarchical" | "groups"), _):
            raise ConfigError(f"{name!r} needs a number from 1 to {len(members)} after a colon.")
    return _users_own(name, members, seed)


def routes_of(topology: Topology, members: Sequence[str]) -> Routes:
    return topology.routes(dict.fromkeys(members, ROLE))


def _seeded(function: Callable[..., Any], members: Sequence[str], seed: int) -> Any:
    """The seed reaches a function by its `seed` parameter, and through the `random` module."""
    options = {"seed": seed} if "seed" in inspect.signature(function).parameters else {}
    before = random.getstate()
    random.seed(seed)
    try:
        given = function(list(members), **options)
        return given if isinstance(given, Topology) else list(given)
    finally:
        random.setstate(before)


def _users_own(name: str, members: Sequence[str], seed: int) -> Topology:
    function = plug_in(name, "topology", LAYOUTS)
    try:
        given = _seeded(function, members, seed)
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
