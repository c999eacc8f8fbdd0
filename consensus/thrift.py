"""Whom to ask next, when every answer costs money."""

import math
from collections.abc import Collection, Mapping

from covey.consensus.panel import Panel
from covey.consensus.tally import ROUNDING, Rules, shares

# If one voter could settle a vote, the others would never be asked, and a lucky lead would last.
_FEWEST_BACKERS = 2


def next_to_ask(
    panel: Panel, asked: Collection[str], choices: Mapping[str, str], rules: Rules
) -> list[str]:
    """The fewest voters who could now settle the vote; none once the rest cannot overturn it."""
    waiting = [voter for voter in panel.weights if voter not in asked]
    if _is_audit(panel.credibility.decisions + 1):
        return waiting

    def priority(voter: str) -> float:
        # An exploration bonus gets little-known voters asked, so that their records grow.
        return panel.strengths[voter] + 1 / math.sqrt(1 + panel.records[voter].answered)

    behind = shares(panel.weights, choices)
    held = sorted(behind.values(), reverse=True)
    backers = sum(behind[choice] == held[0] for choice in choices.values())
    lead, turnout = sum(held[:1]) - sum(held[1:2]), sum(held)
    rest = math.fsum(panel.weights[voter] for voter in waiting)
    batch: list[str] = []
    for voter in sorted(waiting, key=priority, reverse=True):
        seconded = backers + len(batch) >= _FEWEST_BACKERS
        if seconded and lead > rest + ROUNDING and rules.quorate(turnout):
            break
        batch.append(voter)
        share = panel.weights[voter]
        lead, turnout, rest = lead + share, turnout + share, rest - share
    return batch


def _is_audit(number: int) -> bool:
    """Everyone is asked at a topic's 4th, 9th, 16th... decision, so no good voter is missed."""
    return number > 1 and math.isqrt(number) ** 2 == number
