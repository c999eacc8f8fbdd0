"""Questions, entity linking and extraction."""

import sys

import pytest

from covey.agents.memory import (
    AmbiguousEntity,
    Entity,
    Fact,
    Match,
    Memory,
    Relation,
    SentenceModel,
)
from covey.agents.memory.extraction import ExtractionFailed, Triple, proposed, validate

ACADEMY = [
    Fact("Ada Byron", "advised_by", "Bob"),
    Fact("Eve", "advised_by", "Ada Byron"),
    Fact("Bob", "colleague_of", "Cleo"),
    Fact("Dan", "colleague_of", "Bob"),
    Fact("Cleo", "wrote", "Sparse Codes"),
    Fact("Dan", "wrote", "Lazy Proofs"),
    Fact("Bob", "wrote", "Dense Fields"),
    Fact("Ada Byron", "wrote", "Notes"),
    Fact("Cleo", "lives_in", "Rome"),
    Entity("Ada Byron", aliases=["Ada"]),
]
APPLES = [
    Entity("Apple (fruit)", ["Apple"], "An edible fruit that grows on trees"),
    Entity("Apple Inc.", ["Apple"], "A technology company that makes computers"),
]


@pytest.fixture(scope="module")
def model():
    if sys.version_info >= (3, 15):
        pytest.skip("onnxruntime has no wheel for this Python.")
    return SentenceModel()


def holding(items, **options):
    memory = Memory(**options)
    memory.add(*items)
    return memory


def test_a_paraphrased_question_finds_its_entity_and_chain(model):
    answer = holding(ACADEMY, embed=model).ask("What did coworkers of ada's advisor author?")
    assert answer.start == "Ada Byron"
    assert {path.entity for path in answer.paths[:2]} == {"Sparse Codes", "Lazy Proofs"}


def test_without_a_model_questions_are_read_by_spelling_and_declared_phrases():
    memory = holding(ACADEMY)
    answer = memory.ask("What did the colleagues of Ada's adviser write?")
    assert {path.entity for path in answer.paths[:2]} == {"Sparse Codes", "Lazy Proofs"}
    memory.add(Relation("advised_by", phrases=["mentor"], inverse=["student"]))
    assert memory.ask("Who is Ada's mentor?").paths[0].entity == "Bob"
    assert memory.ask("Who are Ada's students?").paths[0].entity == "Eve"
    assert memory.ask("Tell me about Ada").paths == memory.search("Ada").paths


def test_context_tells_the_fruit_from_the_company(model):
    memory = holding(APPLES, embed=model)
    memory.add(Fact("Apple", "released", "iPhone"), Fact("Grandma", "baked a pie with", "apple"))
    assert [edge.object for edge in memory.history(Match("Apple Inc."))] == ["iPhone"]
    assert [edge.object for edge in memory.history(Match("Grandma"))] == ["Apple (fruit)"]
    assert memory.ask("Who is the chief executive of Apple?").start == "Apple Inc."
    assert memory.ask("Is an apple sweet or sour?").start == "Apple (fruit)"


def test_a_name_that_context_cannot_settle_stops_the_whole_change():
    memory = holding(APPLES)
    before = memory.dump()
    with pytest.raises(AmbiguousEntity, match=r"'Apple \(fruit\)' or 'Apple Inc.'"):
        memory.add(Fact("Bob", "likes", "tea"), Fact("Bob", "likes", "Apple"))
    assert memory.dump() == before


def test_extraction_keeps_only_facts_that_the_text_can_bear():
    text = "It rained. Ada met Bob in 1833. She liked him."
    triples = [
        ("Ada", "met", "Bob"),
        ("Ada", "met in", 1833),
        ("Ada", "", "Bob"),
        ("She", "liked", "Bob"),
        ("Ada", "met", "Napoleon"),
        ("Ad", "met", "Bob"),
        ("Ada", "is", "ada"),
        (None, "met", "Bob"),
    ]
    reply = [dict(zip(("subject", "relation", "object"), t, strict=True)) for t in triples]
    facts, rejected = validate([*reply, "junk"], text, "diary", from_text=True)
    assert facts == [
        Fact("Ada", "met", "Bob", 1.0, "Ada met Bob in 1833.", "diary"),
        Fact("Ada", "met_in", "1833", 1.0, "Ada met Bob in 1833.", "diary"),
    ]
    assert len(rejected) == 7
    with pytest.raises(ExtractionFailed, match=r"nothing was stored\. Cut off"):
        proposed({"status": "stopped", "reason": "Cut off."})


def test_a_passage_is_the_sentences_that_name_both_entities():
    text = "It rained. Will met Dr. Lee. They talked. Lee left for the US. It was late."
    triples = [Triple("Will", "met", "Dr. Lee"), Triple("US", "hosts", "Dr. Lee")]
    assert [fact.passage for fact in validate(triples, text, "", from_text=True)[0]] == [
        "Will met Dr. Lee.",
        "Will met Dr. Lee. They talked. Lee left for the US.",
    ]
