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
    """A graph memory in one process. It is not safe across threads.

    Args:
        embed: Turns texts into vectors. The default compares spelling; a `SentenceModel`
            understands paraphrases too.
        graph: The graph to start from. The default is an empty one.
    """

    def __init__(self, embed: Embedder = spelling, graph: FactGraph | None = None) -> None:
        self.graph = graph or FactGraph()
        self.embed = embed
        self._embed = Cached(embed)

    @classmethod
    def load(cls, data: bytes, embed: Embedder = spelling) -> Self:
        """Restore a memory from the `data` that `dump` gave, to compare texts with `embed`.

        Raises:
            UnreadableSnapshot: The bytes are damaged, or a later version wrote them.
        """
        return cls(embed, snapshot.load(data))

    def dump(self) -> bytes:
        """Return the whole memory, history included, as bytes for `load`."""
        return snapshot.dump(self.graph)

    def add(self, *items: Fact | Entity | Relation) -> Receipt:
        """Store `items`, which are facts, entities and relation types, as one change.

        Raises:
            InvalidFact: An item has another type, or there are too many.
            AmbiguousEntity: An alias may mean several entities.
        """
        return self.write(Change.of(items))

    def write(self, change: Change) -> Receipt:
        """Apply `change` atomically, and return what it did.

        Raises:
            AmbiguousEntity: An alias may mean several entities. Nothing is written.
        """
        return self.graph.apply(self.link(change), now=datetime.now(UTC))

    def link(self, change: Change) -> Change:
        """Return `change` with each alias replaced by the name of the entity that it means.

        Raises:
            AmbiguousEntity: An alias may mean several entities.
        """
        return self._linker(*change.entities).link_change(change)

    def purge(self, purge: Purge) -> int:
        """Erase what `purge` names, history included, and return how many edges were erased.

        Raises:
            AmbiguousEntity: An alias may mean several entities.
        """
        return self.replace(snapshot.without(self.graph, self.link_purge(purge)))

    def link_purge(self, purge: Purge) -> Purge:
        """Do for `purge` what `link` does for a change."""
        linker = self._linker()
        return Purge([*map(linker.link, purge.entities)], [*map(linker.link_match, purge.facts)])

    def replace(self, graph: FactGraph) -> int:
        """Switch to `graph`, drop all cached text, and return how many fewer edges there are."""
        fewer = len(self.graph.tables.weights) - len(graph.tables.weights)
        self.graph, self._embed = graph, Cached(self.embed)
        return fewer

    def entity(self, name: str, context: str = "") -> Entity:
        """Return the entity that `name` means. The text `context` decides a shared alias.

        Raises:
            UnknownEntity: Nothing has this name or alias.
            AmbiguousEntity: The context does not say which entity is meant.
        """
        return self.graph.entity(self._linker().find(name, context))

    def history(self, match: Match, limit: int = 0) -> list[Edge]:
        """Return the versions of some facts, active or not, oldest first.

        Args:
            match: Selects the facts.
            limit: How many of the latest versions to return, or 0 for all.

        Raises:
            AmbiguousEntity: An alias may mean several entities.
        """
        edges = self.graph.matching(self._linker().link_match(match))
        return [*map(self.graph.edge, edges[-limit:])]

    def search(self, start: str, **options: Any) -> Answer:
        """Find the best paths from the entity `start`. It raises what `query` does.

        The `options` are the other fields of `Query`.
        """
        return self.query(Query(start, **options))

    def ask(self, question: str, **options: Any) -> Answer:
        """Find the paths that answer `question`. It raises what `query` does.

        The `options` are the other fields of `Query`.
        """
        return self.query(Query(question=question, **options))

    def query(self, query: Query) -> Answer:
        """Run `query`, and return the best paths that visit no entity twice.

        Raises:
            InvalidQuery: It names a layer or a relation that memory does not have.
            UnknownEntity: It names no entity that memory holds.
            AmbiguousEntity: It starts from an alias that may mean several entities.
        """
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
