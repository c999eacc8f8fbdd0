"""What a run leaves in its folder."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from covey.bench.lab.report import render
from covey.bench.lab.results import FILE, Results
from covey.bench.lab.summary import Summary, grouped, recommend, summarise
from covey.bench.lab.trial import Trial
from covey.protocol.tables.files import write_csv

REPORT = "report.html"


def document(results: Results) -> dict[str, Any]:
    """The raw results, with what is worked out from them."""
    advice = [
        {"condition": rivals[0].trial.describe(), "advice": recommend(rivals)}
        for rivals in grouped(results.cells)
    ]
    return asdict(results) | {"summary": list(_summaries(results)), "recommendations": advice}


def save(results: Results, folder: Path) -> None:
    draft = folder / f"{FILE}.new"
    draft.write_bytes(msgspec.json.encode(document(results)))
    draft.replace(folder / FILE)
    settings = [*Trial.__struct_fields__, *results.environment]
    sheets = {
        "summary.csv": (_summaries(results), [*Summary.__struct_fields__, "unit", "problem"]),
        "samples.csv": (_rounds(results), ["repeat", "round", "seconds", "score"]),
    }
    for name, (rows, figures) in sheets.items():
        header = [*settings, *figures]
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            write_csv(file, header, (map((results.environment | row).get, header) for row in rows))
    (folder / REPORT).write_text(render(results), encoding="utf-8")


def _summaries(results: Results) -> Iterator[dict[str, Any]]:
    for cell in results.cells:
        figures = asdict(summarise(cell, results.cores)) if cell.samples else {}
        yield asdict(cell.trial) | figures | {"unit": cell.unit, "problem": cell.problem}


def _rounds(results: Results) -> Iterator[dict[str, Any]]:
    for cell in results.cells:
        for repeat, sample in enumerate(cell.samples):
            for number, (seconds, score) in enumerate(zip_longest(sample.rounds, sample.scores)):
                figures = {"repeat": repeat, "round": number, "seconds": seconds, "score": score}
                yield asdict(cell.trial) | figures
