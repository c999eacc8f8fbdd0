"""Hits@1: how often the first answer to a question is right. No answer is a miss."""

from pathlib import Path
from statistics import fmean

from covey.agents.memory import ConfirmedQuestion, Memory, SentenceModel
from covey.agents.memory.facts import fold
from covey.agents.memory.files import read_changes, read_confirmations
from covey.bench.harness import Row
from covey.protocol import CoveyError
from covey.protocol.tables.files import read_rows


def measure(folder: Path) -> list[Row]:
    """Score `test.jsonl` on `facts.csv`, before and after learning from `confirmed.jsonl`."""
    labels = [row.text("set") or "all" for row in read_rows(folder / "test.jsonl")]
    tests = [test for _, test in read_confirmations(folder / "test.jsonl")]
    confirmed = read_confirmations(folder / "confirmed.jsonl")
    by_spelling = Memory()
    for change in read_changes(folder / "facts.csv"):
        by_spelling.write(change)
    with_model = Memory(SentenceModel(), by_spelling.graph)

    def score(method: str, memory: Memory) -> Row:
        hits: dict[str, list[bool]] = {}
        for label, test in zip(labels, tests, strict=True):
            hits.setdefault(label, []).append(_is_hit(memory, test))
        return {"method": method} | {label: fmean(each) for label, each in hits.items()}

    rows, learned = [score("by spelling", by_spelling), score("with the model", with_model)], 0
    for _, each in confirmed:
        try:
            with_model.confirm(each.question, each.answers)
        except CoveyError:
            continue  # The row's label says how many were learned.
        learned += 1
    return [*rows, score(f"after {learned} confirmed", with_model)]


def _is_hit(memory: Memory, test: ConfirmedQuestion) -> bool:
    try:
        paths = memory.ask(test.question, limit=1).paths
    except CoveyError:
        return False
    return bool(paths) and fold(paths[0].entity) in map(fold, test.answers)
