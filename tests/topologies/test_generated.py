"""Chains, random graphs and small worlds, and the parts that a script needs to compare them."""

import pytest

from covey.protocol import ConfigError
from covey.runtime import Agent
from covey.topologies import Chain, RandomGraph, SmallWorld, Star


def routes(shape, size):
    return shape.routes({f"a-{n}": "a" for n in range(size)})


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 6, 30])
def test_they_are_connected_and_have_the_degree_asked_for(size):
    most = size * (size - 1) // 2
    for seed in range(20):
        for shape, edges in [
            (Chain(), size - 1),
            (RandomGraph(seed=seed), size * 3 // 2),
            (SmallWorld(seed=seed, rewire=0.5), size * 2),
        ]:
            graph = routes(shape, size)
            assert (graph.bridged, len(graph.edges())) == ([], min(edges, most))


@pytest.mark.parametrize("shape", [RandomGraph, SmallWorld])
def test_the_seed_picks_the_graph(shape):
    first, again, other = (routes(shape(seed=seed), 20).edges() for seed in (1, 1, 2))
    assert first == again != other


def build(options):
    agent = Agent("a")

    @agent.handler
    async def told() -> dict:
        return options

    return agent


async def test_replicas_have_their_own_options_and_the_topology_changes_live(start_fleet, tmp_path):
    (tmp_path / "fleet.toml").write_text(
        f'topology = {{ kind = "small-world", seed = 3 }}\n[agents.a]\nrun = "{__name__}:build"\n'
        "replicas = 3\noptions = { x = 0, y = 0 }\nreplica_options = [{ x = 1 }, { y = 2 }]\n"
    )
    async with start_fleet(tmp_path / "fleet.toml") as fleet:
        assert fleet.topology == SmallWorld(seed=3)
        await fleet.set_topology("chain")
        assert fleet.routes.edges() == [("a-0", "a-1"), ("a-1", "a-2")]
        odd, even = {"x": 0, "y": 2}, {"x": 1, "y": 0}
        assert (await fleet.gather("a", "told")).answers == {"a-0": even, "a-1": odd, "a-2": even}
        for wrong in ("chian", Star(hub="nobody"), SmallWorld(degree=3)):
            with pytest.raises(ConfigError):
                await fleet.set_topology(wrong)
        assert fleet.topology == Chain()
