from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from covey.topologies import Custom, Hierarchical, Mesh, Star, mermaid, outline

IDS = [f"{role}-{index}" for role in "ab" for index in range(6)]
NAME = st.sampled_from([*IDS, "a", "b", "absent"])
NAMES = st.lists(NAME, max_size=4)
HUB = st.just("") | NAME
TOPOLOGIES = (
    st.builds(Mesh)
    | st.builds(Star, hub=HUB)
    | st.builds(
        Hierarchical,
        hub=HUB,
        fan_out=st.integers(1, 4),
        relays=NAMES,
        groups=st.lists(NAMES, max_size=3),
    )
    | st.builds(Custom, hub=HUB, edges=st.lists(st.tuples(NAME, NAME), min_size=1, max_size=20))
)


def roles(ids):
    return {id: id.rpartition("-")[0] for id in ids}


def readers(count):
    return roles(f"r-{index}" for index in range(count))


@given(TOPOLOGIES, st.lists(st.sampled_from(IDS), unique=True))
def test_whoever_is_present_everyone_is_reached_along_edges_alone(topology, present):
    routes = topology.routes(roles(present))
    edges = set(map(frozenset, routes.edges()))
    assert sorted(routes.members) == sorted(present)
    assert edges == set(map(frozenset, topology.routes(roles(reversed(present))).edges()))
    for source in present:
        came_from = {}
        for target in present:
            for a, b in pairwise(routes.path(source, target)):
                assert {a, b} in edges
                assert came_from.setdefault(b, a) == a, "the paths from one source form a tree"
        assert routes.path("client", source)[1] == (routes.entry or source)
        assert routes.path(source, "client")[-2] == (routes.entry or source)


def test_a_star_prefers_its_named_hub_and_falls_back():
    star = Star(hub="hub")
    assert star.routes(readers(3) | {"hub-0": "hub"}).path("r-1", "r-2") == ["r-1", "hub-0", "r-2"]
    assert star.routes(readers(3)).path("r-1", "r-2") == ["r-1", "r-0", "r-2"]


def test_a_hierarchy_fills_level_by_level_in_natural_order():
    routes = Hierarchical(fan_out=3).routes(readers(11))
    assert routes.path("r-10", "r-4") == ["r-10", "r-3", "r-0", "r-1", "r-4"]
    assert routes.relays == {"r-0", "r-1", "r-2", "r-3"}


def test_named_relays_share_the_workers_evenly():
    present = readers(4) | roles(["relay-0", "relay-1", "relay-2"])
    assert outline(Hierarchical(relays=["relay"]).routes(present)).splitlines() == [
        "relay-0 (hub)",
        "├── relay-1 (relay)",
        "│   ├── r-0",
        "│   └── r-2",
        "└── relay-2 (relay)",
        "    ├── r-1",
        "    └── r-3",
    ]


def test_a_group_is_led_by_its_first_present_member():
    shape = Hierarchical(hub="r-0", groups=[["r-1", "r-2", "r-3"], ["r-4", "r-5"]])
    present = readers(6)
    assert shape.routes(present).path("r-3", "r-5") == ["r-3", "r-1", "r-0", "r-4", "r-5"]
    del present["r-1"]
    assert shape.routes(present).path("r-3", "r-5") == ["r-3", "r-2", "r-0", "r-4", "r-5"]


def test_a_ring_goes_the_other_way_round_a_missing_member():
    ring = Custom(edges=[(f"r-{n}", f"r-{(n + 1) % 5}") for n in range(5)])
    present = readers(5)
    del present["r-1"]
    assert ring.routes(present).path("r-0", "r-2") == ["r-0", "r-4", "r-3", "r-2"]


def test_mermaid_names_each_member_and_edge():
    assert mermaid(Star().routes(readers(2))).split("\n    ") == [
        "graph TD",
        'n0["r-0 (hub)"]',
        'n1["r-1"]',
        "n0 --- n1",
    ]
