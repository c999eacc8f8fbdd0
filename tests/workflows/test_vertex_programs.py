import asyncio
import math
import random
from functools import partial

import networkx
import pytest

from covey.runtime import FleetConfig, RoleConfig
from covey.workflows import (
    GraphMismatch,
    GraphRecursionError,
    InvalidGraph,
    Vertex,
    WorkflowError,
    run_vertices,
    run_vertices_on,
    vertex_agent,
)
from covey.workflows.vertex.program import declared_types
from examples.vertex_programs.programs import PageRank, ShortestPaths
from tests.support import eventually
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


def test_a_programs_types_are_found_behind_a_mixin():
    class Noisy:
        pass

    class Mixed(Noisy, Vertex[int, str]):
        pass

    class Derived(Noisy, PageRank):
        pass

    assert (declared_types(Mixed), declared_types(Derived)) == ((int, str), (float, float))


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


@pytest.mark.heavy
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


async def queued(fleet):
    return [(queue.role, queue.queued) for queue in await fleet.tasks.queues()] == [("v", 1)]


async def test_a_job_is_accepted_with_no_replica_and_finishes_without_its_caller(start_fleet):
    async def is_done():
        return (await fleet.work.page("vertices", state="done"))[0]

    agent = vertex_agent("v", Diary)
    async with start_fleet(agent, replicas=0) as fleet:
        caller = asyncio.create_task(run_vertices_on(fleet, "v", Diary, EDGES, job="j"))
        await eventually(lambda: queued(fleet))
        caller.cancel()
        async with start_fleet(agent, name=fleet.name):
            await eventually(is_done)
        assert await run_vertices_on(fleet, "v", Diary, EDGES, job="j") == DIARIES


async def test_a_job_waits_while_its_role_is_paused_and_its_driver_needs_no_slot(start_fleet):
    async with start_fleet(vertex_agent("v", Diary), concurrency=1) as fleet:
        await fleet.tasks.pause("v")
        caller = asyncio.create_task(run_vertices_on(fleet, "v", Diary, EDGES))
        await eventually(lambda: queued(fleet))
        assert not (await asyncio.wait([caller], timeout=0.2))[0]
        await fleet.tasks.resume("v")
        assert await caller == DIARIES


async def test_a_drained_driver_hands_its_job_on_at_the_last_checkpoint(start_fleet):
    steps, may_end = [], []

    class Spinning(Vertex):
        def compute(self, messages):
            steps.append(self.superstep)
            self.value = "ended"
            if may_end:
                self.vote_to_halt()

    agent = vertex_agent("v", Spinning)
    async with start_fleet(agent, replicas=0) as fleet:
        run = run_vertices_on(fleet, "v", Spinning, [(0, 0)], checkpoint_every=2)
        caller = asyncio.create_task(run)
        async with start_fleet(agent, name=fleet.name):
            await eventually(lambda: len(steps) > 3)
        steps.clear()
        may_end.append(True)
        async with start_fleet(agent, name=fleet.name):
            assert await caller == {0: "ended"}
    assert steps[0] >= 2


async def test_a_job_that_nobody_comes_back_for_expires(start_fleet):
    async def is_erased():
        return not await collect((await fleet.stores.open("vertices")).scan())

    async with start_fleet(vertex_agent("v", Diary)) as fleet:
        await fleet.tasks.configure(keep=1)
        with pytest.raises(GraphRecursionError):
            await run_vertices_on(fleet, "v", Diary, EDGES, job="j", recursion_limit=1)
        assert not await is_erased()
        await eventually(is_erased)


async def test_a_checkpoint_with_no_stored_call_as_0_1_left_it_is_resumed(start_fleet):
    steps = []

    class Counted(Diary):
        def compute(self, messages):
            steps.append(self.superstep)
            super().compute(messages)

    async with start_fleet(vertex_agent("v", Counted)) as fleet:
        run = partial(run_vertices_on, fleet, "v", Counted, EDGES, job="j", checkpoint_every=1)
        with pytest.raises(GraphRecursionError):
            await run(recursion_limit=2)
        await (await fleet.stores.open("vertices")).purge("*.call")
        steps.clear()
        assert (await run(), steps) == (DIARIES, [2])


@pytest.mark.long
async def test_a_program_that_always_kills_its_driver_is_given_up(start_fleet):
    role = RoleConfig(run="tests.workflows.served:vertices", replicas=1)
    async with start_fleet(FleetConfig(agents={"v": role})) as fleet:
        with pytest.raises(WorkflowError, match="Replicas of v were lost"):
            await run_vertices_on(fleet, "v", served.Fatal, [(0, 1)])
