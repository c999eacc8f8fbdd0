"""From a question to the chains of relations it may be asking about.

A chain is grown a step at a time along relations that the graph really has there. Each step claims
the words of the question that are most like its relation, and no word is claimed twice. The chain
that accounts best for the question wins.
"""

import re
from dataclasses import dataclass

import numpy as np

from covey.agents.memory.embedding import STOP_WORDS, Embedder, spelling
from covey.agents.memory.facts import Relation, words
from covey.agents.memory.search import SearchRules, Walk

# A step gains what its similarity has above this, and loses what it lacks.
FLOOR = 0.38
# Questions nest outwards from the entity: "the colleagues of Ada's adviser".
OUT_OF_ORDER = 0.05
# Two words of a question often name one step ("prizes won"), which must not make it two.
REPEATED = 0.2
BACKWARDS = 0.02
# What a likeness of spelling is worth beside one of meaning.
SPELT = 0.9
_VAGUE = ("person", "thing", "things")
CUES_PER_STEP = 3
MAX_CUES = 120
BEAM = 12
# How many ends of a chain are looked at for its next step, and how hard they are looked for.
SAMPLE, SAMPLE_STEPS = 30, 2_000


@dataclass(frozen=True)
class _Cue:
    text: str
    positions: frozenset[int]
    distance: int


@dataclass(frozen=True)
class _Reading:
    fit: float = 0.0
    chain: tuple[int, ...] = ()
    claimed: frozenset[int] = frozenset()
    distance: int = 0


def read_question(
    question: str, mention: str, start: int, rules: SearchRules, embed: Embedder
) -> list[tuple[int, ...]]:
    """The chains of kinds that fit the question and lead somewhere, likeliest first."""
    cues = _cues(question, mention)
    if not cues:
        return []
    texts = [cue.text for cue in cues]
    vectors, spelt = embed(texts), spelling(texts)
    similarities: dict[int, list[tuple[float, _Cue]]] = {}
    onward: dict[tuple[int, ...], set[int] | None] = {(): _kinds_at(rules, {start})}

    def steps(reading: _Reading, kind: int) -> list[_Reading]:
        if kind not in similarities:
            phrases = _phrases(rules, kind)
            likeness = np.maximum(vectors @ embed(phrases).T, spelt @ spelling(phrases).T * SPELT)
            scores = likeness.max(axis=1).tolist()
            similarities[kind] = sorted(zip(scores, cues, strict=True), key=lambda p: -p[0])
        chain = (*reading.chain, kind)
        repeats = any(earlier >> 1 == kind >> 1 for earlier in reading.chain[-1:])
        fit = reading.fit - FLOOR - REPEATED * repeats - BACKWARDS * (kind & 1)
        free = [pair for pair in similarities[kind] if not pair[1].positions & reading.claimed]
        return [
            _Reading(
                fit + likeness - OUT_OF_ORDER * (cue.distance < reading.distance),
                chain,
                reading.claimed | cue.positions,
                cue.distance,
            )
            for likeness, cue in free[:CUES_PER_STEP]
        ] + [_Reading(fit, chain, reading.claimed, reading.distance)]

    def leads_somewhere(chain: tuple[int, ...]) -> bool:
        if chain not in onward:
            trails = Walk(rules, start, [{kind} for kind in chain], SAMPLE_STEPS).best(SAMPLE)
            onward[chain] = _kinds_at(rules, {trail[1][-1] for trail in trails}) if trails else None
        return onward[chain] is not None

    beam, readings = [_Reading()], []
    for _ in range(rules.query.hops):
        grown = [
            longer
            for reading in beam
            for kind in sorted(onward[reading.chain] or ())
            for longer in steps(reading, kind)
        ]
        beam, chains = [], set[tuple[int, ...]]()
        for reading in sorted(grown, key=lambda reading: -reading.fit):
            if (reading.chain in chains or len(chains) < BEAM) and leads_somewhere(reading.chain):
                if sum(other.chain == reading.chain for other in beam) < CUES_PER_STEP:
                    beam.append(reading)
                chains.add(reading.chain)
        readings += beam
    readings.sort(key=lambda reading: -reading.fit)
    return list(dict.fromkeys(reading.chain for reading in readings if reading.fit > 0))


def _cues(question: str, mention: str) -> list[_Cue]:
    """The words that may name a relation, alone or with the next word, nearest the entity first."""
    before, _, after = question.casefold().partition(mention.casefold())
    left = re.findall(r"\w+", before)
    tokens = [*left, "", *re.findall(r"\w+", after)]
    cues = []
    for position, token in enumerate(tokens):
        if token and token not in STOP_WORDS and token not in _VAGUE:
            distance = abs(position - len(left))
            cues.append(_Cue(token, frozenset([position]), distance))
            if following := "".join(tokens[position + 1 : position + 2]):
                pair = frozenset([position, position + 1])
                cues.append(_Cue(f"{token} {following}", pair, distance))
    return sorted(cues, key=lambda cue: cue.distance)[:MAX_CUES]


def _phrases(rules: SearchRules, kind: int) -> list[str]:
    tables = rules.view.graph.tables
    name = tables.types[kind >> 1][0]
    relation = tables.relations.get(name) or Relation(name)
    bare = " ".join(word for word in name.split("_") if word not in STOP_WORDS) or words(name)
    if kind & 1:
        return [words(name), bare, *relation.inverse]
    doer = re.sub(r"ed by$", "er", words(name))  # "advised by" leads to an adviser
    return [words(name), bare, doer, *relation.phrases]


def _kinds_at(rules: SearchRules, nodes: set[int]) -> set[int]:
    view = rules.view
    return rules.kinds & {k for node in nodes for k, _, _ in view.graph.runs(view.leaving(node))}
