"""The record of a vote."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from covey.consensus.ballots import Ballot, Question
from covey.protocol.usage import Usage

Outcome = Literal["decided", "tie", "no quorum"]
Ending = Literal["clear majority", "fixed point", "oscillation", "round limit", "no quorum"]


class Round(Struct, frozen=True):
    """One round of a vote.

    Attributes:
        ballots: Each voter's ballot at the end of the round.
        missed: The voters that were asked and gave nothing usable, and why. An earlier ballot of
            theirs still counts.
        shares: The share of the invited weight behind each answer.
        usage: What each voter's models used in this round, if it said.
    """

    ballots: dict[str, Ballot]
    missed: dict[str, str]
    shares: dict[str, float]
    usage: dict[str, Usage] = {}

    @property
    def choices(self) -> dict[str, str]:
        """Each voter's answer."""
        return {voter: ballot.choice for voter, ballot in self.ballots.items()}


class VoteChange(Struct, frozen=True):
    """A voter's change of mind in round number `round`, from the ballot `before` to `after`."""

    round: int
    before: Ballot
    after: Ballot


class Decision(Struct, frozen=True, kw_only=True):
    """The record of a vote. Every share is of the invited weight, whoever answered.

    Attributes:
        id: The id that `get_decision` and `confirm` take.
        time: When it was made, in Unix seconds.
        question: What was asked, without its context.
        outcome: Whether there is an answer, a tie or no quorum.
        ending: Why no further round was held.
        answer: The winning answer, if any.
        support: The share behind the answer at the end.
        certainty: The share that gave the answer before hearing anyone else.
        dissent: The choice of each voter that disagrees.
        absentees: Why each absent voter has no ballot.
        unasked: The voters that thrifty mode did not need.
        weights: Each voter's share.
        stated_weights: Each voter's configured weight.
        rounds: Every round, in order.
        truth: The true answer, once it is confirmed.
        usage: The requests, tokens and cost that the voters reported, over all rounds.
    """

    id: str
    time: float
    question: Question
    outcome: Outcome
    ending: Ending
    answer: str | None
    support: float
    certainty: float
    dissent: dict[str, str]
    absentees: dict[str, str]
    unasked: tuple[str, ...]
    weights: dict[str, float]
    stated_weights: dict[str, float]
    rounds: tuple[Round, ...]
    truth: str | None = None
    usage: Usage = Usage()

    def changes(self) -> Iterator[VoteChange]:
        """Each change of mind, in order."""
        for number, (earlier, later) in enumerate(pairwise(self.rounds), 2):
            for voter, after in later.ballots.items():
                if after.choice != (before := earlier.ballots[voter]).choice:
                    yield VoteChange(number, before, after)
