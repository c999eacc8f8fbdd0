"""Recall on paraphrased multi-hop questions, beside vector search over the same passages.

The world is generated, and a model wrote the questions. The right answers are computed from each
question's chain of relations. No relation is given `phrases`, so each paraphrase must be inferred.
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
        "What did the colleagues of {}'s adviser write?",
        "Which works were authored by coworkers of {}'s mentor?",
        "What have the peers of {}'s supervisor published?",
        "List everything penned by associates of the person who advised {}.",
        "{} had a doctoral advisor. What did that person's teammates author?",
    ],
    ">advised_by >works_at": [
        "Where does {}'s adviser work?",
        "Who employs the mentor of {}?",
        "What is the workplace of {}'s supervisor?",
        "At which institution does the advisor of {} have a job?",
        "Name the employer of whoever guided {}.",
    ],
    ">works_at >located_in": [
        "Where is {}'s employer located?",
        "In which city is the workplace of {}?",
        "Where is the organisation that employs {} based?",
        "What is the location of the place where {} has a job?",
        "{} works for an institute situated where?",
    ],
    ">advised_by >works_at >located_in": [
        "Where is the employer of {}'s adviser located?",
        "In what city is the workplace of {}'s mentor?",
        "Where is the institute that employs {}'s supervisor based?",
        "Give the location of the place where the advisor of {} works.",
        "{}'s mentor has a job at an institute situated where?",
    ],
    ">wrote >cites": [
        "What is cited by the things {} wrote?",
        "Which references appear in works authored by {}?",
        "What do {}'s publications quote?",
        "List the citations in the writings of {}.",
        "What is referenced in anything penned by {}?",
    ],
    ">wrote >cites <wrote": [
        "Who wrote the things cited by what {} wrote?",
        "Who authored the references in {}'s writings?",
        "Which authors are cited in the publications of {}?",
        "Name the writers of the works referenced in anything {} penned.",
        "Whose writing is quoted in what {} authored?",
    ],
    ">married_to >born_in": [
        "Where was the person married to {} born?",
        "What is the birthplace of {}'s spouse?",
        "What is the hometown of {}'s husband?",
        "{}'s wife is a native of which town?",
        "Give the place of birth of the partner of {}.",
    ],
    ">works_at >funded_by": [
        "Who funds the place where {} works?",
        "Who finances {}'s employer?",
        "Which sponsor backs the workplace of {}?",
        "Where does the institute employing {} get its money?",
        "Who gives grants to the organisation where {} has a job?",
    ],
    ">colleague_of >won": [
        "What did the colleagues of {} win?",
        "Which prizes went to {}'s coworkers?",
        "What awards have the peers of {} received?",
        "List the honours earned by associates of {}.",
        "Which trophies do {}'s teammates hold?",
    ],
    ">married_to >works_at >funded_by": [
        "Who funds the place where the person married to {} works?",
        "Who finances the employer of {}'s spouse?",
        "Which sponsor backs the workplace of {}'s wife?",
        "Where does the institute employing {}'s husband get its money?",
        "Who gives grants to the organisation where {}'s partner has a job?",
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
