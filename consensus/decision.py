"""The record of a vote."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from covey.consensus.ballots import Ballot, Question

Outcome = Literal["decided", "tie", "no quorum"]
Ending = Literal["clear majority", "fixed point", "oscillation", "round limit", "no quorum"]


class Round(Struct, frozen=True):
    ballots: dict[str, Ballot]
    # Who was asked and gave nothing usable, and why. Their earlier ballot, if any, stands.
    missed: dict[str, str]
    shares: dict[str, float]

    @property
    def choices(self) -> dict[str, str]:
        return {voter: ballot.choice for voter, ballot in self.ballots.items()}


class Change(Struct, frozen=True):
    round: int
    before: Ballot
    after: Ballot


class Decision(Struct, frozen=True, kw_only=True):
    """Every share is of the invited weight, whoever answered."""

    id: str
    time: float
    question: Question
    outcome: Outcome
    ending: Ending
    answer: str | None
    support: float  # the share behind the answer at the end
    certainty: float  # the share that gave the answer before hearing anyone else
    dissent: dict[str, str]  # voter: its other choice
    absentees: dict[str, str]  # voter: why it has no ballot
    unasked: tuple[str, ...]  # spared by thrifty mode
    weights: dict[str, float]  # each voter's share
    stated_weights: dict[str, float]  # as configured
    rounds: tuple[Round, ...]
    truth: str | None = None

    def changes(self) -> Iterator[Change]:
        """Each change of mind, in order."""
        for number, (earlier, later) in enumerate(pairwise(self.rounds), 2):
            for voter, after in later.ballots.items():
                if after.choice != (before := earlier.ballots[voter]).choice:
                    yield Change(number, before, after)
