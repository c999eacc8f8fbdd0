"""From a name in a text to the entity it means."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

from msgspec.structs import replace

from covey.agents.memory.embedding import STOP_WORDS, Embedder
from covey.agents.memory.errors import AmbiguousEntity, UnknownEntity
from covey.agents.memory.facts import Change, Entity, Fact, Match, fold, tokens, words
from covey.agents.memory.graph import FactGraph

# How much nearer to the context the best candidate must be than the next.
MARGIN = 0.04
PROFILE_FACTS = 8
MAX_MENTION_TOKENS = 40
MAX_MENTIONS = 3
# Suggestions are chosen among at most this many names that have a part in common with the text.
MAX_NEAR = 300


@dataclass(frozen=True)
class Mentioned:
    """The entities that some words of a question may name, and the text before and after them."""

    text: str
    nodes: list[int]
    around: tuple[str, str]


def text_around(name: str, question: str) -> tuple[str, str]:
    """The text before and after a name. A whole word is preferred to a part of a longer one."""
    name, question = fold(name), fold(question)
    whole = re.search(rf"(?<!\w){re.escape(name)}(?!\w)", question)
    if whole:
        return question[: whole.start()], question[whole.end() :]
    before, _, after = question.partition(name)
    return before, after


class Linker:
    """Links names to a graph's entities, and to those that a change is about to declare."""

    def __init__(self, graph: FactGraph, embed: Embedder, pending: Sequence[Entity] = ()) -> None:
        self._graph, self._embed = graph, embed
        self._pending = {fold(entity.name): entity for entity in pending}
        self._pending_aliases: dict[str, list[str]] = {}
        for entity in pending:
            for alias in entity.aliases or ():
                self._pending_aliases.setdefault(fold(alias), []).append(entity.name)

    def link(self, name: str, context: str = "") -> str:
        """An entity's own name, or one that nothing has as an alias, stands for itself."""
        key = fold(name)
        if key in self._graph.nodes or key in self._pending:
            return name
        names = [self._graph.tables.names[node] for node in self._graph.aliased.get(key, ())]
        names += self._pending_aliases.get(key, ())
        return self._choose(name, names, context) if names else name

    def link_change(self, change: Change) -> Change:
        if not self._graph.aliased and not self._pending_aliases:
            return change
        facts = [self._link_fact(fact) for fact in change.facts]
        return replace(change, facts=facts, forget=[self.link_match(m) for m in change.forget])

    def link_match(self, match: Match) -> Match:
        subject, object = (name and self.link(name) for name in (match.subject, match.object))
        return Match(subject, match.relation, object)

    def find(self, name: str, context: str = "") -> int:
        node = self._graph.nodes.get(fold(self.link(name, context)))
        if node is None:
            raise UnknownEntity(
                f"Memory has no entity or alias {name!r}. Check the spelling.", self._near([name])
            )
        return node

    def mentions(self, question: str, layers: Collection[str]) -> list[Mentioned]:
        """What a question may be about, likeliest first."""
        graph, found = self._graph, tokens(question)
        spans: dict[tuple[int, int], list[int]] = {}
        for index, first in enumerate(found):
            for last in found[index : index + MAX_MENTION_TOKENS]:
                text = question[first.start() : last.end()]
                key = fold(text)
                nodes = [graph.nodes.get(key), *graph.aliased.get(key, ())]
                known = [n for n in nodes if n is not None and graph.tables.layers[n] in layers]
                is_name = key not in STOP_WORDS or (
                    len(text) > 1 and (text.isupper() or (index > 0 and text.istitle()))
                )
                if known and is_name and not _goes_on(question, first.start(), last.end()):
                    spans[first.start(), last.end()] = known
        mentions = [
            Mentioned(question[low:high], nodes, (question[:low], question[high:]))
            for (low, high), nodes in spans.items()
        ]
        if not mentions:
            raise UnknownEntity(
                f"The question names no entity in the layers searched ({', '.join(sorted(layers))})"
                ". Use an entity's name or alias, or search other layers.",
                self._near(_possible_names(question), layers),
            )
        # Ordinary words can be entities too, so a proper name goes before a longer common one.
        mentions.sort(key=lambda m: (m.text.islower(), fold(m.text) in STOP_WORDS, -len(m.text)))
        if not mentions[0].text.islower():
            return mentions[:1]
        whole: list[Mentioned] = []
        for mention in mentions:
            if not any(mention.text in longer.text for longer in whole):
                whole.append(mention)
        return whole[:MAX_MENTIONS]

    def resolve(self, mention: Mentioned, question: str) -> int:
        names = [self._graph.tables.names[node] for node in mention.nodes]
        return self._graph.nodes[fold(self._choose(mention.text, names, question))]

    def _near(self, texts: Sequence[str], layers: Collection[str] | None = None) -> list[str]:
        graph, near = self._graph, list[str]()
        for text in map(fold, texts[:2]):
            head, tail = text[:3], text[-3:]
            keys = [key for key in graph.nodes if head in key or tail in key]
            keys.sort(
                key=lambda key: (head not in key or tail not in key, abs(len(key) - len(text)))
            )
            for key in get_close_matches(text, keys[:MAX_NEAR], cutoff=0.55):
                if layers is None or graph.tables.layers[graph.nodes[key]] in layers:
                    near.append(graph.tables.names[graph.nodes[key]])
        return [*dict.fromkeys(near)][:3]

    def _link_fact(self, fact: Fact) -> Fact:
        context = f"{fact.subject} {words(fact.relation)} {fact.object}. {fact.passage}"
        subject, object = self.link(fact.subject, context), self.link(fact.object, context)
        if (subject, object) == (fact.subject, fact.object):
            return fact
        return replace(fact, subject=subject, object=object)

    def _choose(self, mention: str, names: Sequence[str], context: str) -> str:
        names = list({fold(name): name for name in names}.values())
        if len(names) == 1:
            return names[0]
        # The shared name says nothing about which is meant.
        shared = re.compile(rf"(?<!\w){re.escape(mention)}(?!\w)", re.IGNORECASE)
        context = shared.sub("", context)
        if set(re.findall(r"\w+", context.casefold())) - STOP_WORDS:
            vectors = self._embed([context, *map(self._profile, names)])
            ranked = sorted(zip(vectors[1:] @ vectors[0], names, strict=True), reverse=True)
            if ranked[0][0] - ranked[1][0] >= MARGIN:
                return ranked[0][1]
        raise AmbiguousEntity(mention, names)

    def _profile(self, name: str) -> str:
        """An entity in words: its name, its description and its best fact of each kind."""
        graph, parts = self._graph, [name]
        if pending := self._pending.get(fold(name)):
            parts.append(pending.description or "")
        if (node := graph.nodes.get(fold(name))) is not None:
            parts.append(graph.tables.descriptions.get(node, ""))
            halves = graph.leaving(node)
            best = (graph.edge(halves[low] >> 1) for _, low, _ in graph.runs(halves))
            own = (edge for edge in best if edge.layer == graph.tables.layers[node])
            parts += map(str, islice(own, PROFILE_FACTS))
        return ". ".join(filter(None, parts))


def _goes_on(question: str, low: int, high: int) -> bool:
    """Whether these words are only part of a name, as "Ada" is of "Ada Smith" or "Mary-Ada"."""
    if re.search(r"[A-Z]\w*-$", question[:low]):
        return True
    following = re.match(r"[ -]([^\W\d]\w+)", question[high:])
    if not following or question[low:high].islower() or question.istitle():
        return False
    return following[1].istitle() and following[1].casefold() not in STOP_WORDS


def _possible_names(question: str) -> list[str]:
    """The runs of words in a question that may be a name, those with capitals first."""
    # A bar stands for each token that cannot be part of a name.
    plain = [
        t[0] if t[0][0].isalnum() and fold(t[0]) not in STOP_WORDS else "|"
        for t in tokens(question)
    ]
    proper = ["|" if word.islower() else word for word in plain]
    for kept in (proper, plain):
        if runs := [run.strip() for run in " ".join(kept).split("|") if run.strip()]:
            return sorted(runs, key=len, reverse=True)
    return []
