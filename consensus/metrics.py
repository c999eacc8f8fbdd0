"""What votes report to Prometheus."""

from collections.abc import Mapping

from covey.consensus.decision import Decision
from covey.runtime import Fleet, Metric

DECISIONS = Metric.counter(
    "decisions", "Decisions, by outcome.", "outcome", values=("decided", "tie", "no_quorum")
)
ROUNDS = Metric.histogram("decision_rounds", "Rounds in a decision.", buckets=(1, 2, 3, 5, 10))
ABSENCES = Metric.counter("voter_absences", "Votes that got no usable ballot from it.", "voter")
CREDIBILITY = Metric.gauge(
    "voter_credibility", "A voter's share of its panel's weight.", "voter", "topic"
)


def count_decision(fleet: Fleet, decision: Decision) -> None:
    stats = fleet.stats
    stats.add(DECISIONS, decision.outcome.replace(" ", "_"))
    stats.observe(ROUNDS, value=len(decision.rounds))
    for voter in decision.absentees:
        stats.add(ABSENCES, voter)


def show_credibility(fleet: Fleet, topic: str, weights: Mapping[str, float]) -> None:
    for voter, weight in weights.items():
        fleet.stats.set(CREDIBILITY, voter, topic, to=weight)
