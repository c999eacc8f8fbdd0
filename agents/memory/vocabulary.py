"""How well a word names each relation of a graph, and which way it points along it."""

from dataclasses import dataclass

import numpy as np

from covey.agents.memory import english
from covey.agents.memory.embedding import Embedder
from covey.agents.memory.english import FUNCTION_WORDS, PREPOSITIONS, is_doer, lemma, senses, stem
from covey.agents.memory.facts import Relation, fold, words
from covey.agents.memory.wording import Cue

# The quality of a match, where the same word has 1: a synonym, a word for the relation's other end,
# a part of a compound word, and a word that is only implied, as "where" is by "born in".
SYNONYM, CONVERSE, COMPOUND, IMPLIED = 0.9, 0.8, 0.75, 0.6
# Similarities of meaning from UNLIKE to ALIKE are mapped onto the qualities from 0 to SYNONYM.
UNLIKE, ALIKE = 0.36, 0.8
# A word loses this share of the lead that its best match has, among all relations that English has.
RIVALRY = 0.5
_CACHED_WORDS = 4096


@dataclass(frozen=True)
class Likeness:
    quality: float
    token: str = ""  # the word of the relation's name that was matched, if one was
    way: str = ""  # ">" or "<", if the word is a noun for one end
    is_cognate: bool = False


class _Name:
    """What a relation's name says about it."""

    def __init__(self, relation: Relation) -> None:
        parts = relation.name.split("_")
        self.relation = relation
        self.tokens = [part for part in parts if part not in FUNCTION_WORDS] or parts
        self.preposition = parts[-1] if parts[-1] in PREPOSITIONS else ""
        first, is_simple = self.tokens[0], len(self.tokens) == 1
        # "Wrote" and "works at" are verbs. "Cites" may be one, and so may "parents".
        self.is_verb = english.is_past(first) or self.preposition not in ("", "of")
        self.may_be_verb = self.is_verb or (
            parts[0].endswith("s") and parts[0] == first and not is_doer(first)
        )
        # The way to the one who does, or is, what the name says.
        self.to_doer = ">"
        if self.preposition == "of" or (self.is_verb and self.preposition != "by"):
            self.to_doer = "<"
        # The way to the one whom a synonym names: in "A owns B", the proprietor is A.
        self.to_synonym = "<" if len(parts) == 1 and english.is_action(first) else self.to_doer
        self.is_plain = is_simple or self.preposition in ("by", "of")
        self.declared = {lemma(fold(p).replace(" ", "_")): "<" for p in relation.inverse}
        inverse = set(self.declared)
        self.declared |= {lemma(fold(p).replace(" ", "_")): ">" for p in relation.phrases}
        self.is_symmetric = any(self.declared[word] == ">" for word in inverse) or any(
            line in english.SYMMETRIC for token in self.tokens[-1:] for line, _, _ in senses(token)
        )
        self.lines = {line for token in self.tokens for line, _, _ in english.naming_senses(token)}
        self.texts = [words(relation.name), *self.tokens, *relation.phrases, *relation.inverse]

    def likeness(self, word: str) -> Likeness | None:
        """By spelling and the thesaurus. None leaves it to the embedding model."""
        if way := self.declared.get(lemma(word)):
            return Likeness(1, word, way)
        found = [each for token in self.tokens if (each := self._like(word, token))]
        for phrase, way in self.declared.items():
            if stem(word) in map(stem, phrase.split("_")):
                found.append(Likeness(SYNONYM, word, way))
        is_placed = self.preposition == "in" or (self.preposition == "at" and word == "where")
        if is_placed and (english.is_about(word, "place") or english.is_about(word, "date")):
            found.append(Likeness(IMPLIED * (self.is_verb and word != "when"), self.preposition))
        if word == "where" and any(english.is_about(t, "institution") for t in self.tokens):
            found.append(Likeness(IMPLIED))
        return max(found, key=lambda each: each.quality, default=None)

    def _like(self, word: str, token: str) -> Likeness | None:
        is_noun = not self.is_verb and (self.is_plain or token == self.tokens[-1])
        if lemma(word) == lemma(token):
            return Likeness(1, token, self.to_doer * is_noun, True)
        ours, theirs, best = stem(word), stem(token), None
        for line, end, group in senses(word):
            for other_line, other_end, other_group in english.naming_senses(token):
                if line != other_line:
                    continue
                if end != other_end:
                    way = opposite(self.to_synonym) * (is_noun or self.preposition == "by")
                    best = best or Likeness(CONVERSE, token, way)
                elif group and other_group and group != other_group:
                    best = best or Likeness(0)  # A mother is no father.
                elif ours != theirs:
                    best = Likeness(SYNONYM, token, self.to_synonym * is_noun)
        if ours == theirs and not best:
            return Likeness(1, token, "", True)
        short, long = sorted((ours, theirs), key=len)
        is_compound = len(short) > 3 and len(long) > len(short) + 2 and "_" not in long
        if not best and is_compound and (long.endswith(short) or long.startswith(short)):
            return Likeness(COMPOUND, token, "", long.endswith(short))
        return best


class Vocabulary:
    """The words for some relations. Without `embed`, only spelling and the thesaurus count."""

    def __init__(self, relations: list[Relation], embed: Embedder | None) -> None:
        self.relations, self._embed = relations, embed if relations else None
        self._names = {relation.name: _Name(relation) for relation in relations}
        self._likenesses: dict[str, dict[str, Likeness]] = {}
        if self._embed:
            rows = {text: row for row, text in enumerate(english.SYNONYMS)}
            for name in self._names.values():
                for text in name.texts:
                    rows.setdefault(text, len(rows))
            self._vectors = self._embed([*rows])
            self._rows = {n: [rows[t] for t in name.texts] for n, name in self._names.items()}
            self._kindred = {
                n: [
                    rows[text]
                    for text, meanings in english.SYNONYMS.items()
                    if any(line in name.lines for line, _, _ in meanings)
                ]
                for n, name in self._names.items()
            }

    def is_symmetric(self, relation: str) -> bool:
        return self._names[relation].is_symmetric

    def is_spelt_out(self, relation: str, tokens: set[str]) -> bool:
        """Whether `tokens` has every word of a relation's name."""
        return tokens.issuperset(self._names[relation].tokens)

    def is_known(self, word: str) -> bool:
        """Whether a relation is called by this very word, or by a synonym."""
        found = (name.likeness(word) for name in self._names.values())
        return any(each and each.quality >= SYNONYM for each in found)

    def likenesses(self, asked: list[str]) -> list[dict[str, Likeness]]:
        """For each word, the relations that it may name."""
        if len(self._likenesses) > _CACHED_WORDS:
            self._likenesses.clear()
        if new := [word for word in asked if word not in self._likenesses]:
            vectors = self._embed([*map(words, new)]) if self._embed else None
            for row, word in enumerate(new):
                near = None if vectors is None else self._vectors @ vectors[row]
                self._likenesses[word] = self._compare(word, near)
        return [self._likenesses[word] for word in asked]

    def way(self, cue: Cue, relation: str, likeness: Likeness) -> tuple[str, bool]:
        """The way that a cue points along a relation, and whether the wording leaves no doubt."""
        name = self._names[relation]
        if cue.to_doer is None:
            return "" if cue.part == "type" else ">", False
        if cue.part == "verb":
            is_agreed = cue.preposition in (name.preposition, "by", "") or name.preposition == "by"
            if name.is_verb or is_doer(name.tokens[-1]):
                way, is_sure = name.to_doer, name.is_plain and is_agreed and likeness.is_cognate
                if not name.is_plain and is_doer(name.tokens[-1]):
                    way = ">"  # The name ends by saying who its object is.
            elif name.may_be_verb:
                way, is_sure = "<", name.is_plain and is_agreed and likeness.is_cognate
            else:
                return ">", False
        elif likeness.way:
            way, is_sure = likeness.way, name.is_plain or likeness.quality == 1
        elif name.preposition == "by":
            way, is_sure = ">", is_doer(cue.word) and likeness.quality >= COMPOUND
        elif is_doer(cue.word) and likeness.is_cognate:
            way, is_sure = "<" if name.may_be_verb else name.to_doer, name.is_plain
        elif likeness.quality == CONVERSE or (is_doer(cue.word) and english.is_past(relation)):
            way, is_sure = "<", False
        else:
            way, is_sure = "<" if name.preposition == "of" else ">", False
        return way if cue.to_doer else opposite(way), is_sure

    def _compare(self, word: str, near: "np.ndarray | None") -> dict[str, Likeness]:
        found = {n: each for n, name in self._names.items() if (each := name.likeness(word))}
        if near is not None and word not in english.ASKING:
            is_placed = any(each.quality >= COMPOUND for each in found.values())
            rival = 1.0 if is_placed else float(near.max())
            for n in self._names.keys() - found.keys():
                similarity = float(near[self._rows[n]].max())
                if not senses(word):
                    similarity = max(similarity, near[self._kindred[n]].max(initial=0) - 0.2)
                similarity -= RIVALRY * (rival - similarity)
                quality = SYNONYM * min(1, (similarity - UNLIKE) / (ALIKE - UNLIKE))
                found[n] = Likeness(min(float(quality), CONVERSE - 0.01))
        return {n: each for n, each in sorted(found.items()) if each.quality > 0}


def opposite(way: str) -> str:
    return {">": "<", "<": ">"}.get(way, way)
