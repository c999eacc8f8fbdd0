"""Graph memory: facts as a weighted graph with history, searched over several hops."""

from covey.agents.memory.embedding import SentenceModel
from covey.agents.memory.errors import AmbiguousEntity, InvalidFact, InvalidQuery, UnknownEntity
from covey.agents.memory.facts import (
    Change,
    ConfirmedQuestion,
    Edge,
    Entity,
    Fact,
    Match,
    Purge,
    Receipt,
    Relation,
)
from covey.agents.memory.log import SharedMemory
from covey.agents.memory.memory import Memory
from covey.agents.memory.query import Answer, Interpretation, Path, Query
from covey.agents.memory.recording import Work
from covey.agents.memory.service import Options, Recall, Remember, Remembered, role

__all__ = [
    "AmbiguousEntity",
    "Answer",
    "Change",
    "ConfirmedQuestion",
    "Edge",
    "Entity",
    "Fact",
    "Interpretation",
    "InvalidFact",
    "InvalidQuery",
    "Match",
    "Memory",
    "Options",
    "Path",
    "Purge",
    "Query",
    "Recall",
    "Receipt",
    "Relation",
    "Remember",
    "Remembered",
    "SentenceModel",
    "SharedMemory",
    "UnknownEntity",
    "Work",
    "role",
]
