"""How questions are read, refused and learned, and what history shows."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.agents.memory import (
    Entity,
    Fact,
    InvalidFact,
    InvalidQuery,
    Match,
    Memory,
    Options,
    Purge,
    Relation,
    SharedMemory,
    UnknownEntity,
    role,
    snapshot,
)
from covey.agents.memory.extraction import Triple, validate

FACTS = """Ada advised_by Bob, Eve advised_by Ada, Fay advised_by Bob, Bob advised_by Gus,
    Ada works_at Acme, Bob works_at Birch, Gus works_at Cedar, Birch located_in Oslo,
    Ada children Kim, Kim children Lou, Max spouse Ada, Max place_of_birth Rome,
    Max place_of_death Bern, Max cause_of_death Flu, Max profession Poet, Kim plays_for Lions,
    Ned plays_for Lions, Rome capital_of Italy, Ada p17 Pub, Bob p17 Inn"""
PEOPLE = [Fact(*fact.split()) for fact in FACTS.split(",")]


@pytest.fixture
def memory():
    memory = Memory()
    memory.add(*PEOPLE)
    return memory


def names(answer):
    return [path.entity for path in answer.paths]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Where does Ada's adviser work?", "Birch"),
        ("In which city does Ada\u2019s adviser work?", "Oslo"),
        ("Who is advised by Ada?", "Eve"),
        ("Who advised Ada?", "Bob"),
        ("Whom does Ada advise?", "Eve"),
        ("Who is Ada advised by?", "Bob"),
        ("Whose adviser is Ada?", "Eve"),
        ("Who are Bob's students?", "Ada Fay"),
        ("Who is the adviser of Ada's adviser?", "Gus"),
        ("Who has the same adviser as Ada?", "Fay"),
        ("Who is the mother of Ada's child?", "Ada"),
        ("Who is Ada's grandson?", "Lou"),
        ("Where was Ada's husband born?", "Rome"),
        ("Where did Ada's husband die?", "Bern"),
        ("How did Max die?", "Flu"),
        ("What does Max do?", "Poet"),
        ("Who plays for the Lions?", "Kim Ned"),
        ("Name the firms in Oslo", "Birch"),
        ("What is the capital of Italy?", "Rome"),
    ],
)
def test_an_answer_holds_one_reading(memory, question, expected):
    answer = memory.ask(question)
    assert names(answer) == expected.split()
    assert 0.3 < answer.confidence <= 1


@pytest.mark.parametrize(
    "question",
    [
        "What is Eve's salary?",
        "What is the salary of Eve's adviser?",
        "Who is advised by Eve?",
        "Where does Eve work?",
        "Who did not advise Eve?",
        "What religion is Eve's adviser?",
    ],
)
def test_no_answer_lists_what_the_entity_has(memory, question):
    answer = memory.ask(question)
    assert (answer.paths, answer.confidence, answer.relations) == ([], 0, [">advised_by"])
    assert "no answer" in answer.note


def test_a_rival_reading_is_kept_apart_and_lowers_the_confidence(memory):
    answer = memory.ask("What about Max's death?")
    [other] = answer.others
    assert {*names(answer), other.paths[0].entity} == {"Bern", "Flu"}
    assert other.confidence <= answer.confidence < 0.6


def test_a_cut_list_says_so_and_continues(memory):
    memory.add(*(Fact(f"n{n}", "works_at", "Cedar") for n in range(108)))
    found, offset = [], 0
    while offset is not None:
        answer = memory.ask("Who works at Cedar?", offset=offset)
        found, offset = found + names(answer), answer.next_offset
    assert len(found) == len(set(found)) == 109


WORDS = ["of", "the", "'s", "who", "whose", "adviser", "co", "same", "by", "do", "how", "'", "\0"]


@given(st.lists(st.sampled_from([*WORDS, "which", "Ada"])))
def test_any_string_of_words_gets_an_answer_or_none(words):
    memory = Memory()
    memory.add(*PEOPLE[:4])
    answer = memory.ask(" ".join([*words[:6], "Ada", *words[6:]]))
    assert bool(answer.paths) != bool(answer.note)


def test_a_confirmed_wording_carries_over_is_stored_and_is_purged(memory):
    assert not memory.ask("What is Bob's haunt?").paths
    assert memory.confirm("What is Ada's haunt?", ["pub"]).via == [">p17"]
    learned = memory.dump()
    memory.confirm("What is Ada's haunt?", ["pub"])
    assert memory.dump() == learned
    memory = Memory.load(learned)
    assert names(memory.ask("Name the haunt of Eve's adviser")) == ["Pub"]
    assert not memory.ask("What is the salary of Bob's haunt?").paths
    memory.purge(Purge(["Ada"]))
    assert b"haunt" not in memory.dump()
    assert not memory.ask("What is Bob's haunt?").paths


def test_a_mistaken_confirmation_is_corrected_by_another(memory):
    memory.confirm("What is Ada's haunt?", ["Acme"])
    memory.confirm("What is Ada's haunt?", ["Pub"])
    assert names(memory.ask("What is Bob's haunt?")) == ["Inn"]


def test_a_confirmation_that_teaches_nothing_says_why(memory):
    with pytest.raises(InvalidQuery, match="No chain"):
        memory.confirm("What is Eve's haunt?", ["Italy"])
    with pytest.raises(UnknownEntity, match="Atlantis"):
        memory.confirm("What is Eve's haunt?", ["Atlantis"])
    with pytest.raises(InvalidFact, match="list"):
        memory.confirm("What is Ada's haunt?", "Pub")


@pytest.mark.parametrize(
    ("short", "long"),
    [("राम", "रामायण"), ("ராம", "ராமன்"), ("Brien", "O'Brien"), ("Ada", "Ada Smith")],
)
def test_a_name_matches_whole(short, long):
    memory = Memory()
    memory.add(Fact(short, "wrote", "Notes"))
    with pytest.raises(UnknownEntity):
        memory.ask(f"What did {long} write?")
    memory.add(Fact(long.replace("'", "\u2019"), "wrote", "Poems"))
    assert names(memory.ask(f"What did {long} write?")) == ["Poems"]


def test_a_text_does_not_name_the_beginning_of_a_name():
    assert not validate([Triple("राम", "is", "old")], "रामायण is old.", "", from_text=True)[0]


def test_a_format_1_snapshot_joins_names_that_differ_by_an_apostrophe():
    old = Memory()
    old.add(Fact("O'Neil", "wrote", "A"), Fact("x", "wrote", "B"), Entity("x", ["Neil"]))
    old.graph.tables.names[old.graph.nodes["x"]] = "O\u2019Neil"
    _, tables = msgspec.msgpack.decode(snapshot.dump(old.graph))
    del tables["lessons"]
    memory = Memory.load(msgspec.msgpack.encode((1, tables)))
    assert names(memory.search("O'Neil")) == names(memory.search("Neil")) == ["A", "B"]


def test_history_shows_only_real_changes_from_either_end():
    memory = Memory()
    facts = [Fact("Ada", "lives_in", "Paris")]
    facts += [Fact("Ada", "lives_in", "Rome", passage=str(n)) for n in range(12)]
    memory.add(Relation("lives_in", single=True), *facts)
    history = memory.history(Match("Ada"))
    assert [(edge.object, len(edge.passages)) for edge in history] == [("Paris", 0), ("Rome", 12)]
    memory.add(*facts)
    assert memory.history(Match("Ada")) == history
    assert memory.history(Match("Rome")) == history[1:]


async def test_recall_tells_a_model_the_same_and_replicas_share_lessons(start_fleet):
    async with start_fleet(role(Options())) as fleet:

        async def recall(question, **more):
            return await fleet.call("memory", "recall", {"question": question, **more})

        await fleet.call("memory", "write", {"facts": PEOPLE})
        none = await recall("What is Bob's haunt?")
        assert (none["answers"], ">p17" in none["relations"]) == ([], True)
        assert (await recall("Bob's haunt?", via=[">p17"]))["answers"][0]["answer"] == "Inn"
        assert "no relation" in (await recall("Bob's haunt?", via=["haunt"]))["note"]
        assert (await recall("Who works at Ceddar?"))["suggestions"] == ["Cedar"]
        cut = await recall("Who is advised by Bob?", limit=1)
        assert (cut["via"], cut["next_offset"], "more" in cut["note"]) == (["<advised_by"], 1, True)

        await fleet.call("memory", "confirm", {"question": "Ada's haunt?", "answers": ["Pub"]})
        other = await SharedMemory.open(fleet)
        assert names((await other.latest()).ask("Bob's haunt?")) == ["Inn"]
        await other.purge(Purge(["Pub"]))
        assert (await recall("Bob's haunt?"))["answers"] == []


@pytest.mark.parametrize(
    ("relation", "noun", "expected"),
    [
        ("supplies", "supplier", "Up"),
        ("supplied", "supplier", "Up"),
        ("supplied_by", "supplier", "Down"),
        ("supplier", "supplier", "Down"),
        ("carries", "carrier", "Up"),
        ("supplies", "vendor", "Up"),
        ("owns", "proprietor", "Up"),
        ("manages", "boss", "Up"),
        ("manages", "subordinate", "Down"),
        ("teaches", "student", "Down"),
        ("writes", "author", "Up"),
        ("employs", "employer", "Up"),
        ("employs", "employee", "Down"),
        ("parents", "father", "Down"),
        ("managers", "boss", "Down"),
    ],
)
def test_a_noun_points_to_its_own_end_of_a_verb(relation, noun, expected):
    memory = Memory()
    memory.add(Fact("Up", relation, "Mid"), Fact("Mid", relation, "Down"))
    for question in (f"Who is Mid's {noun}?", f"Who are the {noun}s of Mid?"):
        assert names(memory.ask(question.replace("bosss", "bosses"))) == [expected]


def test_a_given_start_is_not_found_inside_another_word():
    memory = Memory()
    memory.add(Fact("Al", "rival", "Bo"), Fact("Al", "spouse", "Cy"))
    assert names(memory.ask("Who is the rival of Al?", start="Al")) == ["Bo"]
