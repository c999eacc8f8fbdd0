"""How long a question takes on the generated graph, from its words to its paths."""

import random
from time import perf_counter

from covey.agents.memory import Memory, Relation, SentenceModel
from covey.bench.harness import Row, quantiles_ms
from covey.bench.memory.speed import generated

_NOUNS = """adviser employer spouse parent owner founder supplier neighbour sponsor rival landlord
    doctor publisher successor lawyer banker coach editor tenant agent"""


def measure(edges: int, count: int) -> list[Row]:
    """Questions follow random walks of one to three steps from the ends of random edges."""
    sample, memory, rng = generated(edges), Memory(), random.Random(6)
    for change in sample.changes():
        memory.write(change)
    nouns = {f"relation_{number}": noun for number, noun in enumerate(_NOUNS.split())}
    memory.add(*(Relation(name, phrases=[noun]) for name, noun in nouns.items()))
    graph, questions = memory.graph, []
    for edge in rng.choices(sample.edges, k=count):
        phrase = rng.choice(edge[:3:2])
        node = graph.nodes[phrase]
        for _ in range(rng.randint(1, 3)):
            half = rng.choice(graph.leaving(node))
            noun, node = nouns[graph.edge(half >> 1).relation], graph.tables.origins[half ^ 1]
            phrase = f"the one whose {noun} is {phrase}" if half & 1 else f"the {noun} of {phrase}"
        questions.append(f"Who is {phrase}?")
    rows = []
    for method, each in (
        ("by spelling", memory),
        ("with the model", Memory(SentenceModel(), graph)),
    ):
        each.ask(questions[0])  # The first question embeds the vocabulary.
        seconds = []
        for question in questions:
            began = perf_counter()
            each.ask(question)
            seconds.append(perf_counter() - began)
        rows.append({"method": method, "questions": count, **quantiles_ms(seconds, 50, 99)})
    return rows
