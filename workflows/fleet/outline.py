"""What a graph can load from a thread, as facts that another process can compare. No I/O."""

from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from msgspec import Struct

from covey.protocol.annotations import hints_of
from covey.protocol.signatures import json_schema
from covey.workflows.graph.plan import Blueprint

# A type with one of these runs code of its own when it is loaded.
_HOOKS = ("__post_init__", "__get_pydantic_core_schema__")


class Outline(Struct, frozen=True):
    has: frozenset[str]  # Its nodes, joins and fields, with their types.
    needs: frozenset[str]  # Its fields that have no default.
    validates: bool  # Whether it may refuse a value for a reason that is not among these facts.

    def covers(self, old: "Outline") -> bool:
        """Whether this graph can load every thread that the old one can."""
        return self.has >= old.has and self.needs <= old.needs and not self.validates


def subgraphs(graph: Blueprint) -> Iterator[tuple[str, Blueprint]]:
    """The nodes that are graphs. One that a node calls from its own code cannot be known."""
    for node in graph.nodes.values():
        if subgraph := getattr(node.action.function, "blueprint", None):
            yield node.name, subgraph


def outline_of(graph: Blueprint) -> Outline:
    parts, seen = list(_parts(graph)), set[type]()
    has = (msgspec.json.encode([name, json_schema(kind)], enc_hook=repr) for name, kind in parts)
    # A type that has no schema could change unseen.
    validates = any(
        _validates(kind, seen) or not (kind is Any or json_schema(kind)) for _, kind in parts
    )
    return Outline(frozenset(map(bytes.decode, has)), frozenset(graph.required), validates)


def _parts(graph: Blueprint) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield from ((("field", name), field.kind) for name, field in graph.fields.items())
    for node in graph.nodes.values():
        yield ("node", node.name), node.action.takes
        yield from ((("join", join.name), Any) for join in node.joins)
        yield from ((("input", node.name, key), f.kind) for key, f in node.schema.fields.items())
    for name, subgraph in subgraphs(graph):
        yield from ((("graph", name, *path), kind) for path, kind in _parts(subgraph))


def _validates(kind: Any, seen: set[type]) -> bool:
    if any(hasattr(kind, hook) for hook in _HOOKS):
        return True
    inner = list(get_args(kind))
    if isinstance(kind, type) and kind not in seen:
        seen.add(kind)
        inner += hints_of(kind).values()
    return any(_validates(part, seen) for part in inner)
