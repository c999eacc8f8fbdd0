"""The voters invited to one question: their weights, and what is learned from their choices.

Only choices that were made independently count as evidence, since a copied one adds none.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy

from covey.consensus.alignment import Alignment
from covey.consensus.credibility import (
    BASE_RATE,
    HABIT,
    HEADS,
    LARGE_PANEL,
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
# Few voters with two options agree too often by chance for factions to show. All their agreement
# together is worth this many confirmed answers: enough to break a tie, and not to overrule.
_SMALL_PANEL_AGREEMENT = 1.0
# Three voters' agreement fits some ranking whatever they do, so it takes this lead in log-odds
# to pick among three different answers.
_TRIO, _TRIO_MARGIN = 3, 0.25
# Even a discredited voter has a place in the quorum.
_LEAST_STRENGTH = 0.02

_NO_RECORD = VoterRecord()


class Panel:
    """`stated` has each invited voter's configured weight, above zero. `weights` add up to 1.

    What agreement has taught counts only as far as the voters seem independent. With none of it
    and no confirmed truths, the vote is a head count.
    """

    def __init__(
        self, credibility: Credibility, stated: Mapping[str, float], options: Sequence[str] = ()
    ) -> None:
        self.credibility, self.stated, self.options = credibility, stated, options
        self.records = {v: credibility.voters.get(v, _NO_RECORD) for v in sorted(stated)}
        self._labels = credibility.numbered(options)
        self._wrong_answers = (len(options) or _FREE_ANSWERS) - 1
        self._trust = credibility.trust(len(stated))
        self._alignment = Alignment(credibility, self.records)
        self._population = len(credibility.voters) + sum(
            v not in credibility.voters for v in stated
        )

        belief = dict.fromkeys(self.records, self._alignment.independence)
        if len(options) == 2 and self._population < LARGE_PANEL:
            for voter, record in self.records.items():
                belief[voter] /= 1 + record.unconfirmed / _SMALL_PANEL_AGREEMENT
        self._weigh(belief)

    def _weigh(self, belief: Mapping[str, float]) -> None:
        """Set the weights. `belief` is the share of each voter's agreement that counts."""
        prior = 1 / (1 + self._wrong_answers * math.exp(-_PRIOR_SKILL))
        stated, copies = self.stated, self._alignment.copies
        usual = math.fsum(stated.values()) / len(stated)
        heads, skill = self._coefficient(HEADS), self._coefficient(SKILL)
        self.accuracy: dict[str, float] = {}
        self._factors: dict[str, float] = {}
        self._skills: dict[str, float] = {}
        self._influence: dict[str, float] = {}
        counted = recorded = 0.0
        for voter, record in self.records.items():
            right = record.right - (1 - belief[voter]) * record.agreed
            answered = record.answered - (1 - belief[voter]) * record.unconfirmed
            counted, recorded = counted + answered, recorded + record.answered
            known = answered / (answered + _ACCURACY_PRIOR)
            accuracy = (1 - known) * prior + right / (answered + _ACCURACY_PRIOR)
            self.accuracy[voter] = accuracy
            # The configured weight is a prior, and gives way as the voter's record grows.
            factor = self._factors[voter] = (stated[voter] / usual) ** (1 - known) / copies[voter]
            self._skills[voter] = max(math.log(accuracy * self._wrong_answers / (1 - accuracy)), 0)
            correction = self._coefficient(own_feature(voter))
            self._influence[voter] = factor * (heads + skill * self._skills[voter] + correction)
        # Habits and base rates do not say what taught them, so they are scaled by this share.
        self._believed = counted / recorded if recorded else 1.0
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

    def margin(self, choices: Mapping[str, str]) -> float:
        """The lead in `evidence` below which answers are tied."""
        if self._population > _TRIO or len(set(choices.values())) < len(choices):
            return 0.0
        records = self.records.values()
        if any(record.answered > record.unconfirmed for record in records):
            return 0.0
        # Until there is a record, a lead comes from the configured weights, and stands.
        learned = max(record.unconfirmed for record in records)
        return _TRIO_MARGIN * learned / (learned + _ACCURACY_PRIOR)

    def learn_from_agreement(self, choices: Mapping[str, str], leaders: Sequence[str]) -> None:
        """`leaders` are the answers that `choices` alone led to. With none, nothing is learned."""
        credibility = self.credibility
        credibility.decisions += 1
        if not leaders:
            return
        answer = leaders[0] if len(leaders) == 1 else None
        split = len(set(choices.values())) > 1
        if split and self._believed < 1:
            answer = self._credulous_answer(choices)
        # A voter that wins alone has agreed with nobody, and a lucky lead would feed itself.
        if answer is not None and list(choices.values()).count(answer) > 1:
            credibility.count(choices, answer, self.options, confirmed=False)
            if split:
                credibility.note_split(choices, answer)
            credibility.trim()

    def _credulous_answer(self, choices: Mapping[str, str]) -> str | None:
        """The answer that would win if agreement were believed in full.

        Learning follows this one. If it followed the cautious answer, caution would hide the
        factions that called for it, and come and go.
        """
        credulous = copy(self)
        credulous._weigh(dict.fromkeys(self.records, 1.0))
        scores = credulous.evidence(choices, set(choices.values()))
        best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
        return None if math.isclose(scores[best], scores[second]) else best

    def learn_from_truth(self, choices: Mapping[str, str], truth: str) -> None:
        wrong = sorted(set(choices.values()) - {truth})
        if wrong and truth in choices.values():
            right = self._features(choices, truth)
            rivals = [self._features(choices, answer) for answer in wrong]
            for model in self.credibility.models:
                model.update(right, rivals)
        self.credibility.count(choices, truth, self.options, confirmed=True)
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
                seen = self._believed * row.get(labels[choice], 0.0) / at_random
                ratio = (seen + _HABIT_PRIOR) / (self._believed * sum(row.values()) + _HABIT_PRIOR)
                terms.append(self._factors[voter] * math.log(ratio))
        return math.fsum(terms)

    def _base_rate(self, answer: str) -> float:
        if not self._labels:
            return 0.0
        seen = self.credibility.base_rates.get(self._labels[answer], 0.0)
        return math.log1p(self._believed * seen / _BASE_RATE_PRIOR)
