"""One vote from its first question to its decision, with no I/O."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from covey.consensus.ballots import Answers, Ballot, Question, SpoiledBallot, usage_in
from covey.consensus.decision import Decision, Ending, Outcome, Round
from covey.consensus.panel import Panel
from covey.consensus.tally import Rules, Tally, count
from covey.protocol import CoveyError
from covey.protocol.usage import Usage
from covey.topologies import Routes

_LONGEST_ERROR = 500


class Review(Struct, frozen=True):
    """All that a voter needs in order to revise, so it keeps no state between rounds.

    Attributes:
        question: What was asked.
        round: The number of the round that is being held.
        own: The voter's last ballot.
        neighbours: The last ballots of its neighbours in the topology.
        credibility: The weight of each of those voters and of their reasons' authors. The mean over
            the whole panel is 1.
    """

    question: Question
    round: int
    own: Ballot
    neighbours: tuple[Ballot, ...]
    credibility: dict[str, float]


def nearest_voters(routes: Routes, voters: Collection[str]) -> dict[str, list[str]]:
    """Each voter's neighbours, reached through any members that do not vote."""
    nearest = {}
    for voter in routes.members:
        if voter in voters:
            seen, frontier = {voter}, [voter]
            while frontier and len(seen) < len(routes.members):
                reached = set(routes.neighbours(frontier.pop())) - seen
                seen |= reached
                frontier += (member for member in reached if member not in voters)
            nearest[voter] = sorted(m for m in seen if m in voters and m != voter)
    return nearest


class Deliberation:
    """`cast` each round's replies and `close` it, until there is an `ending`."""

    def __init__(self, question: Question, panel: Panel, answers: Answers, rules: Rules) -> None:
        self.question, self.panel, self.rules = question, panel, rules
        self.rounds: list[Round] = []
        self.ending: Ending | None = None
        self.ballots: dict[str, Ballot] = {}
        self._answers = answers
        self._missed: dict[str, str] = {}
        self._usage: dict[str, Usage] = {}
        self._tallies: list[Tally] = []

    @property
    def choices(self) -> dict[str, str]:
        return {voter: self.ballots[voter].choice for voter in sorted(self.ballots)}

    @property
    def asked(self) -> set[str]:
        return {*self.ballots, *self._missed}

    def cast(self, replies: Mapping[str, Any]) -> None:
        """Take each voter's decoded reply, or the error that came in its place."""
        for voter, reply in sorted(replies.items()):
            if usage := usage_in(reply):
                self._usage[voter] = usage
            try:
                if isinstance(reply, CoveyError):
                    raise reply
                if ballot := self._answers.read(voter, reply):
                    self.ballots[voter] = self._credit(ballot)
                else:
                    self._missed[voter] = "abstained"
            except CoveyError as error:
                kind = "spoiled" if isinstance(error, SpoiledBallot) else "no answer"
                self._missed[voter] = f"{kind}: {error}"[:_LONGEST_ERROR]

    def close(self) -> None:
        choices = self.choices
        first = self.rounds[0].choices if self.rounds else choices
        tally = count(self.panel, first, choices, self.rules)
        earlier = [_positions(past.ballots) for past in self.rounds]
        ballots, missed = dict(sorted(self.ballots.items())), dict(sorted(self._missed.items()))
        self.rounds.append(Round(ballots, missed, tally.shares, dict(sorted(self._usage.items()))))
        self._tallies.append(tally)
        self._missed, self._usage = {}, {}

        if not tally.leaders:
            self.ending = "no quorum"
        elif tally.clear:
            self.ending = "clear majority"
        # A voter that missed this round may yet move, or its loss may give others new neighbours.
        elif not missed and (positions := _positions(ballots)) in earlier:
            self.ending = "fixed point" if positions == earlier[-1] else "oscillation"
        elif len(self.rounds) >= self.rules.rounds:
            self.ending = "round limit"

    def reviews(self, routes: Routes) -> dict[str, Review]:
        """What to send each voter that is in `routes` and has someone to hear from."""
        weights = self.panel.weights
        reviews = {}
        for voter, nearest in nearest_voters(routes, self.ballots).items():
            own, *heard = ballots = [self.ballots[name] for name in (voter, *nearest)]
            if heard:
                named = {
                    name: weights[name] * len(weights)
                    for b in ballots
                    for name in (b.voter, b.author)
                }
                reviews[voter] = Review(
                    self.question, len(self.rounds) + 1, own, tuple(heard), named
                )
        return reviews

    def decision(self, *, id: str, time: float) -> Decision:
        assert self.ending is not None
        first, answer = self.rounds[0], self._tallies[-1].winner
        outcome: Outcome = "no quorum" if self.ending == "no quorum" else "tie"
        weights = self.panel.weights
        return Decision(
            id=id,
            time=time,
            question=replace(self.question, context=""),
            outcome="decided" if answer else outcome,
            ending=self.ending,
            answer=answer,
            support=self.rounds[-1].shares[answer] if answer else 0.0,
            certainty=first.shares.get(answer, 0.0) if answer else 0.0,
            dissent={
                v: choice for v, choice in self.choices.items() if answer and choice != answer
            },
            absentees=first.missed,
            unasked=tuple(v for v in weights if v not in first.ballots and v not in first.missed),
            weights=weights,
            stated_weights=dict(self.panel.stated),
            rounds=tuple(self.rounds),
            usage=sum((u for past in self.rounds for u in past.usage.values()), Usage()),
        )

    @property
    def unaided_leaders(self) -> tuple[str, ...]:
        """The answers that led in the first round, or none if later rounds changed that."""
        first, last = self._tallies[0].leaders, self._tallies[-1].leaders
        return first if first == last else ()

    def _credit(self, ballot: Ballot) -> Ballot:
        """Credit a repeated reason to its first author, so that it is counted only once."""
        if self.rounds and ballot.reason:
            past = self.rounds[-1].ballots
            for given in (past[ballot.voter], *past.values()):
                if (given.choice, given.reason) == (ballot.choice, ballot.reason):
                    return replace(ballot, author=given.author)
        return ballot


def _positions(ballots: Mapping[str, Ballot]) -> dict[str, tuple[str, str]]:
    """Return what must change for a round to be progress: a choice, or a reason's author."""
    return {voter: (ballot.choice, ballot.author) for voter, ballot in ballots.items()}
