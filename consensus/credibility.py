"""What is known about the voters on one topic. This is the state that is stored."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from covey.consensus.ballots import DEFAULT_TOPIC
from covey.consensus.regression import Belief, Regression, log_sum_exp

# Evidence is counted in confirmed answers. Agreeing with the group is worth a tenth of one.
AGREEMENT_WORTH = 0.1
# Past this much evidence a voter's older answers decay, so that a change in its skill shows.
MEMORY = 250.0

MAX_VOTERS = 4096
MAX_LABELS = 16
_SPLITS_KEPT = 128
_DECIDERS = 32
# A model may fall this far behind the best, in log-likelihood, and so can still come back.
_LARGEST_LAG = 8.0
LARGE_PANEL, _LEAN_PER_VOTER = 7, 1 / 3

# The features of an answer. Each voter behind it is a further one: see `own_feature`.
HEADS, SKILL, HABIT, BASE_RATE = "heads", "skill", "habit", "base rate"


def own_feature(voter: str) -> str:
    return f"@{voter}"


def _models() -> list[Regression]:
    """Return three models of a panel. Each is weighted by how well it predicts confirmed truths."""

    def by_record() -> dict[str, Belief]:
        return {
            HEADS: Belief.around(0.0, 0.15),
            SKILL: Belief.around(1.0, 0.15),
            # These start at a half, since their tables have many cells and few counts in each.
            HABIT: Belief.around(0.5, 0.3),
            BASE_RATE: Belief.around(0.5, 0.3),
        }

    return [
        # The voters are alike, and what differs in their records is luck.
        Regression({HEADS: Belief.around(1.0, 0.0)}, spread=0.0, log_likelihood=-1.0),
        # A voter's record says all there is to know.
        Regression(by_record(), spread=0.0),
        # Voters make correlated errors, so each needs a correction of its own.
        Regression(by_record(), spread=1.0),
    ]


class VoterRecord(Struct, omit_defaults=True):
    """One voter's history."""

    right: float = 0.0
    answered: float = 0.0
    # The part of those two that rests on agreement, and not on confirmed truths.
    agreed: float = 0.0
    unconfirmed: float = 0.0
    # How often it said each label when each was true: habits[true][said], by label number.
    habits: dict[int, dict[int, float]] = {}
    # One bit per recent split vote, newest lowest, as of the topic's split number `last_split`.
    took_part: int = 0
    lost: int = 0
    backed_runner_up: int = 0
    last_split: int = 0

    @property
    def confirmed_errors(self) -> float:
        return (self.answered - self.unconfirmed) - (self.right - self.agreed)

    def recent(self, splits: int) -> tuple[int, int, int]:
        """The three rows of bits, as they stand once the topic has seen `splits` split votes."""
        age, kept = min(splits - self.last_split, _SPLITS_KEPT), (1 << _SPLITS_KEPT) - 1
        return (
            self.took_part << age & kept,
            self.lost << age & kept,
            self.backed_runner_up << age & kept,
        )

    def count(self, right: bool, worth: float, *, confirmed: bool) -> None:
        self.right += worth * right
        self.answered += worth
        if not confirmed:
            self.agreed += worth * right
            self.unconfirmed += worth
        if self.answered > MEMORY:
            self.right *= 0.9
            self.answered *= 0.9
            self.agreed *= 0.9
            self.unconfirmed *= 0.9
            for row in self.habits.values():
                for said in row:
                    row[said] *= 0.9


class Confirmation(Struct, frozen=True):
    decision: str
    truth: str


class Credibility(Struct):
    topic: str = DEFAULT_TOPIC
    latest: Confirmation | None = None  # the confirmation that was learned last
    decisions: int = 0
    splits: int = 0
    # The voter that has gone longest without voting comes first.
    voters: dict[str, VoterRecord] = {}
    labels: dict[str, int] = {}
    base_rates: dict[int, float] = {}
    models: list[Regression] = field(default_factory=_models)
    # The last decision of each process that has decided lately, the latest last.
    deciders: dict[str, str] = {}

    def admit(self, decider: str, decision: str) -> bool:
        """Note that a decision is being learned from. False if it has been already."""
        is_new = self.deciders.pop(decider, None) != decision
        self.deciders = dict([*self.deciders.items(), (decider, decision)][-_DECIDERS:])
        return is_new

    def numbered(self, options: Sequence[str]) -> dict[str, int]:
        """Labels' numbers, with `options` added. Empty if there are none, or no room for them."""
        labels = dict(self.labels)
        for option in options:
            labels.setdefault(option, len(labels))
        return labels if options and len(labels) <= MAX_LABELS else {}

    def trust(self, voters: int) -> list[tuple[float, Regression]]:
        """Each model, with its posterior probability for a panel of this many voters.

        Among few, weights can only differ from a head count by overruling a large share of them.
        So the prior leans to the first model, and away from the last.
        """
        lean = max(LARGE_PANEL - voters, 0) * _LEAN_PER_VOTER
        odds = [m.log_likelihood + lean * (1 - rank) for rank, m in enumerate(self.models)]
        total = log_sum_exp(odds)
        return [(math.exp(odd - total), m) for odd, m in zip(odds, self.models, strict=True)]

    def count(
        self, choices: Mapping[str, str], answer: str, options: Sequence[str], *, confirmed: bool
    ) -> None:
        """Mark each voter's choice against `answer`."""
        labels, worth = self.numbered(options), 1.0 if confirmed else AGREEMENT_WORTH
        if labels:
            self.labels = labels
            self.base_rates[labels[answer]] = self.base_rates.get(labels[answer], 0.0) + worth
        for voter, choice in choices.items():
            record = self.voters[voter] = self.voters.pop(voter, VoterRecord())
            record.count(choice == answer, worth, confirmed=confirmed)
            if labels:
                row = record.habits.setdefault(labels[answer], {})
                row[labels[choice]] = row.get(labels[choice], 0.0) + worth

    def note_split(self, choices: Mapping[str, str], answer: str) -> None:
        self.splits += 1
        [(runner_up, _)] = Counter(c for c in choices.values() if c != answer).most_common(1)
        for voter, choice in choices.items():
            record = self.voters[voter]
            took_part, lost, backed = record.recent(self.splits)
            record.took_part, record.lost = took_part | 1, lost | (choice != answer)
            record.backed_runner_up = backed | (choice == runner_up)
            record.last_split = self.splits

    def trim(self) -> None:
        """Evict the voters over the limit, and bound how far each model lags behind the best."""
        while len(self.voters) > MAX_VOTERS:
            forgotten = next(iter(self.voters))
            del self.voters[forgotten]
            for model in self.models:
                model.coefficients.pop(own_feature(forgotten), None)
        best = max(model.log_likelihood for model in self.models)
        for model in self.models:
            model.log_likelihood = max(model.log_likelihood - best, -_LARGEST_LAG)
