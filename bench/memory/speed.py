"""Three-hop search beside NetworkX and Ladybug. All three must give the same scores."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush, nlargest
from time import perf_counter
from typing import Any

import numpy as np

from covey.agents.memory import Change, Entity, Fact, Memory, Query
from covey.bench.harness import Row, quantiles_ms, scratch_folder
from covey.protocol import CoveyError
from covey.protocol.tables.files import write_csv

Search = Callable[[Query], list[float]]
Wanted = Sequence[str] | None
Steps = list[tuple[float, str]]
Onward = Callable[[str, str, Wanted, float, int], Steps]

_ALL = 2**31
_SPARE = 60  # steps that may lead back onto the path
_BATCH = 5_000
# A peer that needs longer than this for one kind of query is timed on the queries it got through.
_PEER_SECONDS = 3.0


@dataclass
class SearchSample:
    importance: dict[str, float]
    edges: list[tuple[str, str, str, float]]

    def changes(self) -> Iterator[Change]:
        entities = [Entity(name, importance=value) for name, value in self.importance.items()]
        for start in range(0, len(entities), _BATCH):
            yield Change(entities=entities[start : start + _BATCH])
        for start in range(0, len(self.edges), _BATCH):
            yield Change([Fact(*edge) for edge in self.edges[start : start + _BATCH]])


def generated(edges: int) -> SearchSample:
    """Degrees and relations follow Zipf's law. The largest hub has about a tenth of the edges."""
    rng, nodes, drawn = np.random.default_rng(1), edges // 5, edges * 11 // 10

    def zipf(count: int, exponent: float) -> list[int]:
        odds = np.arange(1, count + 1) ** -exponent
        return list(rng.choice(count, drawn, p=odds / odds.sum()).tolist())

    names, relations = [f"entity {n}" for n in range(nodes)], [f"relation_{n}" for n in range(20)]
    drawings = zip(zipf(nodes, 0.4), zipf(20, 1.0), zipf(nodes, 1.05), strict=True)
    triples = list(dict.fromkeys(triple for triple in drawings if triple[0] != triple[2]))[:edges]
    weights = rng.uniform(0.2, 1, len(triples)).tolist()
    return SearchSample(
        dict(zip(names, rng.uniform(0.5, 1, nodes).tolist(), strict=True)),
        [
            (names[s], relations[r], names[o], weight)
            for (s, r, o), weight in zip(triples, weights, strict=True)
        ],
    )


def compare(sample: SearchSample, count: int) -> list[Row]:
    memory = Memory()
    for change in sample.changes():
        memory.write(change)
    rows = []
    with _ladybug(sample) as ladybug:
        searches: dict[str, Search] = {
            "covey": lambda query: [path.score for path in memory.query(query).paths],
            "networkx": _best_first(_networkx(sample)),
            "ladybug": _best_first(ladybug),
        }
        for kind, queries in _queries(sample, memory, count).items():
            for name, seconds in (times := _time(searches, queries)).items():
                ours = times["covey"][: len(seconds)]
                rows.append(
                    {
                        "query": kind,
                        "engine": name,
                        "queries": len(seconds),
                        **quantiles_ms(seconds, 50, 99),
                        "total_time_vs_covey": sum(seconds) / sum(ours),
                    }
                )
    return rows


def _time(searches: dict[str, Search], queries: list[Query]) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in searches}
    for query in queries:
        answers = []
        for name, search in searches.items():
            if name == "covey" or sum(times[name]) < _PEER_SECONDS:
                began = perf_counter()
                with contextlib.suppress(TimeoutError):  # its time then counts as what it had spent
                    answers.append(search(query))
                times[name].append(perf_counter() - began)
                ours, theirs = answers[0], answers[-1]
                if len(ours) != len(theirs) or not all(map(math.isclose, ours, theirs)):
                    raise CoveyError(f"covey and {name} disagree on {query}: {ours}, {theirs}.")
    return times


def _queries(sample: SearchSample, memory: Memory, count: int) -> dict[str, list[Query]]:
    """Starts are the ends of random edges, so hubs are asked about as often as they are named."""
    rng = random.Random(2)
    relations = sorted({edge[1] for edge in sample.edges})
    kinds: dict[str, list[Query]] = {"any relation": [], "three relations": [], "chain": []}
    for subject, relation, object, _ in rng.choices(sample.edges, k=count):
        start = rng.choice((subject, object))
        others = rng.sample([other for other in relations if other != relation], 2)
        kinds["any relation"].append(Query(start))
        kinds["three relations"].append(Query(start, relations=[relation, *others]))
        # The relations along a random walk: a chain that someone might really ask for.
        graph, via = memory.graph, []
        node = graph.nodes[start]
        for _ in range(3):
            half = rng.choice(graph.leaving(node))
            via.append("><"[half & 1] + graph.edge(half >> 1).relation)
            node = graph.tables.origins[half ^ 1]
        kinds["chain"].append(Query(start, via=via))
    return kinds


def _best_first(onward: Onward) -> Search:
    """covey's algorithm, stopping as early, over a peer's way of listing a node's best steps."""

    def search(query: Query) -> list[float]:
        heap: list[tuple[float, int, tuple[str, ...]]] = [(-1.0, 0, (str(query.start),))]
        scores: list[float] = []
        deadline = perf_counter() + _PEER_SECONDS
        while heap and len(scores) < query.limit:
            if perf_counter() > deadline:
                raise TimeoutError
            loss, _, nodes = heappop(heap)
            hops = len(nodes) - 1
            if hops == query.hops or (hops and not query.via):
                scores.append(-loss)
            if hops < query.hops:
                step = query.via[hops] if query.via else ""
                wanted = [step[1:]] if step else query.relations
                # Any step in the middle of a chain may be the one that leads somewhere.
                most = _ALL if step and hops < query.hops - 1 else query.limit + _SPARE
                floor = query.threshold / -loss * (1 - 1e-9)
                for gain, other in onward(nodes[-1], step[:1] or "><", wanted, floor, most):
                    if -loss * gain >= query.threshold and other not in nodes:
                        heappush(heap, (loss * gain, -hops, (*nodes, other)))
        return scores

    return search


def _networkx(sample: SearchSample) -> Onward:
    import networkx

    graph, importance = networkx.MultiDiGraph(), sample.importance
    graph.add_edges_from((s, o, r, {"weight": w}) for s, r, o, w in sample.edges)
    # The dictionaries behind the public views, which are several times slower.
    adjacency = {">": graph._succ, "<": graph._pred}

    def onward(node: str, sides: str, wanted: Wanted, floor: float, most: int) -> Steps:
        steps = [
            (gain, other)
            for side in sides
            for other, edges in adjacency[side][node].items()
            for relation, edge in edges.items()
            if (wanted is None or relation in wanted)
            and (gain := edge["weight"] * importance[other]) >= floor
        ]
        return nlargest(most, steps)

    return onward


@contextlib.contextmanager
def _ladybug(sample: SearchSample) -> Iterator[Onward]:
    """Each edge is stored both ways with its gain. A query per node beats one join per length."""
    import ladybug

    names = list(sample.importance)
    numbers = {name: number for number, name in enumerate(names)}
    halves = (
        (numbers[a], numbers[b], side + r, w * sample.importance[b], numbers[b])
        for s, r, o, w in sample.edges
        for side, a, b in ((">", s, o), ("<", o, s))
    )
    with scratch_folder() as folder, ladybug.Database(":memory:") as database:
        connection = ladybug.Connection(database)
        connection.execute("CREATE NODE TABLE N(id INT64 PRIMARY KEY)")
        connection.execute("CREATE REL TABLE E(FROM N TO N, kind STRING, gain DOUBLE, far INT64)")
        for table, header, rows in (("N", "i", zip(numbers.values())), ("E", "abkgf", halves)):
            with (path := folder / f"{table}.csv").open("w", newline="") as file:
                write_csv(file, header, rows)
            connection.execute(f"COPY {table} FROM '{path}' (header=true)")

        def onward(node: str, sides: str, wanted: Wanted, floor: float, most: int) -> Steps:
            kinds = [side + relation for relation in wanted or () for side in sides]
            found: Any = connection.execute(
                f"MATCH (:N {{id: {numbers[node]}}})-[e:E]->() WHERE e.gain >= {floor!r} "
                + (f"AND e.kind IN {kinds} " if kinds else "")
                + "RETURN e.gain, e.far"
                + (f" ORDER BY e.gain DESC LIMIT {most}" if most < _ALL else "")
            )
            return [(gain, names[far]) for gain, far in found]

        yield onward
