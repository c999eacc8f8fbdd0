"""What goes into memory and what comes out. Each value checks itself when it is made."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Self
from unicodedata import category, normalize

from msgspec import Struct

from covey.agents.memory.errors import InvalidFact

KNOWLEDGE = "knowledge"
MAX_NAME = 1_000
MAX_TEXT = 100_000
MAX_ALIASES = 100
MAX_CHANGE = 100_000
MAX_ANSWERS = 10_000

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_APOSTROPHES = "'\u2018\u2019\u02bc"
_STRAIGHT = str.maketrans(dict.fromkeys(_APOSTROPHES, "'"))
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Fact(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A statement that `subject` stands in `relation` to `object`. New entities are created.

    Attributes:
        weight: How strong the fact is, from 0 to 1.
        passage: The text that states it.
        source: Where it came from.
        layer: The layer of the graph that it belongs to.

    Raises:
        InvalidFact: A name is empty, too long or unprintable, or another field is out of range.
    """

    subject: str
    relation: str
    object: str
    weight: float = 1.0
    passage: str = ""
    source: str = ""
    layer: str = KNOWLEDGE

    def __post_init__(self) -> None:
        self.subject = _name("subject", self.subject)
        self.relation = _label("relation", self.relation)
        self.object = _name("object", self.object)
        _check_share("weight", self.weight)
        if self.passage or self.source:
            _check_text("passage", self.passage)
            _check_text("source", self.source)
        if self.layer != KNOWLEDGE:
            self.layer = _label("layer", self.layer)


class Entity(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A node of the graph. In a write, a field left as None keeps its value.

    Attributes:
        name: Its unique name.
        aliases: Other names, which entities may share.
        description: Text that helps to tell it from others with the same alias.
        importance: From 0 to 1. It multiplies the score of each path that reaches it.
        layer: The layer of the graph that it belongs to.

    Raises:
        InvalidFact: A name is empty, too long or unprintable, or another field is out of range.
    """

    name: str
    aliases: Sequence[str] | None = None
    description: str | None = None
    importance: float | None = None
    layer: str | None = None

    def __post_init__(self) -> None:
        self.name = _name("name", self.name)
        if self.aliases is not None:
            self.aliases = _names("aliases", self.aliases)
        if self.description is not None:
            _check_text("description", self.description)
        if self.importance is not None:
            _check_share("importance", self.importance)
        if self.layer is not None:
            self.layer = _label("layer", self.layer)


class Relation(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A relation type.

    Attributes:
        name: Its name, such as "advised_by".
        single: Whether a subject's newer fact supersedes its older one.
        phrases: What questions call the object, such as "adviser".
        inverse: What questions call the subject, such as "student".

    Raises:
        InvalidFact: The name or a phrase is not valid.
    """

    name: str
    single: bool = False
    phrases: Sequence[str] = ()
    inverse: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.name = _label("relation", self.name)
        self.phrases = _names("phrases", self.phrases)
        self.inverse = _names("inverse", self.inverse)


class Match(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Selects the facts that agree with each of `subject`, `relation` and `object` given.

    Raises:
        InvalidFact: There is neither a subject nor an object, or a name is not valid.
    """

    subject: str | None = None
    relation: str | None = None
    object: str | None = None

    def __post_init__(self) -> None:
        if self.subject is None and self.object is None:
            raise InvalidFact("A match needs a subject or an object.")
        if self.subject is not None:
            self.subject = _name("subject", self.subject)
        if self.relation is not None:
            self.relation = _label("relation", self.relation)
        if self.object is not None:
            self.object = _name("object", self.object)


class Change(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """An atomic write. `relations` apply first, then `entities`, `forget` and `facts`.

    Facts that `forget` matches stop holding, and stay in the history.

    Raises:
        InvalidFact: An item has the wrong type, or there are over 100,000 items.
    """

    facts: Sequence[Fact] = ()
    entities: Sequence[Entity] = ()
    relations: Sequence[Relation] = ()
    forget: Sequence[Match] = ()

    def __post_init__(self) -> None:
        parts = (self.facts, self.entities, self.relations, self.forget)
        for items, kind in zip(parts, (Fact, Entity, Relation, Match), strict=True):
            if not all(isinstance(item, kind) for item in items):
                raise InvalidFact(f"The change has something else in place of a {kind.__name__}.")
        if self.size > MAX_CHANGE:
            raise InvalidFact(
                f"The change has {self.size:,} items and the limit is {MAX_CHANGE:,}. Split it."
            )

    @classmethod
    def of(cls, items: Sequence[Fact | Entity | Relation]) -> Self:
        """Sort a mixed list of `items` into one change."""
        return cls(
            [item for item in items if not isinstance(item, Entity | Relation)],
            [item for item in items if isinstance(item, Entity)],
            [item for item in items if isinstance(item, Relation)],
        )

    @property
    def size(self) -> int:
        """How many items it holds."""
        return len(self.facts) + len(self.entities) + len(self.relations) + len(self.forget)


class Purge(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What to erase, with all its history: `entities` by name, and the `facts` that match.

    Raises:
        InvalidFact: `entities` is not a list of valid names.
    """

    entities: Sequence[str] = ()
    facts: Sequence[Match] = ()

    def __post_init__(self) -> None:
        self.entities = _names("entities", self.entities, limit=MAX_CHANGE)


class ConfirmedQuestion(Struct, forbid_unknown_fields=True):
    """A `question`, and the names of its right `answers`.

    Raises:
        InvalidFact: The question is empty, or `answers` is not a list of one or more names.
    """

    question: str
    answers: Sequence[str]

    def __post_init__(self) -> None:
        _check_text("question", self.question)
        self.answers = _names("answers", self.answers, limit=MAX_ANSWERS)
        if not self.question.strip() or not self.answers:
            raise InvalidFact("A confirmation needs a question and at least one answer.")


class Lesson(Struct):
    """A confirmed question about the entity `start`, and the changes of weight that it caused."""

    question: str
    start: str
    answers: list[str]
    via: list[str]
    weights: dict[str, float]


class Receipt(Struct):
    """What a change did.

    Attributes:
        time: When it applied. A query with `at=time` sees memory as the change left it.
        added: How many edges it added.
        ended: How many edges it superseded or forgot.
    """

    time: datetime
    added: int
    ended: int


class Passage(Struct, frozen=True, omit_defaults=True, gc=False):
    text: str = ""
    source: str = ""


class Edge(Struct, gc=False):
    """A stored fact. It held from `since` to just before `until`, which is None while it holds."""

    subject: str
    relation: str
    object: str
    weight: float
    layer: str
    passages: tuple[Passage, ...]
    since: datetime
    until: datetime | None

    def __str__(self) -> str:
        return statement(self.subject, self.relation, self.object)


def statement(subject: str, relation: str, object: str) -> str:
    """A fact in words. This is also the name of the node that records where it came from."""
    return f"{subject} {words(relation)} {object}"[:MAX_NAME]


def words(relation: str) -> str:
    return relation.replace("_", " ")


def tokens(text: str) -> list[re.Match[str]]:
    """Whole words, possessive endings and single signs.

    A word keeps its combining marks and joiners, which `\\w` leaves out, and an inner apostrophe.
    """
    marks = sorted(c for c in set(text) if category(c)[0] == "M" or c in "\u200c\u200d")
    letter, apostrophe = rf"[\w{''.join(marks)}]", f"[{_APOSTROPHES}]"
    ending = rf"{apostrophe}[sS](?!{letter})"
    word = rf"{letter}+(?:(?!{ending}){apostrophe}{letter}+)*"
    return list(re.finditer(rf"{ending}|{word}|\S", text))


def fold(name: str) -> str:
    """Names are one if only their case, spacing, apostrophes or encoding of accents differ."""
    folded = " ".join(_caseless(name).split())
    if not folded.isascii():
        folded = folded.translate(_STRAIGHT)
    return name if folded == name else folded  # one string fewer in memory


def label(text: str) -> str:
    """Relations and layers are lower case, with underscores between words."""
    return "_".join(_caseless(text).replace("_", " ").replace("-", " ").split())


def _caseless(text: str) -> str:
    return normalize("NFC", text.casefold())


def _label(field: str, text: str) -> str:
    result = label(_name(field, text))
    if not result or result[0] in "<>*":
        raise InvalidFact(f"The {field} {text!r} is not a word. Give one such as 'works_at'.")
    return result


def _name(field: str, text: str) -> str:
    name = " ".join(text.split()) if isinstance(text, str) else ""
    if not name or (not name.isprintable() and _UNPRINTABLE.search(name)):
        raise InvalidFact(f"The {field} must be printable text and not empty, but is {text!r:.80}.")
    if len(name) > MAX_NAME:
        raise InvalidFact(
            f"The {field} has {len(name):,} characters and the limit is {MAX_NAME:,}. "
            "Put long text in a passage or description."
        )
    return name


def _names(field: str, texts: Sequence[str], limit: int = MAX_ALIASES) -> tuple[str, ...]:
    if isinstance(texts, str) or len(texts) > limit:
        raise InvalidFact(f"`{field}` must be a list of at most {limit:,} names.")
    return tuple(_name(f"name in `{field}`", text) for text in texts)


def _check_text(field: str, text: str) -> None:
    if not isinstance(text, str) or len(text) > MAX_TEXT or _SURROGATE.search(text):
        raise InvalidFact(f"The {field} must be valid text of at most {MAX_TEXT:,} characters.")


def _check_share(field: str, value: float) -> None:
    # Search relies on this: a longer path never scores higher.
    if type(value) is bool or not isinstance(value, (int, float)) or not 0 <= value <= 1:
        raise InvalidFact(f"The {field} must be a number from 0 to 1, but is {value!r}.")
