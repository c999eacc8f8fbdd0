"""The ready-made role: `run = "covey.agents.memory:role"` in fleet.toml."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from functools import partial
from typing import Annotated, Any

import anyio
from msgspec import Meta, Struct, field, json
from msgspec.structs import replace

from covey.agents import metrics
from covey.agents.memory import extraction
from covey.agents.memory.embedding import SentenceModel, spelling
from covey.agents.memory.errors import AmbiguousEntity, InvalidQuery, UnknownEntity
from covey.agents.memory.extraction import ExtractionFailed, Rejected, Triple
from covey.agents.memory.facts import (
    KNOWLEDGE,
    MAX_TEXT,
    Change,
    ConfirmedQuestion,
    Edge,
    Entity,
    Match,
    Purge,
    Receipt,
    Relation,
    statement,
)
from covey.agents.memory.files import export_rows
from covey.agents.memory.log import SharedMemory
from covey.agents.memory.memory import Memory
from covey.agents.memory.query import MAX_HOPS, MAX_LIMIT, Answer, Interpretation, Path, Query
from covey.agents.memory.recording import Work, fleet_change, with_origin
from covey.agents.memory.view import GraphView
from covey.runtime import Agent, Context
from covey.runtime.core.counters import Stats

_PROMPT_RELATIONS = 50
# Below this confidence, a model is told in words to check the reading.
_DOUBTFUL = 0.6
# Members come and go in bursts, and only where a burst ends is worth recording.
_SETTLE_SECONDS = 0.2


class Options(Struct, forbid_unknown_fields=True):
    """The options of the memory role.

    Attributes:
        embedding_model: The `SentenceModel` to load. Without one, texts are compared by spelling.
        relations: The relation types to declare at start.
        extractor: The model role that finds the facts in a text.
        record: Whether to record the fleet's members, and which task remembered each fact.
    """

    embedding_model: str = ""
    relations: Sequence[Relation] = ()
    extractor: str = ""
    record: bool = False


class Remember(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Facts to store, or a text to find them in."""

    facts: Sequence[Triple] = ()
    text: Annotated[
        str, Meta(max_length=MAX_TEXT, description="The passage that states the facts.")
    ] = ""
    source: Annotated[str, Meta(description="Where it came from, such as a file or URL.")] = ""
    # A model role fills this in with its thread, and does not show it to its model.
    run: Annotated[str, Meta(extra_json_schema={"readOnly": True})] = ""


class Remembered(Struct):
    """The `facts` that were stored, in words, and those `rejected`, each with its reason."""

    facts: list[str]
    rejected: list[Rejected]


class Recall(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A `question` for memory, and the most answers to give (`limit`) after skipping `offset`.

    `via` states the chain of relations to follow from the question's entity.
    """

    question: Annotated[str, Meta(description="A question that names a person or thing.")]
    limit: int = 10
    via: Annotated[
        Sequence[str],
        Meta(
            description="The relation of each step, if the question was misread. "
            '">wrote" goes from subject to object, and "<wrote" back.',
            max_length=MAX_HOPS,  # Or a small model lists steps until it runs out of tokens.
        ),
    ] = ()
    offset: Annotated[int, Meta(description="How many answers to skip.")] = 0


class Recalled(Struct, omit_defaults=True):
    answer: str
    because: str
    score: float
    passages: list[str] = []


class OtherReading(Struct):
    via: list[str]
    confidence: float
    examples: list[str]


class Recollection(Struct, omit_defaults=True):
    answers: list[Recalled]
    note: str = ""
    entity: str = ""
    via: list[str] = []
    confidence: float | None = None
    other_readings: list[OtherReading] = []
    next_offset: int | None = None
    relations: list[str] = []
    suggestions: list[str] = []


class RecordWork(Struct, forbid_unknown_fields=True):
    work: Work
    change: Change = field(default_factory=Change)


class Mention(Struct, forbid_unknown_fields=True):
    name: str
    context: str = ""


class Export(Struct, forbid_unknown_fields=True):
    at: datetime | None = None


def role(options: Options) -> Agent:
    """Make the agent that serves a `SharedMemory` to a fleet, configured by `options`."""
    agent = Agent("memory")

    @agent.on_start
    async def load(ctx: Context) -> None:
        model = options.embedding_model
        embed = await anyio.to_thread.run_sync(SentenceModel, model) if model else spelling
        ctx.state.shared = await SharedMemory.open(ctx.fleet, ctx.member.role, embed)
        declared = (await _latest(ctx)).graph.tables.relations
        if changed := [r for r in options.relations if declared.get(r.name) != r]:
            await _shared(ctx).write(Change(relations=changed))
        ctx.fleet.stats.on_read(partial(_measure, _shared(ctx), ctx.fleet.stats))

    @agent.background
    async def maintain(ctx: Context) -> None:
        await _shared(ctx).maintain()

    if options.record:
        agent.background(_record_fleet)

    @agent.handler
    async def remember(request: Remember, ctx: Context) -> Remembered:
        """Store facts in the memory that all agents share, each as subject, relation and object.

        Given only `text`, memory finds the facts in it.
        """
        triples = request.facts or await extract(request.text, ctx)
        facts, rejected = extraction.validate(
            triples, request.text, request.source, from_text=not request.facts
        )
        ctx.fleet.stats.add(metrics.MEMORY_REJECTED, by=len(rejected))
        if facts:
            tools = [f"{ctx.member.role}.remember"]
            work = Work(ctx.idempotency_key, ctx.sender, request.run, tools)
            await _commit(Change(facts), work if options.record else None, request, ctx)
        return Remembered([statement(f.subject, f.relation, f.object) for f in facts], rejected)

    async def extract(text: str, ctx: Context) -> list[Any]:
        if not options.extractor or not text.strip():
            raise ExtractionFailed(
                "There are no `facts`. Give some, or give `text` to a memory whose `extractor` "
                "option names a model role."
            )
        types = (await _latest(ctx)).graph.tables.types
        relations = [name for name, layer in types if layer == KNOWLEDGE][:_PROMPT_RELATIONS]
        # Unlike `ask`, this gives the text no tools to steer, and keeps no copy of it.
        reply = await ctx.fleet.call(options.extractor, "consult", extraction.ask(text, relations))
        return extraction.proposed(reply)

    for handler in (recall, confirm, write, record, search, history, entity, purge, export, stats):
        agent.handler(handler)
    return agent


async def recall(request: Recall, ctx: Context) -> Recollection:
    """Answer a question from the memory that all agents share, following up to three facts.

    Name a person or thing in it: "What did the colleagues of Ada's adviser write?"
    The answers follow the chain `via`. If that is not what you meant, ask again with your own.
    """
    query = Query(
        question=request.question, limit=request.limit, via=request.via, offset=request.offset
    )
    try:
        answer = await search(query, ctx)
    except (UnknownEntity, AmbiguousEntity, InvalidQuery) as error:
        return Recollection([], str(error), suggestions=[*error.suggestions])
    return Recollection(
        [*map(_recalled, answer.paths)],
        _advice(answer),
        answer.start,
        answer.chains[0] if answer.chains else [],
        answer.confidence,
        [OtherReading(r.via, r.confidence, [p.entity for p in r.paths]) for r in answer.others],
        answer.next_offset,
        answer.relations,
    )


def _recalled(path: Path) -> Recalled:
    texts = dict.fromkeys(p.text for edge in path.edges for p in edge.passages[-1:] if p.text)
    return Recalled(path.entity, str(path), round(path.score, 3), [*texts])


def _advice(answer: Answer) -> str:
    if answer.note:
        return f"{answer.note} If a chain of them is what you meant, give it as `via`."
    notes = []
    if not answer.chains:
        notes.append(f"The question names no relation, so these are facts around {answer.start}.")
    elif answer.confidence is not None and answer.confidence < _DOUBTFUL:
        notes.append(f"The question may be misread. It was taken as: {answer.reading}.")
    if answer.next_offset:
        notes.append(f"There are more answers. Ask again with `offset` {answer.next_offset}.")
    elif not answer.complete:
        notes.append("The search reached its work limit, so there may be more.")
    return " ".join(notes)


async def confirm(request: ConfirmedQuestion, ctx: Context) -> Interpretation:
    """Teach memory how a question is meant, by giving its right answers."""
    return await _shared(ctx).confirm(request.question, request.answers)


async def write(change: Change, ctx: Context) -> Receipt:
    """Apply facts, entities, relation types and deletions, all or none."""
    return await _commit(change, None, change, ctx)


async def record(request: RecordWork, ctx: Context) -> Receipt:
    """Record a task, and apply the change that it produced. Its agent defaults to the caller."""
    work = replace(request.work, agent=request.work.agent or ctx.sender)
    return await _commit(request.change, work, request, ctx)


async def search(query: Query, ctx: Context) -> Answer:
    """The best paths from an entity, or for a question."""
    memory, outcome = await _latest(ctx), "refused"
    try:
        answer = memory.query(query)
        outcome = "cut_short" if not answer.complete else "found" if answer.paths else "empty"
        return answer
    finally:
        ctx.fleet.stats.add(metrics.MEMORY_SEARCHES, outcome)


async def history(match: Match, ctx: Context) -> list[Edge]:
    """The latest versions of the matching facts, active or not, oldest first."""
    return (await _latest(ctx)).history(match, limit=MAX_LIMIT)


async def entity(mention: Mention, ctx: Context) -> Entity:
    """The entity that a name or alias means in a context."""
    return (await _latest(ctx)).entity(mention.name, mention.context)


async def purge(request: Purge, ctx: Context) -> int:
    """Erase entities or facts for good, history included. Returns how many edges went."""
    erased = await _shared(ctx).purge(request)
    ctx.fleet.stats.add(metrics.MEMORY_EDGES, "purged", by=erased)
    return erased


async def export(request: Export, ctx: Context) -> AsyncIterator[list[dict[str, Any]]]:
    """Pages of the rows that `covey memory import` reads."""
    for page in export_rows((await _latest(ctx)).graph, request.at):
        yield page


async def stats(ctx: Context) -> dict[str, Any]:
    """How much memory holds, and in which relations and layers."""
    graph = (await _latest(ctx)).graph
    tables = graph.tables
    return {
        "entities": len(tables.names),
        "facts": len(GraphView(graph).edges()),
        "versions": len(tables.weights),
        "confirmed": len(tables.lessons),
        "relations": sorted({name for name, _ in tables.types}),
        "layers": sorted({layer for _, layer in tables.types}),
    }


async def _commit(change: Change, work: Work | None, request: Struct, ctx: Context) -> Receipt:
    if work:
        change = with_origin((await _latest(ctx)).link(change), work)
    # A caller may use one idempotency key for several different writes.
    digest = hashlib.sha256(json.encode((ctx.idempotency_key, request))).hexdigest()
    receipt = await _shared(ctx).write(change, id=digest[:32])
    ctx.fleet.stats.add(metrics.MEMORY_EDGES, "added", by=receipt.added)
    ctx.fleet.stats.add(metrics.MEMORY_EDGES, "ended", by=receipt.ended)
    return receipt


def _measure(shared: SharedMemory, stats: Stats) -> None:
    stats.set(metrics.MEMORY_SIZE, "entities", to=shared.entities)
    stats.set(metrics.MEMORY_SIZE, "edges", to=shared.edges)


async def _record_fleet(ctx: Context) -> None:
    fleet = ctx.fleet
    while True:
        await asyncio.sleep(_SETTLE_SECONDS)
        graph, view = (await _latest(ctx)).graph, fleet.view
        replicas = [m.id for m in fleet.members(ctx.member.role) if m.state == "ready"]
        if replicas[:1] == [fleet.id] and (change := fleet_change(fleet, graph)).size:
            await _shared(ctx).write(change)
        if fleet.view is view:
            await fleet.changed()


def _shared(ctx: Context) -> SharedMemory:
    shared: SharedMemory = ctx.state.shared
    return shared


async def _latest(ctx: Context) -> Memory:
    return await _shared(ctx).latest()
