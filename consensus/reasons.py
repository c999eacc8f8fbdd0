"""Judging reasons, and the default rule by which a voter changes its mind."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial

from msgspec.structs import replace

from covey.consensus.ballots import Ballot, Question, Vote
from covey.consensus.rounds import Review
from covey.protocol import ConfigError
from covey.protocol.guard import guarded
from covey.protocol.usage import Usage

Scorer = Callable[[Question, Ballot], float | Awaitable[float]]
"""How well a ballot's reason supports its choice, from 0 to 1."""

# A voter's own choice has this quality even with no reason, so a feeble one does not move it.
_CONVICTION = 0.2
# A quotation that does not name the choice leaves the last step to the reader.
_INDIRECT = 0.5
_SHORTEST_QUOTE = 3
_FOCUSED_QUOTE = 60

_QUOTE = re.compile(r'"([^"]+)"|“([^“”]+)”|«([^«»]+)»')
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_WORD = re.compile(r"[^\W_]+")
_FILLER = frozenset(
    _WORD.findall(
        "a an and are as at be by can did do does for from has have how in is it its many much of "
        "no on or s that the this to was were what when where which who why will with yes"
    )
)


# A scorer returns only a number, so its usage reaches the revised vote through here.
_scoring_usage: ContextVar[list[Usage]] = ContextVar("scoring_usage")


def charge_scoring(usage: Usage) -> None:
    """Add `usage` to the vote that the calling scorer is helping to revise, if there is one."""
    _scoring_usage.get([]).append(usage)


async def revise_by_reasons(review: Review, scorer: Scorer) -> Vote:
    """Apply the default rule of revision: take the choice with the best reasons.

    Args:
        review: The voter's own ballot and its neighbours'.
        scorer: Grades each distinct reason, once.

    Returns:
        The vote for the next round.

    Raises:
        ConfigError: The scorer returned something other than a number from 0 to 1.
    """
    ballots = (review.own, *review.neighbours)
    argued = {(ballot.choice, ballot.reason): ballot for ballot in ballots if ballot.reason}
    scoring = (guarded("The scorer", partial(scorer, review.question, b)) for b in argued.values())
    used: list[Usage] = []
    token = _scoring_usage.set(used)
    try:
        scores = dict(zip(argued, await asyncio.gather(*scoring), strict=True))
    finally:
        _scoring_usage.reset(token)
    quality = {b.voter: _checked(scores.get((b.choice, b.reason), 0.0)) for b in ballots}
    return replace(reconsider(review, quality), usage=sum(used, Usage()) if used else None)


def _checked(score: object) -> float:
    if not isinstance(score, int | float) or not 0 <= score <= 1:
        raise ConfigError(f"The scorer returned {score!r:.80}. Return a number from 0 to 1.")
    return score


def reconsider(review: Review, quality: Mapping[str, float]) -> Vote:
    """Take the best-argued choice, and pass on its best reason. `quality` is by voter.

    A reason's strength is its quality times its author's credibility. Each author is heard once,
    and each further reason for a choice counts half as much as the one before, so many
    weak reasons do not outweigh a strong one. Votes with no reason move nobody.
    """
    own = review.own

    def strength(ballot: Ballot) -> float:
        return quality[ballot.voter] * review.credibility[ballot.author]

    cases: dict[str, dict[str, Ballot]] = {own.choice: {}}
    for ballot in sorted((own, *review.neighbours), key=strength, reverse=True):
        cases.setdefault(ballot.choice, {}).setdefault(ballot.author, ballot)

    def force(choice: str) -> float:
        argued = sum(strength(b) / 2**rank for rank, b in enumerate(cases[choice].values()))
        return argued + (_CONVICTION * review.credibility[own.voter] if choice == own.choice else 0)

    best = next(iter(cases[max(cases, key=force)].values()))
    return Vote(best.choice, own.confidence if best.choice == own.choice else None, best.reason)


class CitedEvidence:
    """A scorer that looks up what a reason puts in quotation marks.

    The sources are the given documents and the question's own text and context. One quotation that
    is in none of them scores the reason 0. Otherwise its best quotation scores by how much of the
    question it touches and whether it names the choice. Length earns nothing.

    Args:
        *documents: Further texts that reasons may quote.
    """

    def __init__(self, *documents: str) -> None:
        self._documents = [_spaced(document) for document in documents]

    def __call__(self, question: Question, ballot: Ballot) -> float:
        quotes = [_spaced("".join(found)) for found in _QUOTE.findall(ballot.reason)]
        quotes = [quote for quote in quotes if len(quote.split()) >= _SHORTEST_QUOTE]
        if not quotes:
            return 0.0
        asked, given = _parts(question.text)
        sources = [*self._documents, _spaced_source(question.context), _spaced_source(given)]
        # Quoting the question back is no fabrication, and no evidence either.
        quotes = [quote for quote in quotes if quote not in _spaced_source(asked)]
        if not all(any(quote in source for source in sources) for quote in quotes):
            return 0.0
        subject = _terms(asked)
        return max((_bearing(q, subject, ballot.choice, question) for q in quotes), default=0.0)


def _bearing(quote: str, subject: set[str], choice: str, question: Question) -> float:
    # Labels such as "no" and "A" turn up in any text, and mean nothing there.
    named = {a for a in (choice, *question.options) if _terms(a) and _spaced(a) in quote}
    support = float(choice in named) if named else _INDIRECT
    relevance = len(subject & _terms(quote)) / max(len(subject), 1)
    return support * relevance * min(1.0, _FOCUSED_QUOTE / len(quote.split()))


@lru_cache(maxsize=4)
def _parts(text: str) -> tuple[str, str]:
    """The sentences that ask something, and the rest."""
    sentences = _SENTENCE_END.split(text)
    if not (asking := [sentence for sentence in sentences if sentence.endswith("?")]):
        return text, ""
    return " ".join(asking), " ".join(s for s in sentences if not s.endswith("?"))


def _spaced(text: str) -> str:
    """The words alone, with a space at each end so that `in` matches whole words."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


# Every ballot of a round is checked against the same, perhaps long, text.
_spaced_source = lru_cache(maxsize=8)(_spaced)


def _terms(text: str) -> set[str]:
    # The first five letters are a crude stem, which needs no dictionary.
    return {word[:5] for word in _WORD.findall(text.casefold()) if word not in _FILLER}
