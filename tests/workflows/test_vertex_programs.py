import math
import random

import networkx
import pytest

from covey.runtime import FleetConfig, RoleConfig
from covey.workflows import (
    GraphMismatch,
    GraphRecursionError,
    InvalidGraph,
    Vertex,
    run_vertices,
    run_vertices_on,
    vertex_agent,
)
from examples.vertex_programs.programs import PageRank, ShortestPaths
from tests.workflows import served
from tests.workflows.graphs import collect


def random_graph(vertices, edges):
    graph, pick = (
        networkx.gnm_random_graph(vertices, edges, seed=1, directed=True),
        random.Random(1),
    )
    for edge in graph.edges.values():
        edge["length"] = pick.randint(1, 20)
    return graph


def check_ranks(graph, ranks):
    expected = networkx.pagerank(graph, tol=1e-9 / len(graph), max_iter=500)
    assert ranks.keys() == expected.keys()
    assert max(abs(ranks[vertex] - rank) for vertex, rank in expected.items()) < 1e-9


def check_distances(graph, distances):
    expected = networkx.single_source_dijkstra_path_length(graph, 0, weight="length")
    assert distances == dict.fromkeys(graph, math.inf) | expected


def test_the_examples_agree_with_networkx_in_one_process():
    graph = random_graph(300, 700)
    alone = dict.fromkeys(graph)
    check_ranks(graph, run_vertices(PageRank, graph.edges, values=alone))
    roads = graph.edges(data="length")
    check_distances(graph, run_vertices(ShortestPaths, roads, values=alone, parameters=0))


class Diary(Vertex[list[tuple[int, list[str]]], str]):
    """Notes each superstep in which it ran, and passes on what it hears."""

    def compute(self, messages):
        self.value = [*(self.value or []), (self.superstep, sorted(messages))]
        if self.id in ("a", "b") or messages:
            self.send_to_neighbours(self.id)
        self.vote_to_halt()


EDGES = [("a", "c"), ("b", "c"), ("c", "d")]
DIARIES = {
    "a": [(0, [])],
    "b": [(0, [])],
    "c": [(0, []), (1, ["a", "b"])],
    "d": [(0, []), (2, ["c"])],
}


def test_messages_arrive_a_superstep_later_and_wake_only_their_target():
    assert run_vertices(Diary, EDGES) == DIARIES


def test_a_combiner_leaves_one_message():
    class Joined(Diary):
        combine = max

    assert run_vertices(Joined, EDGES)["c"] == [(0, []), (1, ["b"])]


def test_mistakes_are_named():
    class Lost(Vertex):
        def compute(self, messages):
            self.send("nowhere", 1)

    with pytest.raises(InvalidGraph, match="'nowhere', which is not a vertex"):
        run_vertices(Lost, EDGES)
    with pytest.raises(InvalidGraph, match="is no edge"):
        run_vertices(Diary, ["ab"])
    with pytest.raises(GraphRecursionError):
        run_vertices(Diary, [("a", "a")], recursion_limit=5)


async def test_a_named_job_goes_on_from_its_checkpoint_and_then_leaves_nothing(start_fleet):
    steps = []

    class Counted(Diary):
        def compute(self, messages):
            steps.append(self.superstep)
            super().compute(messages)

    async with start_fleet(vertex_agent("v", Counted), replicas=3) as fleet:

        def run(edges, **options):
            return run_vertices_on(
                fleet, "v", Counted, edges, job="j", checkpoint_every=1, **options
            )

        with pytest.raises(GraphRecursionError):
            await run(EDGES, recursion_limit=2)
        with pytest.raises(GraphMismatch):
            await run(EDGES[1:])
        steps.clear()
        assert (await run(EDGES), steps) == (DIARIES, [2])
        assert await collect((await fleet.stores.open("vertices")).scan()) == []


async def test_a_hundred_thousand_edges_agree_with_networkx_though_an_agent_is_killed(
    start_fleet, tmp_path, monkeypatch
):
    monkeypatch.setenv("MARKS", str(tmp_path))
    graph = random_graph(10_000, 100_000)
    role = RoleConfig(run="tests.workflows.served:vertices", replicas=2)
    async with start_fleet(FleetConfig(agents={"v": role})) as fleet:
        options = {"values": dict.fromkeys(graph), "checkpoint_every": 5, "parameters": 0}
        ranks = await run_vertices_on(fleet, "v", served.PageRank, graph.edges, **options)
        roads = graph.edges(data="length")
        distances = await run_vertices_on(fleet, "v", served.ShortestPaths, roads, **options)
        events = await collect(fleet.events())
    assert [e.details["superstep"] for e in events if e.kind == "vertices_rolled_back"] == [5, 5]
    check_ranks(graph, ranks)
    check_distances(graph, distances)
