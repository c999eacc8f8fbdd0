"""Graph memory in one process: the graph, entity linking and search behind one interface."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Self

from covey.agents.memory import answering, snapshot
from covey.agents.memory.answering import LEARNING_WIDTH, ParsedQuestion
from covey.agents.memory.embedding import Cached, Embedder, spelling
from covey.agents.memory.errors import InvalidQuery, UnknownEntity
from covey.agents.memory.facts import (
    KNOWLEDGE,
    Change,
    ConfirmedQuestion,
    Edge,
    Entity,
    Fact,
    Lesson,
    Match,
    Purge,
    Receipt,
    Relation,
    fold,
    label,
)
from covey.agents.memory.graph import FactGraph
from covey.agents.memory.learning import learn
from covey.agents.memory.linking import Linker, text_around
from covey.agents.memory.query import Answer, Interpretation, Query
from covey.agents.memory.search import SearchRules
from covey.agents.memory.view import GraphView
from covey.agents.memory.vocabulary import Vocabulary
from covey.protocol import suggest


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
        self._vocabulary = Vocabulary([], None)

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
        self._vocabulary = Vocabulary([], None)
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
            match: Selects the facts. A subject alone stands for an entity, and also selects the
                facts of which it is the object.
            limit: How many of the latest versions to return, or 0 for all.

        Raises:
            AmbiguousEntity: An alias may mean several entities.
        """
        match = self._linker().link_match(match)
        edges = self.graph.matching(match)
        if match.relation is None and match.object is None:
            edges = sorted({*edges, *self.graph.matching(Match(object=match.subject))})
        return _without_restatements([*map(self.graph.whole_edge, edges[-limit:])])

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
        """Run `query`, and return the best paths, or those of a question's likeliest reading.

        Raises:
            InvalidQuery: It names a layer or a relation that memory does not have.
            UnknownEntity: It names no entity that memory holds.
            AmbiguousEntity: It starts from an alias that may mean several entities.
        """
        view, layers = GraphView(self.graph, query.at), self._layers(query)
        if query.start:
            start = self._linker().find(query.start, query.question or "")
            rules = SearchRules(view, query, layers or {view.layers[start]})
            if not query.question:
                return answering.search(rules, start)
            return self._answer(text_around(query.start, query.question), start, rules)
        rules, answers = SearchRules(view, query, layers or {KNOWLEDGE}), []
        linker, question = self._linker(), query.question or ""
        for mention in linker.mentions(question, rules.layers):
            answers.append(self._answer(mention.around, linker.resolve(mention, question), rules))
        return max(answers, key=lambda answer: answer.confidence or 0)

    def confirm(self, question: str, answers: Sequence[str]) -> Interpretation:
        """Learn how questions are meant from a `question` and some or all of its right `answers`.

        Returns:
            The reading that leads to the answers.

        Raises:
            InvalidFact: The question is empty, or `answers` is not a list of names.
            InvalidQuery: No chain of up to three facts leads to the answers. Nothing is learned.
            UnknownEntity: Memory lacks the question's entity, or all of the answers.
            AmbiguousEntity: An alias may mean several entities.
        """
        reading, lesson = self.study(ConfirmedQuestion(question, answers))
        if lesson:
            self.graph.learn(lesson)
        return reading

    def study(self, confirmation: ConfirmedQuestion) -> tuple[Interpretation, Lesson | None]:
        """Work out what `confirm` would return and store for `confirmation`, and store nothing.

        There is no lesson if the same was confirmed before and is still read rightly.
        """
        graph, linker, text = self.graph, self._linker(), confirmation.question
        rules = SearchRules(GraphView(graph), Query(question=text), graph.layers)
        linked = (fold(linker.link(name, text)) for name in confirmation.answers)
        answers = {graph.nodes[key] for key in linked if key in graph.nodes}
        answers = answers or {linker.find(confirmation.answers[0], text)}
        try:
            mentions = linker.mentions(text, {KNOWLEDGE})
            rules = SearchRules(
                rules.view, rules.query, {graph.tables.layers[n] for n in answers} | {KNOWLEDGE}
            )
        except UnknownEntity:
            mentions = linker.mentions(text, graph.layers)
        starts = [(linker.resolve(mention, text), mention.around) for mention in mentions]
        if len(starts) > 1:
            starts.sort(key=lambda each: -(self._answer(each[1], each[0], rules).confidence or 0))
        for start, around in starts:
            question = ParsedQuestion(around, start, rules, self._words(), LEARNING_WIDTH)
            chain, weights = learn(question.reader, graph.learned, start, answers, rules.query.hops)
            if chain:
                names = [graph.tables.names[node] for node in sorted(answers)]
                lesson = Lesson(text, graph.tables.names[start], names, [*chain], weights)
                earlier = graph.tables.lessons.get(fold(text))
                is_repeat = earlier and (earlier.answers, earlier.via) == (names, lesson.via)
                is_known = is_repeat and question.answer(graph.learned).chains[:1] == [lesson.via]
                reading = Interpretation(lesson.via, answering.describe(chain), 1.0)
                return reading, None if is_known else lesson
        raise InvalidQuery(
            f"No chain of up to {rules.query.hops} facts leads from {mentions[0].text!r} to "
            f"{confirmation.answers[0]!r}, so nothing was learned. Add the facts first."
        )

    def _answer(self, around: tuple[str, str], start: int, rules: SearchRules) -> Answer:
        if not (query := rules.query).via:
            return ParsedQuestion(around, start, rules, self._words()).answer(self.graph.learned)
        answer = answering.follow(rules, start, query.via, query.revisit is not False)
        return (
            answer if answer.paths or query.offset else answering.unanswered(answer, rules, start)
        )

    def _words(self) -> Vocabulary:
        """The vocabulary, rebuilt only if a relation was added or declared anew."""
        tables = self.graph.tables
        declared = {relation.name: relation for relation in self._vocabulary.relations}
        names = dict.fromkeys(name for name, _ in tables.types)
        if len(names) != len(declared) or any(
            declared[name] != relation
            for name, relation in tables.relations.items()
            if name in declared
        ):
            relations = [tables.relations.get(name) or Relation(name) for name in names]
            self._vocabulary = Vocabulary(
                relations, None if self.embed is spelling else self._embed
            )
        return self._vocabulary

    def _layers(self, query: Query) -> set[str]:
        layers, known = set(map(label, query.layers or ())), self.graph.layers
        if "*" in layers:
            layers = known
        elif layers and layers.isdisjoint(known):
            layer = min(layers)
            raise InvalidQuery(f"Memory has no layer {layer!r}. {suggest(layer, known):.500}")
        return layers

    def _linker(self, *pending: Entity) -> Linker:
        return Linker(self.graph, self._embed, pending)


def _without_restatements(edges: list[Edge]) -> list[Edge]:
    """Join the versions that differ only in passages, which snapshots of format 1 hold."""
    kept: list[Edge] = []
    latest: dict[tuple[str, str, str, str], Edge] = {}
    for edge in edges:
        before = latest.get(key := (edge.subject, edge.relation, edge.object, edge.layer))
        if before and (before.until, before.weight) == (edge.since, edge.weight):
            before.until = edge.until
            before.passages = tuple(dict.fromkeys(before.passages + edge.passages))
        else:
            kept.append(edge)
            latest[key] = edge
    return kept
