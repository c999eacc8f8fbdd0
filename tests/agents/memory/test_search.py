"""Search and history, against a twin that keeps a plain list and tries every path."""

from collections import Counter
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.agents.memory import (
    Change,
    Entity,
    Fact,
    InvalidFact,
    InvalidQuery,
    Match,
    Memory,
    Purge,
    Query,
    Relation,
    UnknownEntity,
    search,
)
from covey.agents.memory.snapshot import UnreadableSnapshot

NAMES, RELATIONS = st.sampled_from("abcde"), st.sampled_from(["r", "s", "t"])
SHARES, LAYERS = st.sampled_from([1.0, 0.9, 0.5, 0.3]), st.sampled_from(["knowledge"] * 3 + ["x"])
CHANGES = st.builds(
    Change,
    facts=st.lists(st.builds(Fact, NAMES, RELATIONS, NAMES, SHARES, layer=LAYERS), max_size=8),
    entities=st.lists(st.builds(Entity, NAMES, importance=SHARES, layer=LAYERS), max_size=2),
    relations=st.lists(st.builds(Relation, RELATIONS, st.booleans()), max_size=1),
    forget=st.lists(st.builds(Match, NAMES, RELATIONS, st.none() | NAMES), max_size=1),
)
OPTIONS = st.fixed_dictionaries(
    {
        "relations": st.none() | st.lists(RELATIONS, min_size=1),
        "via": st.just([]) | st.lists(st.sampled_from(["r", ">r", "<s", "t"]), max_size=3),
        "hops": st.integers(1, 4),
        "threshold": st.sampled_from([0, 0.1, 0.45]),
        "direction": st.sampled_from(["both", "both", "out", "in"]),
        "layers": st.sampled_from([["knowledge"], ["knowledge", "x"]]),
    }
)


class Twin:
    def __init__(self):
        self.facts, self.single, self.nodes = [], set(), {"a": (1.0, "knowledge")}

    def apply(self, change):
        slot = lambda fact: (fact.subject, fact.relation, fact.layer)  # noqa: E731
        for relation in change.relations:
            self.single = self.single - {relation.name} | (
                {relation.name} if relation.single else set()
            )
            newest = {slot(fact): fact for fact in self.facts}
            self.facts = [
                f for f in self.facts if f.relation not in self.single or newest[slot(f)] is f
            ]
        self.nodes |= {e.name: (e.importance, e.layer) for e in change.entities}
        for m in change.forget:
            gone = lambda f, m=m: Match(f.subject, f.relation, m.object and f.object) == m  # noqa: E731
            self.facts = [fact for fact in self.facts if not gone(fact)]
        for new in change.facts:
            self.nodes = dict.fromkeys([new.subject, new.object], (1.0, new.layer)) | self.nodes
            if new not in self.facts:
                many = new.relation not in self.single
                kept = (
                    f
                    for f in self.facts
                    if slot(f) != slot(new) or (many and f.object != new.object)
                )
                self.facts = [*kept, new]

    def paths(self, options, nodes=("a",), score=1.0, said=()):
        via, layers = options["via"], options["layers"]
        if said and (not via or len(said) == len(via)):
            yield score, said
        if len(said) == (len(via) or options["hops"]):
            return
        for f in self.facts:
            for way, mark, here, there in (
                ("out", ">", f.subject, f.object),
                ("in", "<", f.object, f.subject),
            ):
                importance, layer = self.nodes[there]
                onward = score * (f.weight * importance)
                if (
                    here == nodes[-1]
                    and there not in nodes
                    and options["direction"] in ("both", way)
                    and f.relation in (options["relations"] or [f.relation])
                    and (not via or via[len(said)] in (f.relation, mark + f.relation))
                    and {layer, f.layer} <= set(layers)
                    and onward >= options["threshold"]
                ):
                    step = f"{f.subject} {f.relation} {f.object}"
                    yield from self.paths(options, (*nodes, there), onward, (*said, step))


@pytest.fixture(scope="module", params=[(search.FEW, search.BATCH), (0, 1), (1, 2)])
def batches(request):
    """Small ones send these small graphs down the paths that hubs take."""
    with patch.multiple(search, FEW=request.param[0], BATCH=request.param[1]):
        yield


@pytest.mark.usefixtures("batches")
@given(st.lists(CHANGES, min_size=2, max_size=6), OPTIONS)
def test_search_matches_brute_force_now_in_the_past_and_after_a_snapshot(changes, options):
    def check(memory, expected, **more):
        paths = memory.search("a", **options, limit=10_000, **more).paths
        assert Counter((p.score, tuple(map(str, p.edges))) for p in paths) == Counter(expected)
        best = memory.search("a", **options, limit=3, **more).paths
        assert [p.score for p in best] == sorted((s for s, _ in expected), reverse=True)[:3]

    memory, twin, moments = Memory(), Twin(), []
    memory.add(Entity("a"), *map(Relation, "rst"))
    for number, change in enumerate(changes):
        if number == 2:
            memory = Memory.load(memory.dump())
        moment = memory.write(change).time
        twin.apply(change)
        moments.append((moment, list(twin.paths(options))))
        check(memory, moments[-1][1])
    for moment, expected in moments:
        check(memory, expected, at=moment)
    memory.purge(Purge(["b"]))
    memory.add(Entity("a"))
    without_b = [(s, said) for s, said in moments[-1][1] if not any("b" in step for step in said)]
    check(memory, without_b)


def test_a_chain_in_the_past_is_bounded_by_the_importance_of_then():
    memory = Memory()
    memory.add(Fact("a", "r", "b"), Fact("b", "r", "c"), Entity("c", importance=0.05))
    then = memory.add(Entity("c", importance=1)).time
    memory.add(Entity("c", importance=0.05))
    for each in (memory, Memory.load(memory.dump())):
        assert [len(each.search("a", via=["r", "r"], at=at).paths) for at in (then, None)] == [1, 0]


def test_explain_counts_what_each_rule_removed():
    memory = Memory()
    memory.add(
        *(Fact(a, "knows", b) for a, b in ["ab", "bc", "cd", "de"]),
        Fact("a", "likes", "tea"),
        Fact("b", "knows", "weak", 0.05),
        Fact("a", "knows", "task", layer="runs"),
    )
    answer = memory.search("a", relations=["knows"], explain=True)
    assert [path.entity for path in answer.paths] == ["b", "c", "d"]
    cuts = {
        why: (cut.count, [p.entity for p in cut.examples]) for why, cut in answer.pruned.items()
    }
    assert cuts == {
        "relation": (1, ["tea"]),
        "hops": (1, ["e"]),
        "threshold": (1, ["weak"]),
        "layer": (1, ["task"]),
    }


@pytest.mark.heavy
def test_a_hub_of_100000_edges_costs_no_more_steps_than_the_paths_asked_for(monkeypatch):
    memory = Memory()
    memory.add(*(Fact(f"n{n}", "in", "hub", 0.5) for n in range(99_999)), Fact("hub", "is", "big"))
    monkeypatch.setattr("covey.agents.memory.search.Walk.__init__.__defaults__", ((), 25))
    answer = memory.search("n7", explain=True, threshold=0.3)
    assert [path.entity for path in answer.paths] == ["hub", "big"]
    assert answer.pruned["threshold"].count == 99_998
    assert len(memory.search("n7").paths) == 20
    memory.add(Fact("n99998", "is", "last"))
    assert not memory.search("n7", via=["in", "in", "in"], threshold=0).complete
    monkeypatch.undo()
    assert [path.entity for path in memory.search("n7", via=["in", "in", "is"]).paths] == ["last"]


def test_an_accent_is_one_letter_however_it_is_encoded():
    memory = Memory()
    memory.add(Fact("Zo\u00eb", "aim\u00e9", "a"), Fact("ZOE\u0308", "aime\u0301", "b"))
    assert len(memory.ask("Who is Zoe\u0308?", relations=["aime\u0301"]).paths) == 2


@pytest.mark.parametrize(
    ("limit", "make"),
    [
        (1_000, lambda n: Fact("a" * n, "r", "b")),
        (100_000, lambda n: Fact("a", "r", "b", passage="\u00e9" * n)),
        (100_000, lambda n: Entity("a", description="x" * n)),
        (100, lambda n: Entity("a", ["b"] * n)),
        (100_000, lambda n: Change([Fact("a", "r", "b")] * n)),
        (2_000, lambda n: Query(question="?" * n)),
        (12, lambda n: Query("a", hops=n)),
        (12, lambda n: Query("a", via=["r"] * n)),
        (10_000, lambda n: Query("a", limit=n)),
    ],
)
def test_each_limit_is_allowed_and_one_more_is_refused_by_number(limit, make):
    make(limit)
    with pytest.raises((InvalidFact, InvalidQuery), match=f"{limit:,}"):
        make(limit + 1)


def test_superseded_and_forgotten_facts_stay_in_history():
    memory = Memory()
    memory.add(Relation("lives in", single=True), Fact("Ada", "Lives-In", "Paris"))
    moved = memory.add(Fact("ADA", "lives_in", "Rome", passage="She moved.", source="diary"))
    assert memory.add(Fact("Ada", "lives_in", "Rome")).added == 0
    again = memory.add(Fact("Ada", "lives_in", "Rome", passage="Still there."))
    assert (again.added, again.ended) == (0, 0)
    [path] = memory.search("ada").paths
    assert [passage.text for passage in path.edges[0].passages] == ["She moved.", "Still there."]
    forgotten = memory.write(Change(forget=[Match("Ada")]))
    assert [(edge.object, edge.until) for edge in memory.history(Match("Ada"))] == [
        ("Paris", moved.time),
        ("Rome", forgotten.time),
    ]
    assert memory.search("Ada").paths == []
    assert memory.search("Ada", at=datetime(2000, 1, 1, tzinfo=UTC)).paths == []


def test_a_purge_leaves_no_trace_in_shared_passages_or_history():
    memory, text = Memory(), "Zed and Ada work at Lab."
    memory.add(Entity("Zed", ["Zeddy"], "Zed's file"), Fact("Zed", "has", "Zed's illness"))
    memory.add(*(Fact(name, "works_at", "Lab", passage=text) for name in ("Zed", "Ada")))
    memory.add(Entity("Zed", importance=0.5))
    assert memory.purge(Purge(["Zeddy"])) == 2
    assert b"zed" not in memory.dump().lower()
    assert [str(path) for path in memory.search("Lab").paths] == ["Ada works at Lab"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Fact("a", " _ ", "b"), InvalidFact, "relation"),
        (lambda: Fact("", "r", "b"), InvalidFact, "subject"),
        (lambda: Fact("a", "r", "\ud800"), InvalidFact, "printable"),
        (lambda: Fact("a", "r", "b" * 1001), InvalidFact, "1,001"),
        (lambda: Fact("a", "r", "b", float("nan")), InvalidFact, "0 to 1"),
        (lambda: Entity("a", aliases="ab"), InvalidFact, "list"),
        (lambda: Memory().add(("a", "r", "b")), InvalidFact, "in place of a Fact"),
        (lambda: Match(relation="r"), InvalidFact, "subject or an object"),
        (lambda: Memory().search("a", hops=0), InvalidQuery, "hops"),
        (lambda: Memory().search("a", layers=["knowlege"]), InvalidQuery, "mean 'knowledge'"),
        (lambda: Memory().search("a"), UnknownEntity, "spelling"),
        (lambda: Memory.load(Memory().dump()[:-5]), UnreadableSnapshot, "whole"),
        (lambda: Memory.load(b"\x92\x03\xc0"), UnreadableSnapshot, "Upgrade"),
    ],
)
def test_bad_input_is_refused_with_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_snapshot_whose_columns_disagree_is_unreadable():
    memory = Memory()
    memory.add(Fact("Ada", "knows", "Bob"))
    memory.graph.tables.origins[1] = 99
    with pytest.raises(UnreadableSnapshot, match="whole"):
        Memory.load(memory.dump())


def test_a_past_moment_shows_no_later_passage_even_after_a_purge_and_a_dump():
    memory = Memory()
    memory.add(Fact("Eve", "knows", "Bob", passage="secret"))
    times = [
        memory.add(Fact("Ada", "knows", "Bob", passage=text)).time
        for text in ("first", "secret", "third")
    ]

    def passages(memory):
        found = (memory.search("Ada", hops=1, at=at).paths[0].edges[0] for at in times)
        return [[passage.text for passage in edge.passages] for edge in found]

    assert passages(memory) == [["first"], ["first", "secret"], ["first", "secret", "third"]]
    memory.purge(Purge(entities=["Eve"]))
    assert passages(Memory.load(memory.dump())) == [["first"], ["first"], ["first", "third"]]
