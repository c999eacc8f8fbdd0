"""Recall on paraphrased multi-hop questions, beside vector search over the same passages.

The world is generated, and a model wrote the questions. The right answers are computed from each
question's chain of relations. No relation is given `phrases`, so each paraphrase must be inferred.
The constants in questions.py were chosen on another fifty questions about the same world.
"""

import random
from itertools import product
from statistics import mean
from typing import Any

import numpy as np

from covey.agents.memory import Fact, Memory, SentenceModel

TOP = 10

QUESTIONS = {
    ">advised_by >colleague_of >wrote": [
        "Which texts were written by people who are colleagues of the adviser of {}?",
        "What did the co-workers of {}'s advisor author?",
        "Show me the writings of the fellow staff of {}'s thesis adviser.",
        "{}'s tutor has collaborators. What have they written?",
        "What was drafted by the workmates of whoever advised {}?",
    ],
    ">advised_by >works_at": [
        "Where is the advisor of {} working?",
        "For which organisation does {}'s adviser work?",
        "Who is the employer of the one advising {}?",
        "Where is {}'s counsellor employed?",
        "{} takes advice from somebody who works where?",
    ],
    ">works_at >located_in": [
        "In what town does {} work?",
        "Where can I find the office that {} works in?",
        "What city is {}'s employer in?",
        "Tell me the whereabouts of the lab where {} is employed.",
        "Where is the firm that {} is working for situated?",
    ],
    ">advised_by >works_at >located_in": [
        "In what town does the adviser of {} work?",
        "Where is the lab at which {}'s advisor works situated?",
        "What city is the employer of {}'s tutor in?",
        "Tell me the location of the office where the one advising {} is employed.",
        "{}'s adviser is working for a firm in which city?",
    ],
    ">wrote >cites": [
        "Which sources do the articles written by {} cite?",
        "What is in the bibliography of the papers {} authored?",
        "What do the texts that {} drafted refer to?",
        "Which papers does {} reference when writing?",
        "Show the citations made by anything {} has written.",
    ],
    ">wrote >cites <wrote": [
        "Who is the author of the sources cited in articles written by {}?",
        "Who has written the papers that {}'s writing references?",
        "Which writers appear in the bibliography of the papers {} authored?",
        "Who drafted the texts cited by the ones {} wrote?",
        "{} authored papers with citations. Who wrote those?",
    ],
    ">married_to >born_in": [
        "Where was {}'s husband born?",
        "In which city did the birth of {}'s wife take place?",
        "Where does the spouse of {} originally come from?",
        "{} wed someone who was born where?",
        "What is the native town of {}'s partner in marriage?",
    ],
    ">works_at >funded_by": [
        "Who provides the funding for {}'s employer?",
        "Which donors pay for the lab where {} works?",
        "Who sponsors the organisation that {} is working for?",
        "Who bankrolls the office where {} is employed?",
        "{} works somewhere that is financed by whom?",
    ],
    ">colleague_of >won": [
        "What has been won by the co-workers of {}?",
        "Which awards did {}'s workmates get?",
        "What were the collaborators of {} awarded?",
        "Which medals have {}'s colleagues earned?",
        "Tell me the victories of {}'s fellow staff.",
    ],
    ">married_to >works_at >funded_by": [
        "Who provides the funding for the employer of {}'s wife?",
        "Which donors pay for the lab where {}'s husband works?",
        "Who sponsors the organisation that the spouse of {} is working for?",
        "Who bankrolls the office where the one {} married is employed?",
        "{} wed someone who works somewhere financed by whom?",
    ],
}


def world() -> tuple[list[str], list[Fact]]:
    rng = random.Random(4)

    def names(firsts: str, seconds: str) -> list[str]:
        return [" ".join(pair) for pair in product(firsts.split(), seconds.split())]

    people = names(
        "Ada Bruno Chen Dara Emil Farah Goran Hana Ivo Jun Kira Luis Mina Noor Omar Pia",
        "Abara Berg Costa Dietz Endo Frey Gill Haas Ito Joshi Kovac Lind",
    )
    papers = names(
        "Sparse Dense Robust Lazy Optimal Random Stable Hidden Dynamic Partial Minimal Modular",
        "Lattices Graphs Kernels Fields Proofs Codes Flows Markets Signals Orbits Enzymes Alloys "
        "Glaciers Neurons Grammars Auctions",
    )
    institutes = names("Alder Birch Cedar Elm Hazel Larch Maple Rowan", "Institute Laboratory")
    cities = names("North South East West", "Haven Ford Bridge Marsh")
    funds = names("Amber Cobalt Indigo Ochre", "Trust Foundation")
    prizes = names("Aurora Comet Meteor Nova Zenith", "Medal Cup")
    facts = [
        Fact(subject, relation, object, passage=f"{subject} {verb} {object}.")
        for subjects, relation, verb, objects, count in (
            (people, "advised_by", "was advised by", people, 1),
            (people, "colleague_of", "is a colleague of", people, 2),
            (people, "married_to", "is married to", people, 1),
            (people, "works_at", "works at", institutes, 1),
            (people, "born_in", "was born in", cities, 1),
            (people, "wrote", "wrote", papers, 2),
            (people, "won", "won", prizes, 1),
            (papers, "cites", "cites", papers, 1),
            (institutes, "located_in", "is located in", cities, 1),
            (institutes, "funded_by", "is funded by", funds, 2),
        )
        for subject in subjects
        for object in rng.sample([other for other in objects if other != subject], count)
    ]
    return people, facts


def measure() -> list[dict[str, Any]]:
    (people, facts), model, rng = world(), SentenceModel(), random.Random(5)
    with_model, by_spelling = Memory(model), Memory()
    with_model.add(*facts)
    by_spelling.add(*facts)
    vectors = model([fact.passage for fact in facts])

    def nearest(question: str, count: int) -> set[str]:
        best = np.argsort(-vectors @ model([question])[0])[:count]
        return {name for index in best for name in (facts[index].subject, facts[index].object)}

    def ends(memory: Memory, question: str) -> set[str]:
        return {path.entity for path in memory.ask(question, limit=TOP).paths}

    recalls: dict[str, list[float]] = {}
    for chain, questions in QUESTIONS.items():
        for template in questions:
            right: set[str] = set()
            while not right:
                person = rng.choice(people)
                right = {p.entity for p in by_spelling.search(person, via=chain.split()).paths}
            question = template.format(person)
            for method, found in {
                f"graph with the model, ends of {TOP} paths": ends(with_model, question),
                f"graph by spelling, ends of {TOP} paths": ends(by_spelling, question),
                f"vector search, named in {TOP} passages": nearest(question, TOP),
                f"vector search, named in {3 * TOP} passages": nearest(question, 3 * TOP),
            }.items():
                recalls.setdefault(method, []).append(len(found & right) / len(right))
    return [
        {"method": method, "questions": len(shares), "recall": round(mean(shares), 2)}
        for method, shares in recalls.items()
    ]
