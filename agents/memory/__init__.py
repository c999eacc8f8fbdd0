"""Graph memory: facts as a weighted graph with history, searched over several hops."""

from covey.agents.memory.embedding import SentenceModel
from covey.agents.memory.errors import AmbiguousEntity, InvalidFact, InvalidQuery, UnknownEntity
from covey.agents.memory.facts import (
    Change,
    Confirmation,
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
from covey.agents.memory.query import Answer, Path, Query, Reading
from covey.agents.memory.recording import Work
from covey.agents.memory.service import Options, Recall, Remember, Remembered, role

__all__ = [
    "AmbiguousEntity",
    "Answer",
    "Change",
    "Confirmation",
    "Edge",
    "Entity",
    "Fact",
    "InvalidFact",
    "InvalidQuery",
    "Match",
    "Memory",
    "Options",
    "Path",
    "Purge",
    "Query",
    "Reading",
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
