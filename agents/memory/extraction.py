"""Facts from a model: what it is asked, and which of its answers are believed."""

import json
import re
import unicodedata
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from covey.agents.memory.embedding import STOP_WORDS
from covey.agents.memory.errors import InvalidFact
from covey.agents.memory.facts import Fact, fold
from covey.protocol import CoveyError

MAX_ENTITY_WORDS, MAX_RELATION_WORDS = 12, 5
_PLACEHOLDERS = frozenset(["none", "null", "n/a", "unknown", "subject", "relation", "object"])
_NAMELESS = (STOP_WORDS | _PLACEHOLDERS) - {"will"}

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR")


class ExtractionFailed(CoveyError):
    """No facts could be read from a text."""


class Triple(Struct, forbid_unknown_fields=True):
    subject: Annotated[str, Meta(description="A name, never a pronoun.")]
    relation: Annotated[str, Meta(description="A short verb phrase, such as works_at.")]
    object: str


class Rejected(Struct):
    proposal: Any
    reason: str


def ask(text: str, relations: list[str]) -> dict[str, Any]:
    """An `Ask`, as JSON so that a memory need not import the workflow engine."""
    known = f"Use these relations where they fit: {', '.join(relations)}.\n" if relations else ""
    # Each example includes its text, or a small model copies the example's relation into its facts.
    prompt = (
        "List the facts that the last text states. Copy each subject and object from it, and use "
        f"names, never pronouns.\n{known}\n"
        'Text: "Marie Curie discovered radium."\n'
        '{"facts": [{"subject": "Marie Curie", "relation": "discovered", "object": "radium"}]}\n\n'
        'Text: "The Nile flows through Egypt."\n'
        '{"facts": [{"subject": "Nile", "relation": "flows through", "object": "Egypt"}]}\n\n'
        f"Text: {json.dumps(text, ensure_ascii=False)}"
    )
    fact = _object({field: {"type": "string"} for field in Triple.__struct_fields__})
    return {"text": prompt, "output": _object({"facts": {"type": "array", "items": fact}})}


def proposed(reply: dict[str, Any]) -> list[Any]:
    if not isinstance(found := (reply.get("output") or {}).get("facts"), list):
        raise ExtractionFailed(
            f"The extractor gave no list of facts, so nothing was stored. {reply.get('reason', '')}"
            " Give it less text at once, or use a stronger model."
        )
    return found


def validate(
    proposals: Sequence[Any], text: str, source: str, *, from_text: bool
) -> tuple[list[Fact], list[Rejected]]:
    """Facts taken `from_text` must name what it names, and keep only the sentences that do."""
    facts, rejected = [], []
    sentences = re.split(r"(?<=[.!?])\s+", text.strip())
    folded = [*map(fold, sentences)]
    for proposal in proposals:
        try:
            fact = _plausible(proposal, text, source)
            if from_text:
                fact.passage = " ".join(sentences[_stating(fact, folded)])
            facts.append(fact)
        except (InvalidFact, ValidationError) as error:
            rejected.append(Rejected(proposal, str(error)))
    return facts, rejected


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties]}


def _plausible(proposal: Any, text: str, source: str) -> Fact:
    if isinstance(proposal, dict):  # a model may add fields, or write a year as a number
        values = {field: proposal.get(field, "") for field in Triple.__struct_fields__}
        proposal = {f: str(v) if type(v) in (int, float) else v for f, v in values.items()}
    triple = convert(proposal, Triple)
    fact = Fact(triple.subject, triple.relation, triple.object, passage=text, source=source)
    if fact.relation in _PLACEHOLDERS or fact.relation.count("_") >= MAX_RELATION_WORDS:
        raise InvalidFact(f"{fact.relation!r} is not a relation.")
    for name in (fact.subject, fact.object):
        key = fold(name)
        is_acronym = name.isalpha() and name.isupper() and len(name) > 1  # "US", "WHO"
        if (key in _NAMELESS and not is_acronym) or not any(map(str.isalnum, key)):
            raise InvalidFact(f"{name!r} names nothing.")
        if key.count(" ") >= MAX_ENTITY_WORDS:
            raise InvalidFact(f"{name!r:.80} is a sentence, not an entity.")
    if fold(fact.subject) == fold(fact.object):
        raise InvalidFact("The subject and the object are the same.")
    return fact


def _stating(fact: Fact, sentences: list[str]) -> slice:
    """The fewest consecutive sentences that name both entities."""
    subjects, objects = _naming(fact.subject, sentences), _naming(fact.object, sentences)
    spans = [sorted((first, second)) for first in subjects for second in objects]
    low, high = min(spans, key=lambda pair: pair[1][1] - pair[0][0])
    return slice(low[0], max(low[1], high[1]) + 1)


def _is_whole(found: re.Match[str]) -> bool:
    """Whether no word runs on at either end, which cannot be told in scripts without spaces."""
    low, high = found.span()
    beside = found.string[max(low - 1, 0) : low] + found.string[high : high + 1]
    return not any(
        unicodedata.category(char)[0] in "LMN"
        and not unicodedata.name(char, "").startswith(_UNSPACED)
        for char in beside
    )


def _naming(name: str, sentences: list[str]) -> list[tuple[int, int]]:
    """The first and last sentence of each mention. They differ for a name such as "Dr. Lee"."""
    starts = [0, *accumulate(len(sentence) + 1 for sentence in sentences)]
    found = re.finditer(re.escape(fold(name)), " ".join(sentences))
    mentions = [
        (bisect(starts, each.start()) - 1, bisect(starts, each.end() - 1) - 1)
        for each in islice(filter(_is_whole, found), 100)
    ]
    if not mentions:
        raise InvalidFact(f"{name!r} is not in the text.")
    return mentions
