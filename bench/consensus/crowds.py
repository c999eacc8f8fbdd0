"""Simulated crowds of voters, each built around one way in which weighting can help or harm."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from covey.bench.consensus.items import Item

ITEMS = 600


@dataclass(frozen=True)
class Group:
    """Voters of one kind."""

    size: int
    accuracy: float
    # How often a member gives the group's shared answer, right or wrong, in place of its own.
    cohesion: float = 0.0
    # How often a member gives the first option, whatever the question.
    bias: float = 0.0
    # How often a member falls for a question's trap, where it has one.
    gullibility: float = 0.0


@dataclass(frozen=True)
class Crowd:
    """Groups of voters, and the questions that they are asked."""

    groups: Sequence[Group]
    options: int = 4
    # The share of questions that have a trap: a wrong answer that tempts every gullible voter.
    traps: float = 0.0
    # The share of questions whose truth is the first option, beyond its fair share.
    skew: float = 0.0
    # Whether the options are grades, so that a mistake is a neighbour of the truth.
    ordered: bool = False
    # How many voters see each question, if not all do.
    asked: int | None = None

    def items(self, count: int = ITEMS, seed: int = 0) -> list[Item]:
        chance = random.Random(seed)
        return [self._item(chance) for _ in range(count)]

    def _item(self, chance: random.Random) -> Item:
        truth = 0 if chance.random() < self.skew else chance.randrange(self.options)
        votes = list(enumerate(self._answers(truth, chance)))
        if self.asked:
            votes = chance.sample(votes, self.asked)
        return Item({f"v{voter}": str(answer) for voter, answer in votes}, str(truth))

    def _answers(self, truth: int, chance: random.Random) -> Iterator[int]:
        reach = 1 if self.ordered else self.options
        wrong = [option for option in range(self.options) if 0 < abs(option - truth) <= reach]
        trap = chance.choice(wrong) if chance.random() < self.traps else None

        def answer(group: Group) -> int:
            if chance.random() < group.bias:
                return 0
            if trap is not None and chance.random() < group.gullibility:
                return trap
            return truth if chance.random() < group.accuracy else chance.choice(wrong)

        for group in self.groups:
            shared = answer(group)
            for _ in range(group.size):
                yield shared if chance.random() < group.cohesion else answer(group)


def individuals(*accuracies: float, each: int = 1, gullibility: float = 0.0) -> list[Group]:
    return [Group(each, accuracy, gullibility=gullibility) for accuracy in accuracies]


_MIXED = individuals(0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85)

CROWDS = {
    "three alike": Crowd([Group(3, 0.75)], options=2),
    "five alike": Crowd([Group(5, 0.6)]),
    "nine alike": Crowd([Group(9, 0.65)], options=2),
    "mixed skill": Crowd(_MIXED, options=2),
    "one expert": Crowd([Group(1, 0.95), Group(4, 0.5)]),
    "experts among guessers": Crowd([Group(3, 0.9), Group(6, 0.3)]),
    "strong few": Crowd(
        [Group(4, 0.96, cohesion=0.95), Group(7, 0.35, gullibility=0.4)], options=5, traps=0.6
    ),
    "strong few, two options": Crowd([Group(3, 0.95, cohesion=0.95), Group(8, 0.55)], options=2),
    "strong few, weak families": Crowd(
        [Group(4, 0.95, cohesion=0.9), *[Group(2, 0.35, cohesion=0.6)] * 4]
    ),
    "strong few, hard questions": Crowd(
        [Group(4, 0.92, cohesion=0.9), Group(7, 0.45, gullibility=0.45)], traps=0.8
    ),
    "close weak family": Crowd([Group(4, 0.5, cohesion=0.95), Group(5, 0.75)]),
    "weak family": Crowd([Group(4, 0.55, cohesion=0.8), Group(5, 0.75)]),
    "weak family, two options": Crowd([Group(4, 0.6, cohesion=0.8), Group(5, 0.78)], options=2),
    "three families": Crowd([Group(3, p, cohesion=0.7) for p in (0.55, 0.65, 0.8)]),
    "copies of the worst": Crowd([Group(5, 0.25, cohesion=1), *_MIXED], options=30),
    "misled judges": Crowd(
        [Group(2, 0.9, cohesion=0.7), Group(4, 0.72), Group(6, 0.85, gullibility=0.85)],
        options=2,
        traps=0.55,
    ),
    "hard questions": Crowd(individuals(0.6, 0.75, 0.9, each=3, gullibility=0.6), traps=0.3),
    "guessers": Crowd([Group(5, 0.8), Group(4, 0.5)], options=2),
    "a third never vary": Crowd([Group(6, 0.7), Group(3, 0.5, bias=1)], options=3),
    "biased voters": Crowd([Group(4, 0.8), Group(5, 0.8, bias=0.6)], options=2),
    "adversaries": Crowd([Group(6, 0.78), Group(3, 0.15)], options=2),
    "rare class": Crowd(_MIXED, options=2, skew=0.8),
    "ordered grades": Crowd(individuals(0.4, 0.55, 0.7, each=2), options=5, ordered=True),
    "free answers": Crowd(individuals(0.2, 0.3, 0.4, 0.5, 0.6, 0.7), options=50),
    "five of forty": Crowd(individuals(0.3, 0.5, 0.7, 0.9, each=10), asked=5),
    "three of twenty": Crowd(individuals(0.5, 0.65, 0.8, 0.9, each=5), options=2, asked=3),
}
