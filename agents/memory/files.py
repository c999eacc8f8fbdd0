"""Memory as rows of CSV or JSON Lines. A row is a fact, an entity or a relation type."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from covey.agents.memory.errors import InvalidFact
from covey.agents.memory.facts import (
    KNOWLEDGE,
    Change,
    ConfirmedQuestion,
    Entity,
    Fact,
    Passage,
    Relation,
    fold,
)
from covey.agents.memory.graph import FactGraph
from covey.agents.memory.view import GraphView
from covey.protocol.tables.files import Row, TableError, judged, read_rows

COLUMNS = (
    *("subject", "relation", "object", "weight", "passage", "source", "layer"),
    *("entity", "aliases", "description", "importance", "single", "phrases", "inverse"),
)
BATCH, BATCH_TEXT = 5_000, 4_000_000
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_changes(path: str | Path) -> list[Change]:
    """A whole file, checked, as changes small enough to send. Declarations come first."""
    rows = judged(read_rows(path, optional=COLUMNS), ("weight", "importance"))
    items = [_item(row) for row in rows]
    if not items:
        raise TableError(path, None, "it has no rows. Add subject, relation and object.")
    items.sort(key=lambda item: isinstance(item, Fact))
    batches = [*_batches(items)]
    return [Change.of(batch) for batch in (_regrouped(batches) if batches[1:] else batches)]


def read_confirmations(path: str | Path) -> list[tuple[int, ConfirmedQuestion]]:
    """A whole file of questions and their answers, checked, each with its line."""
    found = []
    for row in read_rows(path, required=("question", "answers")):
        try:
            found.append(
                (row.line, ConfirmedQuestion(row.text("question"), _names(row, "answers")))
            )
        except InvalidFact as error:
            raise row.error(str(error)) from None
    if not found:
        raise TableError(path, None, "it has no rows. Add a question and its answers.")
    return found


def _regrouped(batches: list[list[Any]]) -> Iterator[list[Any]]:
    """Keep a subject's facts of one relation in one change, where a repeat can be recognised."""
    groups: dict[object, list[Any]] = {}
    for item in chain(*batches):
        key = (fold(item.subject), item.relation) if isinstance(item, Fact) else id(item)
        groups.setdefault(key, []).append(item)
    batch: list[Any] = []
    text = 0
    for part in (part for group in groups.values() for part in _batches(group)):
        size = len(msgspec.json.encode(part))
        if batch and (len(batch) + len(part) > BATCH or text + size > BATCH_TEXT):
            yield batch
            batch, text = [], 0
        batch += part
        text += size
    yield batch


def export_rows(graph: FactGraph, at: datetime | None = None) -> Iterator[list[dict[str, Any]]]:
    """Pages of the rows that rebuild what held at one moment. Later writes do not show in them."""
    view = GraphView(graph, at)
    edges, tables = view.edges(), graph.tables
    # An entity needs a row unless the first fact that names it would create it as it is.
    implied: dict[int, str] = {}
    for edge in reversed(edges.tolist()):
        layer = tables.types[tables.kinds[2 * edge] >> 1][1]
        implied[tables.origins[2 * edge]] = implied[tables.origins[2 * edge + 1]] = layer
    declared = [_row(r, "relation") | {"single": r.single} for r in tables.relations.values()]
    for node in range(len(tables.names)):
        entity = view.entity(node)
        described = entity.aliases or entity.description or entity.importance != 1
        is_also_alias = graph.aliased.get(fold(entity.name))  # a fact would be linked to the other
        if described or is_also_alias or entity.layer != implied.get(node, entity.layer):
            declared.append(_row(entity, "entity"))
    facts = (
        _row(Fact(e.subject, e.relation, e.object, e.weight, p.text, p.source, e.layer))
        for e in (graph.whole_edge(edge, view.time) for edge in edges.tolist())
        for p in e.passages or [Passage()]
    )
    return _batches(chain(declared, facts))


def _row(item: Fact | Entity | Relation, name: str = "") -> dict[str, Any]:
    fields = msgspec.to_builtins(item).items()
    return {name if key == "name" else key: v for key, v in fields if v not in ("", (), [])}


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    batch: list[Any] = []
    text = 0
    for item in items:
        if len(batch) == BATCH or text > BATCH_TEXT:
            yield batch
            batch, text = [], 0
        batch.append(item)
        text += len(msgspec.json.encode(item))
    if batch:
        yield batch


@lru_cache
def _check_columns(*given: str) -> None:
    """Other columns are left out, but a misspelt one would lose its values unnoticed."""
    absent = [column for column in COLUMNS if column not in given]
    for name in given:
        if name not in COLUMNS and (meant := get_close_matches(name.lower(), absent, cutoff=0.8)):
            raise InvalidFact(f"{name!r} is no column. Rename it to {meant[0]!r}, or delete it.")


def _item(row: Row) -> Fact | Entity | Relation:
    text = row.text
    try:
        _check_columns(*row.cells)
        if text("subject") or text("object"):
            weight = row.number("weight")
            return Fact(
                text("subject"),
                text("relation"),
                text("object"),
                1.0 if weight is None else weight,
                text("passage"),
                text("source"),
                text("layer") or KNOWLEDGE,
            )
        if text("entity"):
            return Entity(
                text("entity"),
                _names(row, "aliases") or None,
                text("description") or None,
                row.number("importance"),
                text("layer") or None,
            )
        if text("single") or text("phrases") or text("inverse"):
            single = _BOOLEANS.get(text("single").lower() or "no")
            if single is None:
                raise row.error(f"single is {text('single')!r}. Write true or false.")
            return Relation(
                text("relation"), single, _names(row, "phrases"), _names(row, "inverse")
            )
    except InvalidFact as error:
        raise row.error(str(error)) from None
    raise row.error(
        f"found {', '.join(row.cells):.200}, but a row needs a subject, a relation and an object, "
        "or an entity, or a relation with `single` or `phrases`."
    )


def _names(row: Row, column: str) -> list[str]:
    """A JSON list, or names with semicolons between."""
    text = row.text(column)
    if not text.startswith("["):
        return [name for name in text.split(";") if name.strip()]
    try:
        return msgspec.json.decode(text, type=list[str])
    except msgspec.DecodeError:
        raise row.error(f'{column} is {text!r:.80}. Write one; two or ["one", "two"].') from None
