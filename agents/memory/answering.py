"""From a query to its answer: the entity, the reading of the question, and a page of paths."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from covey.agents.memory.chains import Chains, relation_of
from covey.agents.memory.english import is_about
from covey.agents.memory.facts import words
from covey.agents.memory.query import Answer, Interpretation
from covey.agents.memory.questions import NO_ANSWER, QuestionReader
from covey.agents.memory.search import MAX_STEPS, SearchRules, Trail, Walk
from covey.agents.memory.vocabulary import Vocabulary
from covey.agents.memory.wording import parse

# How many entities a chain is followed from, to read a question and to learn from one.
READING_WIDTH, LEARNING_WIDTH = 24, 200
# How many rival readings are shown, the paths shown for each, and the steps tried to find them.
OTHER_READINGS, OTHER_PATHS, OTHER_STEPS = 3, 3, 500
# A rival reading below this confidence is not shown.
MIN_CONFIDENCE = 0.01
MAX_RELATIONS = 50


class ParsedQuestion:
    """A question about the entity `start`, which stands between the two texts `around` it."""

    def __init__(
        self,
        around: tuple[str, str],
        start: int,
        rules: SearchRules,
        vocabulary: Vocabulary,
        width: int = READING_WIDTH,
    ) -> None:
        self._start, self._rules, self._vocabulary = start, rules, vocabulary
        self._wording = parse(*around, vocabulary.is_known)
        self._chains = Chains(rules, vocabulary, start, width)

    def reader(self, weights: Mapping[str, float]) -> QuestionReader:
        return QuestionReader(
            self._wording, self._vocabulary, self._chains, weights, self._rules.query.hops
        )

    def answer(self, weights: Mapping[str, float]) -> Answer:
        rules, start, query = self._rules, self._start, self._rules.query
        reader = self.reader(weights)
        found = [c for c in reader.read() if c.is_sound and self._is_apt(c.chain)]
        is_read = bool(found) and found[0].score > NO_ANSWER
        if not is_read and all(cue.part == "vague" for cue in self._wording.cues):
            return search(rules, start)  # It asks for whatever is known about its entity.
        revisit = not self._wording.excludes if query.revisit is None else query.revisit
        readings = [*zip(found, reader.confidences(found), strict=True)]
        if is_read:
            best, confidence = readings.pop(0)
            answer = follow(rules, start, best.chain, revisit)
            answer.confidence = round(confidence, 3)
        else:
            answer = Answer(rules.view.graph.tables.names[start], [], confidence=0.0)
        for other, confidence in readings[:OTHER_READINGS]:
            if confidence >= MIN_CONFIDENCE:
                walks = _walks(rules, start, other.chain, revisit, OTHER_STEPS)
                if paths := [*map(walks[0].path, islice(_distinct(walks), OTHER_PATHS))]:
                    via = [*other.chain]
                    answer.others.append(
                        Interpretation(via, describe(via), round(confidence, 3), paths)
                    )
        answer.chains += [other.via for other in answer.others if is_read]
        return answer if answer.paths or query.offset else unanswered(answer, rules, start)

    def _is_apt(self, chain: tuple[str, ...]) -> bool:
        """A question for a time is not answered by "born in" if that leads to places."""
        asked = [cue.word for cue in self._wording.cues if cue.part == "asked"]
        if not {"when", "year", "where"}.intersection(asked):
            return True
        names = self._rules.view.graph.tables.names
        ends = [names[node] for node in self._chains.ends(chain)[:8].tolist()]
        if "where" in asked:
            return any(char.isalpha() for name in ends for char in name)
        is_timed = any(is_about(word, "date") for word in relation_of(chain[-1]).split("_"))
        return is_timed or any(char.isdigit() for name in ends for char in name)


def search(rules: SearchRules, start: int) -> Answer:
    """The best paths from an entity, along `via` if the query has one."""
    chain = [rules.named(step) for step in rules.query.via]
    walk = Walk(rules, start, chain, revisit=bool(chain and rules.query.revisit))
    return _page(rules, start, [walk], walk.trails())


def follow(rules: SearchRules, start: int, via: Sequence[str], revisit: bool) -> Answer:
    """Each entity that a chain leads to, with its best path."""
    walks = _walks(rules, start, via, revisit)
    answer = _page(rules, start, walks, _distinct(walks))
    answer.chains, answer.reading = [[*via]], describe(via)
    return answer


def unanswered(answer: Answer, rules: SearchRules, start: int) -> Answer:
    """Add to an empty answer what could be asked in its place."""
    kinds = (kind for kind, _, _ in rules.view.graph.runs(rules.view.leaving(start)))
    steps = dict.fromkeys(rules.name(kind) for kind in kinds if kind in rules.kinds)
    answer.relations = [*steps][:MAX_RELATIONS]
    has = ", ".join(answer.relations) or "none"
    answer.note = f"Memory has no answer to this. The relations of {answer.start} are: {has}."
    return answer


def describe(via: Sequence[str]) -> str:
    """A chain in words: "advised by, then wrote (backwards)"."""
    steps = (words(relation_of(step)) + " (backwards)" * step.startswith("<") for step in via)
    return ", then ".join(steps)


def _walks(
    rules: SearchRules, start: int, via: Sequence[str], revisit: bool, max_steps: int = MAX_STEPS
) -> list[Walk]:
    """Paths that pass an entity twice come last, since the asker usually knows of those."""
    chain = [rules.named(step) for step in via]
    passes = (False, True) if revisit else (False,)
    return [Walk(rules, start, chain, max_steps, revisit=again) for again in passes]


def _distinct(walks: list[Walk]) -> Iterator[Trail]:
    seen = set[int]()
    for walk in walks:
        for trail in walk.trails():
            if trail[1][-1] not in seen:
                seen.add(trail[1][-1])
                yield trail


def _page(rules: SearchRules, start: int, walks: list[Walk], trails: Iterator[Trail]) -> Answer:
    query, first = rules.query, walks[0]
    end = query.offset + query.limit
    answer = Answer(rules.view.graph.tables.names[start], [])
    answer.paths = [*map(first.path, islice(trails, query.offset, end))]
    if query.explain:
        answer.pruned = first.explain()
    if next(trails, None):
        answer.next_offset = end
    answer.complete = all(walk.complete for walk in walks)
    return answer
