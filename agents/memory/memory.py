"""Graph memory in one process: the graph, entity linking and search behind one interface."""

from datetime import UTC, datetime
from typing import Any, Self

from covey.agents.memory import snapshot
from covey.agents.memory.embedding import Cached, Embedder, spelling
from covey.agents.memory.errors import InvalidQuery
from covey.agents.memory.facts import (
    KNOWLEDGE,
    Change,
    Edge,
    Entity,
    Fact,
    Match,
    Purge,
    Receipt,
    Relation,
    label,
)
from covey.agents.memory.graph import FactGraph, GraphView
from covey.agents.memory.linking import Linker
from covey.agents.memory.query import Answer, Query
from covey.agents.memory.questions import read_question
from covey.agents.memory.search import MAX_STEPS, SearchRules, Walk
from covey.protocol import suggest

MAX_CHAINS = 5


class Memory:
    """Not safe across threads. `embed` compares texts; pass a `SentenceModel` for paraphrases."""

    def __init__(self, embed: Embedder = spelling, graph: FactGraph | None = None) -> None:
        self.graph = graph or FactGraph()
        self.embed = embed
        self._embed = Cached(embed)

    @classmethod
    def load(cls, data: bytes, embed: Embedder = spelling) -> Self:
        return cls(embed, snapshot.load(data))

    def dump(self) -> bytes:
        return snapshot.dump(self.graph)

    def add(self, *items: Fact | Entity | Relation) -> Receipt:
        """Store facts, entities and relation types as one change."""
        return self.write(Change.of(items))

    def write(self, change: Change) -> Receipt:
        return self.graph.apply(self.link(change), now=datetime.now(UTC))

    def link(self, change: Change) -> Change:
        """The change with each alias replaced by the name of the entity it means."""
        return self._linker(*change.entities).link_change(change)

    def purge(self, purge: Purge) -> int:
        """Erase from the present and the past. Returns how many edges went."""
        return self.replace(snapshot.without(self.graph, self.link_purge(purge)))

    def link_purge(self, purge: Purge) -> Purge:
        linker = self._linker()
        return Purge([*map(linker.link, purge.entities)], [*map(linker.link_match, purge.facts)])

    def replace(self, graph: FactGraph) -> int:
        """Hold another graph, and no text of this one. Returns how many edges fewer it has."""
        fewer = len(self.graph.tables.weights) - len(graph.tables.weights)
        self.graph, self._embed = graph, Cached(self.embed)
        return fewer

    def entity(self, name: str, context: str = "") -> Entity:
        """The entity that a name or alias means in this context."""
        return self.graph.entity(self._linker().find(name, context))

    def history(self, match: Match, limit: int = 0) -> list[Edge]:
        """Every version of the matching facts, or the last `limit`, active or not, oldest first."""
        edges = self.graph.matching(self._linker().link_match(match))
        return [*map(self.graph.edge, edges[-limit:])]

    def search(self, start: str, **options: Any) -> Answer:
        """The best paths from an entity. The options are the fields of `Query`."""
        return self.query(Query(start, **options))

    def ask(self, question: str, **options: Any) -> Answer:
        """The paths that answer a question. The options are the fields of `Query`."""
        return self.query(Query(question=question, **options))

    def query(self, query: Query) -> Answer:
        view, question = GraphView(self.graph, query.at), query.question or ""
        layers, known = set(map(label, query.layers or ())), self.graph.layers
        if "*" in layers:
            layers = known
        elif layers and layers.isdisjoint(known):
            layer = min(layers)
            raise InvalidQuery(f"Memory has no layer {layer!r}. {suggest(layer, known):.500}")
        if query.start:
            start, mention = self._linker().find(query.start, question), query.start
            layers = layers or {view.layers[start]}
        else:
            layers = layers or {KNOWLEDGE}
            start, mention = self._linker().find_in(question, layers)
        rules = SearchRules(view, query, layers)
        answer = Answer(self.graph.tables.names[start], [])

        chains = []
        if question and not query.via:
            chains = read_question(question, mention, start, rules, self._embed)[:MAX_CHAINS]
        # A question that points to no relation asks for whatever is known about its entity.
        walks = [
            Walk(rules, start, [{kind} for kind in chain], MAX_STEPS // len(chains))
            for chain in chains
        ] or [Walk(rules, start, [rules.named(step) for step in query.via])]
        for walk in walks:
            answer.paths += map(walk.path, walk.best(query.limit - len(answer.paths)))
            answer.complete &= walk.complete
        answer.chains = [[*map(rules.name, chain)] for chain in chains]
        if query.explain:
            answer.pruned = walks[0].explain()
        return answer

    def _linker(self, *pending: Entity) -> Linker:
        return Linker(self.graph, self._embed, pending)
