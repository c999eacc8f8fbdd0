"""The voters invited to one question: their weights, and what is learned from their choices.

Only choices that were made independently count as evidence, since a copied one adds none.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from covey.consensus.credibility import (
    AGREEMENT_WORTH,
    BASE_RATE,
    HABIT,
    HEADS,
    SKILL,
    Credibility,
    VoterRecord,
    own_feature,
)

# A voter with no record is assumed to be better than chance by these log-odds.
_PRIOR_SKILL = 0.5
# Each prior is as strong as this many confirmed answers.
_ACCURACY_PRIOR = 6.0
_HABIT_PRIOR = 10.0
_BASE_RATE_PRIOR = 5.0
# Free answers are scored as a choice among this many.
_FREE_ANSWERS = 10
_SPLITS_TO_TELL_COPIES = 8
# Even a discredited voter has a place in the quorum.
_LEAST_STRENGTH = 0.02

_NO_RECORD = VoterRecord()


class Panel:
    """`stated` has each invited voter's configured weight, above zero. `weights` add up to 1."""

    def __init__(
        self, credibility: Credibility, stated: Mapping[str, float], options: Sequence[str] = ()
    ) -> None:
        self.credibility, self.stated, self.options = credibility, stated, options
        self.records = {v: credibility.voters.get(v, _NO_RECORD) for v in sorted(stated)}
        self._labels = credibility.numbered(options)
        self._wrong_answers = (len(options) or _FREE_ANSWERS) - 1
        self._trust = credibility.trust(len(stated))

        prior = 1 / (1 + self._wrong_answers * math.exp(-_PRIOR_SKILL))
        usual = math.fsum(stated.values()) / len(stated)
        copies = _copies(self.records, credibility.splits)
        heads, skill = self._coefficient(HEADS), self._coefficient(SKILL)
        self.accuracy: dict[str, float] = {}
        self._factors: dict[str, float] = {}
        self._skills: dict[str, float] = {}
        self._influence: dict[str, float] = {}
        for voter, record in self.records.items():
            known = record.answered / (record.answered + _ACCURACY_PRIOR)
            accuracy = (1 - known) * prior + record.right / (record.answered + _ACCURACY_PRIOR)
            self.accuracy[voter] = accuracy
            # The configured weight is a prior, and gives way as the voter's record grows.
            factor = self._factors[voter] = (stated[voter] / usual) ** (1 - known) / copies[voter]
            self._skills[voter] = max(math.log(accuracy * self._wrong_answers / (1 - accuracy)), 0)
            correction = self._coefficient(own_feature(voter))
            self._influence[voter] = factor * (heads + skill * self._skills[voter] + correction)
        # Strengths are in the same units as `evidence`.
        self.strengths = {
            v: max(p, _LEAST_STRENGTH * self._factors[v]) for v, p in self._influence.items()
        }
        total = math.fsum(self.strengths.values())
        self.weights = {voter: strength / total for voter, strength in self.strengths.items()}

    def evidence(self, choices: Mapping[str, str], answers: Iterable[str]) -> dict[str, float]:
        """How strongly independent `choices` point to each of `answers`."""
        habit, base_rate = self._coefficient(HABIT), self._coefficient(BASE_RATE)
        return {
            answer: math.fsum(
                self._influence[voter] for voter in choices if choices[voter] == answer
            )
            + habit * self._habit(choices, answer)
            + base_rate * self._base_rate(answer)
            for answer in answers
        }

    def learn_from_agreement(self, choices: Mapping[str, str], answer: str | None) -> None:
        """`answer` is what `choices` alone led to, or None if they settled nothing."""
        credibility = self.credibility
        credibility.decisions += 1
        if answer is not None and len(choices) > 1:
            credibility.count(choices, answer, self.options, AGREEMENT_WORTH)
            if len(set(choices.values())) > 1:
                credibility.note_split(choices, answer)
            credibility.trim()

    def learn_from_truth(self, choices: Mapping[str, str], truth: str) -> None:
        wrong = sorted(set(choices.values()) - {truth})
        if wrong and truth in choices.values():
            right = self._features(choices, truth)
            rivals = [self._features(choices, answer) for answer in wrong]
            for model in self.credibility.models:
                model.update(right, rivals)
        self.credibility.count(choices, truth, self.options, 1.0)
        self.credibility.trim()

    def _coefficient(self, feature: str) -> float:
        return sum([trust * model.coefficient(feature) for trust, model in self._trust])

    def _features(self, choices: Mapping[str, str], answer: str) -> dict[str, float]:
        backers = {voter: self._factors[voter] for voter in choices if choices[voter] == answer}
        return {
            HEADS: math.fsum(backers.values()),
            SKILL: math.fsum(factor * self._skills[voter] for voter, factor in backers.items()),
            HABIT: self._habit(choices, answer),
            BASE_RATE: self._base_rate(answer),
            **{own_feature(voter): factor for voter, factor in backers.items()},
        }

    def _habit(self, choices: Mapping[str, str], answer: str) -> float:
        """The log of how much likelier `choices` are if `answer` is true, given the mistakes that
        these voters are known to make, than if they erred at random."""
        if not self._labels:
            return 0.0
        labels, terms = self._labels, []
        for voter, choice in choices.items():
            if row := self.records[voter].habits.get(labels[answer]):
                accuracy = self.accuracy[voter]
                at_random = accuracy if choice == answer else (1 - accuracy) / self._wrong_answers
                seen = row.get(labels[choice], 0.0) / at_random
                ratio = (seen + _HABIT_PRIOR) / (sum(row.values()) + _HABIT_PRIOR)
                terms.append(self._factors[voter] * math.log(ratio))
        return math.fsum(terms)

    def _base_rate(self, answer: str) -> float:
        if not self._labels:
            return 0.0
        seen = self.credibility.base_rates.get(self._labels[answer], 0.0)
        return math.log1p(seen / _BASE_RATE_PRIOR)


def _copies(records: Mapping[str, VoterRecord], splits: int) -> dict[str, float]:
    """Estimate, for each voter, how many on the panel are copies of it and share its weight.

    Voters who always agree, and have lost together, are copies. If they have only won together they
    may be copies or may simply be good, so n of them count as the square root of n.
    """
    in_step, copies = dict.fromkeys(records, 1), dict.fromkeys(records, 1)
    recent = [(voter, *record.recent(splits)) for voter, record in records.items()]
    seasoned = [each for each in recent if each[1].bit_count() >= _SPLITS_TO_TELL_COPIES]
    for (a, a_part, a_lost), (b, b_part, b_lost) in combinations(seasoned, 2):
        both = a_part & b_part
        if a_lost & both == b_lost & both and both.bit_count() >= _SPLITS_TO_TELL_COPIES:
            for voter in (a, b):
                in_step[voter] += 1
                copies[voter] += bool(a_lost & both)
    return {voter: math.sqrt(in_step[voter] * copies[voter]) for voter in records}
