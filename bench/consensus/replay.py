"""Recorded votes, replayed through the consensus core and scored against the known answers."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean

from covey.bench.consensus.items import Item
from covey.consensus.credibility import MAX_LABELS, Credibility
from covey.consensus.panel import Panel
from covey.consensus.tally import Rules, count
from covey.consensus.thrift import next_to_ask

ORDERS = 5


@dataclass(frozen=True)
class Score:
    """The scores of one replay, as percentages."""

    majority: float
    covey: float
    votes_used: float

    @property
    def gain(self) -> float:
        return self.covey - self.majority


def measure(
    sets: Mapping[str, Sequence[Item]], *, truth_share: float, thrifty: bool
) -> dict[str, Score]:
    return {n: replay(items, truth_share=truth_share, thrifty=thrifty) for n, items in sets.items()}


def mean(scores: Iterable[Score]) -> Score:
    return Score(*map(fmean, zip(*map(astuple, scores), strict=True)))


def replay(items: Sequence[Item], *, truth_share: float, thrifty: bool = False) -> Score:
    """The mean of several shuffled orders, each from a cold start."""
    answers = sorted({choice for item in items for choice in item.choices.values()})
    # The files do not list the options, so a short list of answers is taken to be them.
    options = answers if 2 <= len(answers) <= MAX_LABELS else []
    runs = [_run(items, options, truth_share, thrifty, seed) for seed in range(ORDERS)]
    majority = fmean(credit(commonest(i.choices), i.truth) for i in items if i.truth is not None)
    covey, used = map(fmean, zip(*runs, strict=True))
    return Score(100 * majority, 100 * covey, 100 * used)


def _run(
    items: Sequence[Item], options: list[str], truth_share: float, thrifty: bool, seed: int
) -> tuple[float, float]:
    chance, credibility, rules = random.Random(seed), Credibility(), Rules()
    credits, used = [], 0
    for item in chance.sample(items, len(items)):
        stated = dict.fromkeys(item.choices, 1.0)
        panel = Panel(credibility, stated, options)
        choices = {} if thrifty else item.choices
        while thrifty and (batch := next_to_ask(panel, choices, choices, rules)):
            choices |= {voter: item.choices[voter] for voter in batch}
        used += len(choices)
        tally = count(panel, choices, choices, rules)
        if item.truth is not None:
            credits.append(credit(tally.leaders, item.truth))

        panel.learn_from_agreement(choices, tally.leaders)
        told = chance.random() < truth_share
        if told and item.truth is not None and (item.truth in options or not options):
            Panel(credibility, stated, options).learn_from_truth(choices, item.truth)
    return fmean(credits), used / sum(len(item.choices) for item in items)


def commonest(choices: dict[str, str]) -> list[str]:
    counts = Counter(choices.values())
    return [answer for answer, votes in counts.items() if votes == max(counts.values())]


def credit(leaders: Collection[str], truth: str) -> float:
    """A tie among k answers that include the right one scores 1/k."""
    return 1 / len(leaders) if truth in leaders else 0.0
