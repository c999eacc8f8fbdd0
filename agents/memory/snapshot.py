"""A graph as bytes, and a graph with something erased."""

from array import array
from dataclasses import replace
from itertools import compress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from covey.agents.memory.facts import (
    MAX_ALIASES,
    MAX_TEXT,
    Lesson,
    Match,
    Purge,
    fold,
    statement,
    tokens,
)
from covey.agents.memory.graph import FactGraph
from covey.agents.memory.tables import Tables
from covey.protocol import CoveyError

# Format 2 adds lessons and passages' times, and takes straight and curly apostrophes for the same.
FORMAT = 2


class UnreadableSnapshot(CoveyError):
    """The bytes are damaged, or were written by a later covey."""


def dump(graph: FactGraph) -> bytes:
    return msgspec.msgpack.encode((FORMAT, graph.tables), enc_hook=_encode_column)


def load(data: bytes) -> FactGraph:
    try:
        format, body = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
        if format not in (1, FORMAT):
            raise UnreadableSnapshot(
                f"The snapshot has format {format}, and this covey reads {FORMAT}. Upgrade covey."
            )
        graph = FactGraph(msgspec.msgpack.decode(body, type=Tables, dec_hook=_decode_column))
        return graph if len(graph.nodes) == len(graph.tables.names) else _merged(graph)
    except (msgspec.DecodeError, LookupError, ValueError) as error:
        # Damaged columns may still decode, and fail only when they are indexed.
        raise UnreadableSnapshot(f"This is not a whole snapshot of a memory: {error}.") from error


def without(graph: FactGraph, purge: Purge) -> FactGraph:
    """A graph that never held what `purge` names.

    The passages of an erased fact state it, so they go from every other fact as well. So do the
    record of where it came from, and any entity that nothing else mentions or describes.
    """
    tables = graph.tables
    names, origins = tables.names, np.asarray(tables.origins).reshape(-1, 2)
    kinds = np.asarray(tables.kinds).reshape(-1, 2)
    matches = [*purge.facts]
    matches += [match for name in purge.entities for match in (Match(name), Match(object=name))]
    erased = sorted({edge for match in matches for edge in graph.matching(match)})
    # The nodes that record where the erased facts came from.
    records = [
        statement(names[origins[e, 0]], tables.types[kinds[e, 0] >> 1][0], names[origins[e, 1]])
        for e in erased
    ]
    # These two masks say what stays.
    nodes = np.ones(len(names), bool)
    nodes[[graph.nodes[n] for n in map(fold, [*purge.entities, *records]) if n in graph.nodes]] = 0
    edges = nodes[origins].all(axis=1)
    edges[erased] = False
    for node in np.setdiff1d(origins[~edges], origins[edges]).tolist():
        nodes[node] &= bool(tables.aliases.get(node) or tables.descriptions.get(node))
    texts = {passage.text for edge in erased for passage in tables.passages[edge] if passage.text}

    # A confirmed question and its answers may state an erased fact.
    ends = [origins[edge] for match in purge.facts for edge in graph.matching(match)]
    gone = {fold(names[node]) for node in (*np.flatnonzero(~nodes), *np.ravel(ends).astype(int))}
    called = [*map(fold, purge.entities)]
    called += [
        fold(a) for node, aliases in tables.aliases.items() if not nodes[node] for a in aliases
    ]

    def is_kept(question: str, lesson: Lesson) -> bool:
        is_named = any(
            n in question and f" {_spaced(n)} " in f" {_spaced(question)} " for n in called
        )
        return not is_named and gone.isdisjoint(map(fold, [lesson.start, *lesson.answers]))

    lessons = {key: lesson for key, lesson in tables.lessons.items() if is_kept(key, lesson)}
    return _only(graph, replace(tables, lessons=lessons), nodes, edges, texts)


def _spaced(text: str) -> str:
    return " ".join(token[0] for token in tokens(text))


def _merged(graph: FactGraph) -> FactGraph:
    """Join the entities that format 1 kept apart because of an apostrophe."""
    tables = graph.tables
    into = np.array([graph.nodes[fold(name)] for name in tables.names])
    nodes = into == np.arange(len(into))
    for node in np.flatnonzero(~nodes).tolist():
        pair = (int(into[node]), node)
        aliases = (alias for each in pair for alias in tables.aliases.get(each, ()))
        tables.aliases[pair[0]] = tuple(dict.fromkeys(aliases))[:MAX_ALIASES]
        texts = dict.fromkeys(tables.descriptions.get(each, "") for each in pair)
        tables.descriptions[pair[0]] = " ".join(texts).strip()[:MAX_TEXT]
    tables.origins = _column("i", into[np.asarray(tables.origins)])
    return _only(graph, tables, nodes, np.ones(len(tables.weights), bool), set())


def _only(
    graph: FactGraph,
    tables: Tables,
    nodes: NDArray[np.bool_],
    edges: NDArray[np.bool_],
    texts: set[str],
) -> FactGraph:
    """A graph of just these nodes and edges, without the passages that have these texts."""
    names, origins = tables.names, np.asarray(tables.origins).reshape(-1, 2)
    kinds = np.asarray(tables.kinds).reshape(-1, 2)
    types = np.bincount(kinds[edges, 0] >> 1, minlength=len(tables.types)) > 0
    node_numbers, type_numbers = nodes.cumsum() - 1, types.cumsum() - 1
    edge_numbers = edges.cumsum() - 1

    def kept_times(edge: int, times: list[int]) -> list[int]:
        late = tables.passages[edge][len(tables.passages[edge]) - len(times) :]
        return [time for time, p in zip(times, late, strict=True) if p.text not in texts]

    return FactGraph(
        replace(
            tables,
            relations=dict(tables.relations),
            types=list(compress(tables.types, types)),
            replaced=[r for r in tables.replaced if nodes[graph.nodes[fold(r.entity.name)]]],
            names=list(compress(names, nodes)),
            layers=list(compress(tables.layers, nodes)),
            importance=_column("d", np.asarray(tables.importance)[nodes]),
            aliases={int(node_numbers[n]): a for n, a in tables.aliases.items() if nodes[n]},
            descriptions={
                int(node_numbers[n]): text for n, text in tables.descriptions.items() if nodes[n]
            },
            origins=_column("i", node_numbers[origins[edges]]),
            kinds=_column("i", 2 * type_numbers[kinds[edges] >> 1] + [0, 1]),
            weights=_column("d", np.asarray(tables.weights)[edges]),
            since=_column("q", np.asarray(tables.since)[edges]),
            until=_column("q", np.asarray(tables.until)[edges]),
            passages=[
                passages and tuple(passage for passage in passages if passage.text not in texts)
                for passages in compress(tables.passages, edges)
            ],
            restated={
                int(edge_numbers[e]): kept_times(e, times)
                for e, times in tables.restated.items()
                if edges[e]
            },
        )
    )


def _column(typecode: str, values: NDArray[Any]) -> "array[Any]":
    return array(typecode, values.astype(typecode).tobytes())


def _encode_column(column: "array[Any]") -> tuple[str, bytes]:
    return column.typecode, np.asarray(column, f"<{column.typecode}").tobytes()


def _decode_column(_: type, stored: tuple[str, bytes]) -> "array[Any]":
    typecode, data = stored
    return _column(typecode, np.frombuffer(data, f"<{typecode}"))
