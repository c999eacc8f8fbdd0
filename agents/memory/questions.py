"""From a question to the chains of relations that it may be asking about.

A chain is grown a step at a time, by beam search, along relations that the graph has there. Each
step claims one cue. A reading loses points for a poor likeness, a wrong direction, a wrong order
and cues left over, and gains the weights that its features have learned from confirmed questions.
"No answer" competes with the readings, at a fixed score.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from covey.agents.memory import english
from covey.agents.memory.chains import Chain, Chains, relation_of, reverse
from covey.agents.memory.english import lemma
from covey.agents.memory.vocabulary import CONVERSE, IMPLIED, SYNONYM, Likeness, Vocabulary
from covey.agents.memory.wording import Cue, Wording

NO_ANSWER = -1.5
# The least likeness at which a cue can be a step.
FLOOR = 0.35

# What a reading loses for:
STEP = 0.05  # each step
UNLIKE = 0.8  # a cue that is not like its relation, in proportion
PARTLY_NAMED = 0.1  # a relation whose name the question gives only in part
OUT_OF_ORDER = 0.3  # a cue that comes before that of an earlier step
UNSAID = 1.6  # a step that has no cue
WRONG_WAY = 1.6  # a step against a direction that the wording makes certain
ODD_WAY = 0.3  # a step against a direction that the wording only suggests
BACKWARDS = 0.02  # a step from object to subject, which breaks ties
LEFT_OVER = 1.6  # a cue that is no step
NOT_SHARED = 0.7  # never coming back along a relation, though the question says "same"
TURNS_BACK = 0.15  # coming back along a relation, though the question does not ask for others
# What it costs to make a step of a word that seldom is one.
RELUCTANCE = {"type": 0.3, "modifier": 0.2, "vague": 0.2, "asked": 0.1}

# A lead of this much in score makes a reading e times as likely as its rival.
TEMPERATURE = 0.2
BEAM = 16
_UNRELATED = Likeness(0)


@dataclass(frozen=True)
class ScoredChain:
    score: float = 0.0
    chain: Chain = ()
    claims: tuple[int, ...] = ()  # for each step, the number of its cue, or -1 if it has none
    features: tuple[str, ...] = ()
    # Whether it accounts for every word that matters, or confirmed questions excuse it.
    is_sound: bool = True


class QuestionReader:
    """Reads one question, with the `weights` that have been learned."""

    def __init__(
        self,
        wording: Wording,
        vocabulary: Vocabulary,
        chains: Chains,
        weights: Mapping[str, float],
        hops: int,
    ) -> None:
        self.wording, self.chains, self._cues = wording, chains, wording.cues
        self._vocabulary, self._weights, self._hops = vocabulary, weights, hops
        self._likenesses = vocabulary.likenesses([cue.word for cue in self._cues])
        self._best = [max((e.quality for e in of.values()), default=0) for of in self._likenesses]
        self._lemmas = [lemma(cue.word) for cue in self._cues]
        self._options: dict[tuple[str, bool], list[ScoredChain]] = {}

    def read(self, among: Collection[Chain] | None = None) -> list[ScoredChain]:
        """The best way to read the question as each chain that fits, or as each one `among`."""
        prefixes = {chain[: n + 1] for chain in among or () for n in range(len(chain))}
        beam, best = [ScoredChain()], dict[Chain, ScoredChain]()
        for _ in range(self._hops):
            grown = [
                longer
                for partial in beam
                for step in self.chains.onward(partial.chain)
                if among is None or (*partial.chain, step) in prefixes
                for longer in self._extend(partial, step, forced=among is not None)
            ]
            grown.sort(key=lambda partial: -partial.score - self._promise(partial))
            beam, taken = [], Counter[Chain]()
            for partial in grown:
                if taken[partial.chain] < 3 and len(self.chains.ends(partial.chain)):
                    taken[partial.chain] += 1
                    beam.append(partial)
                    if len(beam) == (BEAM if among is None else 4 * BEAM):
                        break
            for whole in map(self._finish, beam):
                if whole.chain not in best or whole.score > best[whole.chain].score:
                    best[whole.chain] = whole
        found = (each for each in best.values() if among is None or each.chain in among)
        return sorted(found, key=lambda each: -each.score)

    def confidences(self, candidates: list[ScoredChain]) -> list[float]:
        """Each reading's share of the belief. The rest is the belief in none of them."""
        scores = [NO_ANSWER, *(each.score for each in candidates)]
        odds = [math.exp((score - max(scores)) / TEMPERATURE) for score in scores]
        shares = zip(candidates, odds[1:], strict=True)
        return [share / sum(odds) * self._fit(each) for each, share in shares]

    def _fit(self, whole: ScoredChain) -> float:
        """A reading that has no rival may still fit badly, or rest on a guess at one word."""
        fit = 1 / (1 + math.exp(min(50, 3 * (NO_ANSWER - whole.score))))
        for number, step in zip(whole.claims, whole.chain, strict=True):
            if (
                number >= 0
                and self._learned([f"{self._lemmas[number]} is {relation_of(step)}"]) <= 0
            ):
                quality = self._quality(number, step)
                fit *= 1 if quality >= CONVERSE else min(1, quality + 0.1)
        return fit

    def _promise(self, partial: ScoredChain) -> float:
        """What a part of a reading has saved by the cues that it has claimed."""
        needed = (n for n in partial.claims if n >= 0 and self._cues[n].part in ("noun", "verb"))
        return 0.8 * (sum(1 for _ in needed) + _is_half_shared(partial))

    def _learned(self, features: Collection[str]) -> float:
        return sum(self._weights.get(feature, 0) for feature in features) if self._weights else 0

    def _extend(self, partial: ScoredChain, step: str, forced: bool) -> Iterator[ScoredChain]:
        if _is_half_shared(partial) and step != reverse(partial.chain[-1]):
            return
        chain, latest = (*partial.chain, step), max(partial.claims, default=-1)
        if (step, forced) not in self._options:
            self._options[step, forced] = [*self._ways_to_say(step, forced)]
        for option in self._options[step, forced]:
            if (number := option.claims[0]) not in partial.claims:
                yield ScoredChain(
                    partial.score + option.score - OUT_OF_ORDER * (number < latest),
                    chain,
                    (*partial.claims, number),
                    partial.features + option.features,
                    partial.is_sound and option.is_sound,
                )
        # In "who shares an adviser with Ada", one word stands for the way there and the way back.
        is_shared = self.wording.shares and -1 not in partial.claims and step != reverse(step)
        feature = "shared" if is_shared else f"unsaid {step}"
        if is_shared or forced or self._weights.get(feature, 0) > 0:
            score = partial.score - (STEP if is_shared else UNSAID) + self._learned([feature])
            features = (*partial.features, feature)
            yield ScoredChain(score, chain, (*partial.claims, -1), features, partial.is_sound)

    def _ways_to_say(self, step: str, forced: bool) -> Iterator[ScoredChain]:
        relation = relation_of(step)
        said = {of[relation].token for of in self._likenesses if relation in of}
        base = STEP + PARTLY_NAMED * (not self._vocabulary.is_spelt_out(relation, said))
        for number, cue in enumerate(self._cues):
            word, likeness = (
                self._lemmas[number],
                self._likenesses[number].get(relation, _UNRELATED),
            )
            features = (f"{word} is {relation}", f"{word} {cue.part} {cue.to_doer} is {step}")
            is_taught = self._weights.get(features[0], 0) > 0
            # A word that need not be a step becomes one only by spelling or the thesaurus.
            is_guess = cue.part not in ("noun", "verb") and not likeness.token
            if (likeness.quality < FLOOR or is_guess) and not forced and not is_taught:
                continue
            cost = base + UNLIKE * (1 - likeness.quality) + RELUCTANCE.get(cue.part, 0)
            cost += UNLIKE * (likeness.quality < FLOOR) + BACKWARDS * (step[0] == "<")
            way, is_sure = self._vocabulary.way(cue, relation, likeness)
            is_wrong = step != relation and way not in ("", step[0])
            if is_wrong:
                cost += WRONG_WAY if is_sure else ODD_WAY
            is_sound = not (is_wrong and is_sure) or self._weights.get(features[1], 0) > 0
            yield ScoredChain(
                self._learned(features) - cost, (step,), (number,), features, is_sound
            )

    def _finish(self, partial: ScoredChain) -> ScoredChain:
        chain, wording, is_sound = partial.chain, self.wording, partial.is_sound
        turns_back = any(a != b == reverse(a) for a, b in pairwise(chain))
        is_mutual = any(step == relation_of(step) for step in chain)
        cost = NOT_SHARED * (wording.shares and not turns_back and not is_mutual)
        cost += UNSAID * (_is_half_shared(partial) or self._shares_oddly(partial))
        cost += TURNS_BACK * (turns_back and not wording.excludes)
        features = [f"{wording.template} means {' '.join(chain)}"]
        is_confirmed = self._weights.get(features[0], 0) > 0
        features.append(f"{wording.template} takes {len(chain)}")
        for number, cue in enumerate(self._cues):
            word = self._lemmas[number]
            if cue.part == "asked":
                features.append(f"{word} ends {chain[-1]}")
            if number not in partial.claims:
                loss = self._left_over(number, cue, partial)
                features.append(f"{word} {cue.part} {'left' if loss > 0.1 else 'absorbed'}")
                is_sound &= loss < LEFT_OVER or self._weights.get(features[-1], 0) > 0
                cost += loss
        score = partial.score - cost + self._learned(features)
        whole = (*partial.features, *features)
        return ScoredChain(score, chain, partial.claims, whole, is_sound or is_confirmed)

    def _shares_oddly(self, partial: ScoredChain) -> bool:
        """Whether a wordless step repeats a way back that was said, or hangs on a minor word."""
        if "shared" not in partial.features:
            return False
        relation = relation_of(partial.chain[partial.claims.index(-1)])
        steps = zip(partial.chain, partial.claims, strict=True)
        said = [self._cues[n] for step, n in steps if n >= 0 and relation_of(step) == relation]
        is_named = any(cue.part in ("noun", "verb") for cue in said)
        is_repeat = len(said) > 1 and any(cue.is_shared or cue.to_doer is False for cue in said)
        return not is_named or is_repeat

    def _is_placed_type(self, partial: ScoredChain) -> bool:
        """Whether, as in "the firms in Oslo", the noun only says what the first step reaches."""
        if partial.claims[0] != 0 or self._cues[0].position != -1:
            return False
        return any(self._quality(1, s) >= SYNONYM for s in self.chains.onward(partial.chain[:1]))

    def _ends_as_asked(self, partial: ScoredChain) -> bool:
        """Whether the last step is named outright by the word for what is asked."""
        last = partial.claims[-1]
        if last < 0 or self._cues[last].part != "asked":
            return False
        is_named = self._quality(last, partial.chain[-1]) >= SYNONYM
        return is_named and self._cues[last].word not in english.ASKING

    def _quality(self, number: int, step: str) -> float:
        return self._likenesses[number].get(relation_of(step), _UNRELATED).quality

    def _left_over(self, number: int, cue: Cue, partial: ScoredChain) -> float:
        """The cost of a cue that is no step. It is small if the cue helps to name another."""
        best, loss = self._best[number], LEFT_OVER
        if cue.part == "vague":
            return 0.0
        if number == 1 and self._is_placed_type(partial):
            return 0.1
        if cue.part == "type":
            loss = 0.6 * best * (best >= CONVERSE)
        elif cue.part == "verb" and best < IMPLIED and cue.is_shared:
            loss = 0.3 if "shared" in partial.features else loss  # "whose members also sit on"
        elif cue.part == "verb" and best < IMPLIED and self._ends_as_asked(partial):
            loss = 0.5  # "Which religion does Ada follow?"
        elif cue.part == "modifier":
            loss = 0.25 + 0.6 * best
        elif cue.part == "asked":
            loss = 0.9 * best if best == IMPLIED or best >= CONVERSE else 0.0
            is_general = any(english.is_about(cue.word, t) for t in ("place", "team", "firm"))
            if english.senses(cue.word) and not is_general and cue.word not in ("how", "why"):
                loss = max(loss, 0.9)
        for depth, (step, claim) in enumerate(zip(partial.chain, partial.claims, strict=True)):
            likeness = self._likenesses[number].get(relation_of(step))
            if not likeness or (cue.part == "asked" and depth < len(partial.chain) - 1):
                continue
            if cue.part in ("noun", "verb"):
                # "Place of birth" is one step, and "father of the father" is two.
                if claim < 0 or likeness.quality < IMPLIED:
                    continue
                other = self._likenesses[claim].get(relation_of(step), _UNRELATED)
                is_beside = abs(self._cues[claim].position - cue.position) == 1
                is_one_verb = is_beside and self._cues[claim].part == cue.part
                is_near = abs(claim - number) == 1 or depth == len(partial.chain) - 1
                if not (is_one_verb or (is_near and likeness.token != other.token != "")):
                    continue
            elif likeness.quality < FLOOR:
                continue
            loss = min(loss, 0.3 * (best - likeness.quality))
        return loss


def _is_half_shared(partial: ScoredChain) -> bool:
    """Whether the last step went out without a word, so that the next must come back."""
    is_back = partial.chain[-2:-1] == tuple(map(reverse, partial.chain[-1:]))
    return partial.claims[-1:] == (-1,) and partial.features[-1] == "shared" and not is_back
