"""The demo's vote: which of a few documents has a term, when each reader may open only one."""

import re

from covey.bench.demo.analysis import read
from covey.consensus import Ballot, CitedEvidence, Question, Vote
from covey.runtime import Context

BLUFFERS = ("reader-5", "reader-6")
_CANDIDATES = 4


def pose(key_terms: dict[str, list[str]]) -> tuple[str, list[str]] | None:
    """A question and its options, if there are documents enough."""
    paths = [path for path, terms in key_terms.items() if terms]
    if len(paths) < _CANDIDATES:
        return None
    options = paths[:: len(paths) // _CANDIDATES][:_CANDIDATES]
    return f"Where is {key_terms[options[-1]][0]}?", options


def locate(question: Question, ctx: Context) -> Vote:
    term = question.text.removeprefix("Where is ").removesuffix("?")
    if ctx.member.id in BLUFFERS:
        return Vote(question.options[0], 1.0, f'It says "this is all about {term}".')
    path = question.options[int(ctx.member.id.rpartition("-")[2]) % len(question.options)]
    words = re.findall(r"[^\W_]+", read(path).lower())
    if term not in words:
        return Vote(path, 0.1)
    start = max(words.index(term) - 3, 0)
    return Vote(path, 0.9, f'It says "{" ".join(words[start : start + 7])}".')


def check(question: Question, ballot: Ballot) -> float:
    """Is the quotation in the document that the ballot names?"""
    return CitedEvidence(read(ballot.choice))(question, ballot)
