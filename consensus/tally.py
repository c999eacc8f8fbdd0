"""Counting one round."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from covey.consensus.panel import Panel
from covey.protocol import ConfigError

MAX_ROUNDS = 20
# Sums of weights that differ by less than this are equal.
ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Rules:
    threshold: float = 2 / 3  # the share of the weight cast that is a clear majority
    quorum: float = 0.5  # more than this share of the invited weight must vote
    rounds: int = 3  # at most, the first included

    def __post_init__(self) -> None:
        if not 0.5 < self.threshold <= 1:
            raise ConfigError(f"The threshold is {self.threshold}. Give over 0.5, and at most 1.")
        if not 0 <= self.quorum <= 1:
            raise ConfigError(f"The quorum is {self.quorum}. Give a share from 0 to 1.")
        if not 1 <= self.rounds <= MAX_ROUNDS:
            raise ConfigError(f"The round limit is {self.rounds}. Give 1 to {MAX_ROUNDS}.")

    def quorate(self, turnout: float) -> bool:
        return turnout > min(self.quorum + ROUNDING, 1 - ROUNDING)


@dataclass(frozen=True)
class Tally:
    shares: dict[str, float]  # of the invited weight, by answer
    leaders: tuple[str, ...]  # several if they tie; none without a quorum
    clear: bool = False

    @property
    def winner(self) -> str | None:
        return self.leaders[0] if len(self.leaders) == 1 else None


def shares(weights: Mapping[str, float], choices: Mapping[str, str]) -> dict[str, float]:
    """The weight behind each answer, in the answers' sorted order."""
    behind: dict[str, list[float]] = {}
    for voter, choice in choices.items():
        behind.setdefault(choice, []).append(weights[voter])
    return {answer: min(math.fsum(behind[answer]), 1.0) for answer in sorted(behind)}


def count(
    panel: Panel, first: Mapping[str, str], current: Mapping[str, str], rules: Rules
) -> Tally:
    """Count the `current` choices. `first` has the ones that the same voters made unaided."""
    held = shares(panel.weights, current)
    turnout = math.fsum(held.values())
    if not rules.quorate(turnout):
        return Tally(held, ())
    leaders = _likeliest(panel, first, current, held) if len(held) > 1 else tuple(held)
    clear = len(leaders) == 1 and held[leaders[0]] >= (rules.threshold - ROUNDING) * turnout
    return Tally(held, leaders, clear)


def _likeliest(
    panel: Panel, first: Mapping[str, str], current: Mapping[str, str], answers: Iterable[str]
) -> tuple[str, ...]:
    # A voter's record describes its unaided answers, so one that has moved brings only its weight.
    unmoved = {voter: choice for voter, choice in current.items() if choice == first[voter]}
    scores = panel.evidence(unmoved, answers)
    for voter in sorted(current.keys() - unmoved.keys()):
        scores[current[voter]] += panel.strengths[voter]
    enough = max(scores.values()) - panel.margin(current) - ROUNDING
    return tuple(answer for answer, score in scores.items() if score >= enough)
