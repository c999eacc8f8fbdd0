"""Facts from text: what a model is asked, and which of its answers are believed."""

import json
import re
from typing import Any

from msgspec import Struct

from covey.agents.memory.embedding import STOP_WORDS
from covey.agents.memory.errors import InvalidFact
from covey.agents.memory.facts import Fact, fold
from covey.protocol import CoveyError

MAX_ENTITY_WORDS, MAX_RELATION_WORDS = 12, 5
MAX_FACTS = 1_000
_PLACEHOLDERS = frozenset(["none", "null", "n/a", "unknown", "subject", "relation", "object"])
_FIELDS = ("subject", "relation", "object")


class ExtractionFailed(CoveyError):
    """No facts could be read from a text."""


class Rejected(Struct):
    proposal: Any
    reason: str


def request(text: str, relations: list[str]) -> dict[str, Any]:
    """The payload for a model role's `ask`."""
    known = f"Use these relations where they fit: {', '.join(relations)}.\n" if relations else ""
    prompt = (
        "List the facts that the text states. Answer with JSON only, in this form:\n"
        '{"facts": [{"subject": "Marie Curie", "relation": "born_in", "object": "Warsaw"}]}\n'
        f"Copy each subject and object from the text, and use names, never pronouns.\n{known}"
        f"The text, as a JSON string:\n{json.dumps(text, ensure_ascii=False)}"
    )
    fact = _object({field: {"type": "string"} for field in _FIELDS})
    return {"text": prompt, "output": _object({"facts": {"type": "array", "items": fact}})}


def validate(reply: Any, text: str, source: str) -> tuple[list[Fact], list[Rejected]]:
    facts, rejected = [], []
    sentences = re.split(r"(?<=[.!?])\s+", text.strip())
    for proposal in _proposals(reply)[:MAX_FACTS]:
        try:
            fact = _plausible(proposal, fold(text))
        except InvalidFact as error:
            rejected.append(Rejected(proposal, str(error)))
            continue
        fact.passage, fact.source = _passage(fact, sentences) or text, source
        facts.append(fact)
    return facts, rejected


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties]}


def _proposals(reply: Any) -> list[Any]:
    found = (reply.get("output") or reply.get("text")) if isinstance(reply, dict) else reply
    if isinstance(found, str) and (opening := re.search(r"[{\[]", found)):
        try:  # models put prose or a code fence around their JSON
            found = json.JSONDecoder().raw_decode(found, opening.start())[0]
        except (ValueError, RecursionError):
            found = None
    found = found.get("facts") if isinstance(found, dict) else found
    if not isinstance(found, list):
        raise ExtractionFailed(
            f'The extractor answered {reply!r:.200}, not {{"facts": [...]}}. Nothing was stored. '
            "Try again, or use a stronger model."
        )
    return found


def _plausible(proposal: Any, text: str) -> Fact:
    if not isinstance(proposal, dict):
        raise InvalidFact("It is not an object with a subject, a relation and an object.")
    values = (proposal.get(field, "") for field in _FIELDS)
    subject, relation, object = (str(v) if type(v) in (int, float) else v for v in values)
    fact = Fact(subject, relation, object)
    if fact.relation in _PLACEHOLDERS or fact.relation.count("_") >= MAX_RELATION_WORDS:
        raise InvalidFact(f"{fact.relation!r} is not a relation.")
    for name in (fact.subject, fact.object):
        key = fold(name)
        pronoun = key in STOP_WORDS and not (name.isupper() and len(name) > 1)
        if pronoun or key in _PLACEHOLDERS or not any(map(str.isalnum, key)):
            raise InvalidFact(f"{name!r} names nothing.")
        if key.count(" ") >= MAX_ENTITY_WORDS:
            raise InvalidFact(f"{name!r:.80} is a sentence, not an entity.")
        if not _mentions(text, key):
            raise InvalidFact(f"{name!r} is not in the text.")
    if fold(fact.subject) == fold(fact.object):
        raise InvalidFact("The subject and the object are the same.")
    return fact


def _mentions(text: str, name: str) -> bool:
    # Only ASCII letters bound a word, since many scripts put no spaces between words.
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", text))


def _passage(fact: Fact, sentences: list[str]) -> str:
    """The fewest consecutive sentences that name both entities."""
    subjects, objects = (
        [n for n, sentence in enumerate(sentences) if _mentions(fold(sentence), fold(name))]
        for name in (fact.subject, fact.object)
    )
    spans = [sorted((first, second)) for first in subjects[:100] for second in objects[:100]]
    low, high = min(spans, key=lambda span: span[1] - span[0], default=(0, -1))
    return " ".join(sentences[low : high + 1])
