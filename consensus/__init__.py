"""Agents that disagree reach one answer, by credibility-weighted votes and checked reasons."""

from covey.consensus.ballots import Ballot, Normaliser, Question, SpoiledBallot, Vote
from covey.consensus.decision import Decision, Round, VoteChange
from covey.consensus.driver import decide
from covey.consensus.explanation import explain
from covey.consensus.reasons import CitedEvidence, Scorer, revise_by_reasons
from covey.consensus.records import (
    AlreadyConfirmed,
    Standing,
    UnknownDecision,
    UnknownTopic,
    confirm,
    forget_topic,
    get_decision,
    list_decisions,
    list_topics,
    standings,
)
from covey.consensus.rounds import Review
from covey.consensus.voters import voter

__all__ = [
    "AlreadyConfirmed",
    "Ballot",
    "CitedEvidence",
    "Decision",
    "Normaliser",
    "Question",
    "Review",
    "Round",
    "Scorer",
    "SpoiledBallot",
    "Standing",
    "UnknownDecision",
    "UnknownTopic",
    "Vote",
    "VoteChange",
    "confirm",
    "decide",
    "explain",
    "forget_topic",
    "get_decision",
    "list_decisions",
    "list_topics",
    "revise_by_reasons",
    "standings",
    "voter",
]
