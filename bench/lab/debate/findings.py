"""Accuracy and cost of each condition and its baselines, with paired comparisons."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec import Struct

from covey.bench.lab.debate.holding import METHODS, Debate
from covey.bench.lab.debate.runner import Proceedings
from covey.bench.lab.debate.study import Condition
from covey.bench.lab.inference import Interval, paired_difference, proportion, samples_to_settle
from covey.bench.lab.tables import TextTable, duration
from covey.protocol.usage import Usage

BASELINES = [method for method in METHODS if method != "debate"]


class MethodSummary(Struct, frozen=True):
    """One method in one condition. Figures are means for a question."""

    condition: Condition
    method: str
    accuracy: Interval
    debate_gain: Interval | None  # The debate's accuracy less this baseline's.
    unanswered: int
    tokens: float
    cost: float | None
    rounds: float
    messages: float
    seconds: float


def marks(debates: Sequence[Debate], method: str = "debate") -> list[bool]:
    return [debate.verdicts[method].correct for debate in debates]


def findings(debates: Sequence[Debate]) -> Iterator[MethodSummary]:
    for method in METHODS:
        verdicts, right = [debate.verdicts[method] for debate in debates], marks(debates, method)
        usage = sum((verdict.usage for verdict in verdicts), Usage())
        yield MethodSummary(
            debates[0].condition,
            method,
            proportion(right),
            None if method == "debate" else paired_difference(marks(debates), right),
            sum(verdict.answer is None for verdict in verdicts),
            usage.tokens / len(debates),
            usage.cost / len(debates) if usage.requests and usage.cost is not None else None,
            fmean(verdict.rounds for verdict in verdicts),
            fmean(verdict.messages for verdict in verdicts),
            fmean(verdict.seconds for verdict in verdicts),
        )


def by_setting(record: Proceedings) -> dict[str, list[list[Debate]]]:
    """The debates of the topologies that met under each setting."""
    groups = defaultdict[str, list[list[Debate]]](list)
    for condition, debates in record.debates.items():
        groups[condition.setting].append(debates)
    return groups


def table(setting: str, rivals: Sequence[Sequence[Debate]]) -> TextTable:
    header = ["topology", "method", "accuracy, %", "debate's gain", "tokens", "cost"]
    rows = [
        [
            each.condition.topology * (each.method == "debate"),
            METHODS[each.method],
            _points(each.accuracy),
            _points(each.debate_gain, "+") if each.debate_gain else "",
            f"{each.tokens:,.0f}",
            "-" if each.cost is None else f"${each.cost:.3g}",
            f"{each.rounds:.1f}",
            f"{each.messages:.1f}",
            duration(each.seconds),
        ]
        for debates in rivals
        for each in findings(debates)
    ]
    return TextTable(setting, [*header, "rounds", "messages", "time"], rows, conclusion(rivals))


def conclusion(rivals: Sequence[Sequence[Debate]]) -> str:
    """The best topology against each other one, with intervals widened for the number of pairs."""
    best, *others = sorted(rivals, key=lambda debates: -sum(marks(debates)))
    pairs, sentences = math.comb(len(rivals), 2), []
    for other in others:
        a, b = marks(best), marks(other)
        gain = paired_difference(a, b, pairs)
        names = best[0].condition.topology, other[0].condition.topology
        if gain.excludes(0):
            sentences.append(f"{names[0]} beats {names[1]} by {_points(gain)} points.")
            continue
        needed = samples_to_settle([x - y for x, y in zip(a, b, strict=True)], pairs)
        more = f" About {needed:,} questions would settle it." if needed else ""
        sentences.append(f"{' and '.join(names)} are within noise: {_points(gain, '+')}.{more}")
    return " ".join(sentences)


def notes(record: Proceedings) -> list[str]:
    found = [
        f"Figures are means over {len(record.problems):,} questions, with 95% intervals. The "
        "debate's gain is its accuracy less that baseline's, paired by question."
    ]
    if any("scripted" in voter for voter in record.study.voters()):
        found.append(
            "SCRIPTED VOTERS took part. They follow a seeded script and their tokens are "
            "simulated, so these figures say nothing about real models."
        )
    replies = [
        speech.said.choice
        for debates in record.debates.values()
        for debate in debates
        for held in debate.transcript
        for speech in held
        if speech.voter not in debate.faulty
    ]
    if blank := replies.count(None):
        found.append(f"{blank:,} of the debates' {len(replies):,} replies had no readable answer.")
    return found


def describe(usage: Usage) -> str:
    cost = "no known price" if usage.cost is None else f"${usage.cost:,.4f}"
    return f"{usage.requests:,} requests, {usage.tokens:,} tokens, {cost}"


def _points(share: Interval, sign: str = "") -> str:
    value, low, high = (f"{100 * end:{sign}.1f}" for end in share)
    return f"{value} ({low} to {high})"
