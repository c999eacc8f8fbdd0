"""A question as cues: the words that may name a step, in the order in which steps are taken.

Questions nest outwards from their entity. "Where did the colleagues of Ada's adviser study?" gives
adviser, colleagues, study, where. A word's part is guessed from the small words around it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from covey.agents.memory import english
from covey.agents.memory.english import (
    ARTICLES,
    ASKING,
    BE,
    DO,
    FUNCTION_WORDS,
    HAVE,
    PREPOSITIONS,
    lemma,
)
from covey.agents.memory.facts import fold, tokens

ENTITY = "\0"
MAX_CUES = 12
_VAGUE = frozenset(map(lemma, english.VAGUE))
# The step that "grand" adds before each of these words: a grandson is a child's son.
_KIN = dict.fromkeys(("parent", "father", "dad", "pa", "mother", "mom", "mum", "ma"), "parent")
_KIN |= dict.fromkeys(("child", "son", "daughter"), "child")
_PHRASES = (
    (r"^what (?:do|does|did) (.*\0.*) do$", r"what is \1 's occupation"),
    (r"^what (.*\0.* die) (?:from|of)$", r"why \1"),
    (r"^what killed (.*\0.*)", r"why did \1 die"),
    (r"\b(is|are|was|were) about\b", r"\1 topic"),
    (r"^what (?:is|was) (.*\0.*) about$", r"what is \1 's topic"),
    (r"^(?:is|was) (.*\0.*?) (?:an? )?(\w+) or (?:an? )?\w+$", r"what is \1 's \2"),
)

# A noun ("the adviser of") and a verb must each be a step. An `asked` word says what the answer is
# ("which city"), a `type` what something on the way is ("the papers that"), and a `modifier`
# belongs to the noun after it.
Part = Literal["noun", "verb", "asked", "type", "modifier", "vague"]


@dataclass(frozen=True)
class Cue:
    word: str
    part: Part
    position: int
    # Whether the step leads to the one who does or is what the word says, or away from that one.
    to_doer: bool | None = None
    preposition: str = ""
    is_shared: bool = False  # whether it stands beside "also", "together" or "the same"


@dataclass(frozen=True)
class Wording:
    template: str
    cues: list[Cue]
    shares: bool  # "the same", "together": a step is taken there and back
    excludes: bool  # "other", "also": the entity is not its own answer


def parse(before: str, after: str, is_known: Callable[[str], bool]) -> Wording:
    """Read the text around an entity. `is_known` says whether a relation is called by a word."""
    words = [*_words(before, is_known), ENTITY, *_words(after, is_known)]
    sentence = _Sentence(_plainly(words))
    cues = [sentence.cue(position) for position in sentence.outwards()]
    if cues and cues[0].part == "noun" and words[: words.index(ENTITY)][-1:] == ["in"]:
        cues.insert(0, Cue("location", "vague", -1, False))  # "the firms in Oslo"
    shares = not english.SHARING.isdisjoint(words) or "also" in words
    excludes = shares or not english.OTHERS.isdisjoint(words)
    template = " ".join(word for word in words if word not in ARTICLES).replace(ENTITY, "_")
    return Wording(template, cues, shares, excludes)


def _words(text: str, is_known: Callable[[str], bool]) -> list[str]:
    text = re.sub(r"\b(you|we) know\b|\bname of\b", " ", fold(text).replace("_", " "))
    text = re.sub(r"\b(what|who|where|when|how)'s\b", r"\1 is", text)
    text = re.sub(r"^ ?'(?= )|(?<=s)'(?= )", "'s", text)
    found = [token[0] for token in tokens(text) if token[0][0].isalnum() or token[0] == "'s"]
    words: list[str] = []
    while found:
        word = found.pop(0)
        for length in (2, 1):  # An idiom, such as "other half", is one word.
            rest = found[:length]
            for idiom in ("_".join([word, *rest]), "_".join([lemma(word), *rest])):
                if len(rest) == length and english.senses(idiom) and "_" not in word:
                    word, found = idiom, found[length:]
        if word in ("co", "grand") and found and (word != "co" or is_known(word + found[0])):
            word += found.pop(0)
        if word.startswith("grand") and lemma(word[5:]) in _KIN and not is_known(word):
            kin = [_KIN[lemma(word[5:])], word[5:]]
            words += [kin[0], "'s", kin[1]] if words[-1:] == ["'s"] else [kin[1], "of", kin[0]]
        elif word.startswith("co") and not is_known(word) and is_known(word[2:]):
            words += ["co", word[2:]]
        else:
            words.append(word)
    return words


def _plainly(words: list[str]) -> list[str]:
    """Put a word for the relation into phrases that ask for one without naming it."""
    text = " ".join(words)
    for phrase, plain in _PHRASES:
        text = re.sub(phrase, plain, text)
    return text.split(" ")


class _Sentence:
    def __init__(self, words: list[str]) -> None:
        self._words, self._entity = words, words.index(ENTITY)
        self._content = [i for i, w in enumerate(words) if w not in FUNCTION_WORDS and w != ENTITY]
        self._verbs = {i for i in self._content if self._looks_like_verb(i)}
        self._asked = set[int]()
        for i, word in enumerate(words):
            is_measure = word == "how" and i + 1 in self._content and self._at(i + 2) in BE | DO
            if word in ("what", "which") or is_measure:
                if i < 2 or i > self._entity:
                    self._mark_asked(i + 1)
            elif word in ("where", "when", "why", "how") and (i < 2 or i == len(words) - 1):
                self._asked.add(i)
        if DO & {*words[: self._entity]} and not any(map(self._is_trailing_verb, self._verbs)):
            # "Does" promises a verb, which ends a run of words: "does Ada's adviser work".
            ends = [i for i in self._content if i not in self._asked and i + 1 not in self._content]
            bare = [i for i in ends if i - 1 in (*self._content, self._entity)]
            bare = [i for i in bare if i not in self._verbs and self._at(i + 1) != "'s"]
            self._verbs.update(bare[-1:])
        self._attached = self._find_attached()

    def outwards(self) -> list[int]:
        rest = [i for i in self._content if i not in self._asked and i not in self._attached]
        left, right = [i for i in rest if i < self._entity], [i for i in rest if i > self._entity]
        return [*self._attached, *reversed(left), *right, *sorted(self._asked)][:MAX_CUES]

    def cue(self, i: int) -> Cue:
        word, following = self._words[i], self._at(i + 1)
        preposition = following if following in PREPOSITIONS else ""
        if word in english.NEGATIONS or word.endswith("n't"):
            return Cue(word, "noun", i)  # It cannot be ignored, so only a relation can explain it.
        if lemma(word) in _VAGUE and not self._is_whole_ask(i):
            return Cue(word, "vague", i)
        if i in self._verbs:
            is_shared = self._at(i - 1) in ("also", "co") or following == "together"
            is_shared |= "same" in self._words[i : i + 4]
            return Cue(word, "verb", i, self._verb_leads_to_doer(i), preposition, is_shared)
        if i + 1 in self._content and i + 1 not in self._verbs and not self._is_vague(i + 1):
            return Cue(word, "modifier", i)
        if i in self._asked:
            return Cue(word, "noun" if self._is_whole_ask(i) else "asked", i)
        if following == ENTITY and self._at(i - 1) in ARTICLES:
            return Cue(word, "vague", i)  # "the club Arsenal"
        is_described = following in ("that", "who", "whose", "which", "where", "co", ENTITY) or (
            i + 1 in self._verbs and i < self._entity
        )
        if self._at(i - 1) == "whose":
            return Cue(word, "noun", i, False)
        if self._at(i - 1) == "'s":
            return Cue(word, "noun", i, True)
        if is_described or (i - 1 in self._verbs and following != "of"):
            return Cue(word, "type", i)
        if following != "of" and not self._verbs.isdisjoint(self._governors(i)):
            return Cue(word, "type", i)  # "wrote the preface for"
        is_stranded = i > self._entity and i not in self._attached and preposition
        return Cue(word, "noun", i, not is_stranded, preposition)

    def _at(self, i: int) -> str:
        return self._words[i] if 0 <= i < len(self._words) else ""

    def _is_vague(self, i: int) -> bool:
        return lemma(self._at(i)) in _VAGUE

    def _governors(self, i: int) -> range:
        """Where a verb would stand that has this word as its object."""
        start = i - 1
        while self._at(start) in ARTICLES | {"same", "in"}:
            start -= 1
        is_plain = self._at(start + 1) in ARTICLES and self._at(i + 1) == "in"
        return range(0) if is_plain else range(start, start + 1)

    def _looks_like_verb(self, i: int) -> bool:
        word, previous, following = self._words[i], self._at(i - 1), self._at(i + 1)
        if previous in ARTICLES or previous == "'s":
            return False
        if english.is_past(word) or previous in ("who", "whoever", "that", "also"):
            return True
        if word.endswith("ing") and (previous in (*BE, "one") or following in (*PREPOSITIONS, "")):
            return True
        ends_subject = previous == ENTITY or (i > self._entity and i - 1 in self._content)
        leads_on = following in ASKING or (
            following in PREPOSITIONS and self._at(i + 2) in ASKING and following != "of"
        )
        return ends_subject and leads_on

    def _is_trailing_verb(self, i: int) -> bool:
        return i > self._entity and not english.is_past(self._words[i])

    def _mark_asked(self, i: int) -> None:
        first = i
        while (i in self._content and i not in self._verbs) or (
            self._at(i) == "of" and i > first and i + 1 in self._content
        ):
            is_last = i + 1 not in self._content and self._at(i + 1) not in {*BE, *DO, *HAVE, "of"}
            is_last |= all(j in self._content for j in range(i, self._entity))
            if i - 1 in self._asked and is_last and i < self._entity and self._at(i + 1) != "share":
                self._verbs.add(i)  # "which firm employs"
            elif i in self._content:
                self._asked.add(i)
            i += 1

    def _is_whole_ask(self, i: int) -> bool:
        """Whether the asked word is all that names the last step: "what religion is Ada?"."""
        if i not in self._asked or self._at(i - 1) not in ("what", "which", "how"):
            return False
        if i > self._entity:
            return self._at(i - 2) in PREPOSITIONS and self._at(i - 3) in BE  # "is in which city"
        has_own_verb = any(v > self._entity and not self._is_vague(v) for v in self._verbs)
        is_subject_next = self._at(i + 2) in (*ARTICLES, ENTITY)
        is_predicate = any(self._at(j - 1) in ARTICLES for j in self._content if j > self._entity)
        return (
            self._at(i + 1) in BE | DO and is_subject_next and not has_own_verb and not is_predicate
        ) and lemma(self._words[i]) not in ("person", lemma("people"), "thing")

    def _find_attached(self) -> list[int]:
        """The words that hang on the entity itself: "Ada's adviser's wife", "Acme made tools"."""
        attached, i = [], self._entity + 1
        while self._at(i) == "'s" or (i in self._content and i not in self._asked):
            if i in self._verbs and (i + 1 not in self._content or i - 1 != self._entity):
                break
            if i in self._content:
                attached.append(i)
            i += 1
            if self._at(i) == "of" and self._words[self._entity + 1] == "'s":
                i += 1  # "Ada's place of birth"
        return attached

    def _verb_leads_to_doer(self, i: int) -> bool | None:
        following = self._at(i + 1)
        if i < self._entity:
            if following == "by":
                return False
            if self._at(i - 1) in BE and english.is_past(self._words[i]):
                return None
            return None if following in ("whose", "that") else True
        if following == "by" or self._words[0] == "by":
            return True
        is_passive = english.is_past(self._words[i]) and not BE.isdisjoint(self._words[:i])
        return None if is_passive and i not in self._attached else False
