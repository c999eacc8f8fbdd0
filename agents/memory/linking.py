"""From a name in a text to the entity it means."""

import re
from collections.abc import Collection, Sequence
from itertools import islice

from msgspec.structs import replace

from covey.agents.memory.embedding import STOP_WORDS, Embedder
from covey.agents.memory.errors import AmbiguousEntity, UnknownEntity
from covey.agents.memory.facts import Change, Entity, Fact, Match, fold, words
from covey.agents.memory.graph import FactGraph

# How much nearer to the context the best candidate must be than the next.
MARGIN = 0.04
PROFILE_FACTS = 8
MAX_MENTION_TOKENS = 40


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
            raise UnknownEntity(f"Memory has no entity or alias {name!r}. Check the spelling.")
        return node

    def find_in(self, question: str, layers: Collection[str]) -> tuple[int, str]:
        """The entity that a question is about, and the words that name it."""
        graph = self._graph
        tokens = list(re.finditer(r"\w+|[^\w\s]", question))
        mentions: dict[str, list[int]] = {}
        for index, first in enumerate(tokens):
            for last in tokens[index : index + MAX_MENTION_TOKENS]:
                mention = question[first.start() : last.end()]
                key = fold(mention)
                nodes = [graph.nodes.get(key), *graph.aliased.get(key, ())]
                found = [n for n in nodes if n is not None and graph.tables.layers[n] in layers]
                if found and (key not in STOP_WORDS or (mention.isupper() and len(mention) > 1)):
                    mentions[mention] = found
        if not mentions:
            raise UnknownEntity(
                f"The question names no entity in the layers searched ({', '.join(sorted(layers))})"
                ". Use an entity's name or alias, or search other layers."
            )
        # Ordinary words can be entities too, so a proper name goes before a longer common one.
        mention = max(mentions, key=lambda text: (not text.islower(), len(text)))
        names = [graph.tables.names[node] for node in mentions[mention]]
        return graph.nodes[fold(self._choose(mention, names, question))], mention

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
