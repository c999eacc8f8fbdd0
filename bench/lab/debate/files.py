"""What a study leaves in its folder."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

import msgspec
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from msgspec.structs import asdict

from covey.bench.lab import charts
from covey.bench.lab.debate import findings
from covey.bench.lab.debate.holding import METHODS, Debate
from covey.bench.lab.debate.runner import Proceedings
from covey.bench.lab.debate.study import Study
from covey.bench.lab.experiment import as_text
from covey.bench.lab.files import REPORT
from covey.bench.lab.journal import RESULTS, digest
from covey.bench.lab.report import page
from covey.protocol.tables.files import write_csv

FORMAT = 1
_SHOWN = 200
_MARKERS = dict(zip(METHODS, "oxs^", strict=True))


def settings(study: Study) -> dict[str, Any]:
    """The settings that may be shared. A voter's options can hold secrets, so they are left out."""
    names = [v.get("model") or v.get("run") or f"scripted:{v['scripted']}" for v in study.voters()]
    return asdict(study) | {"voter": names}


def identity(record: Proceedings) -> dict[str, Any]:
    """All that decides the replies. A run resumes only if none of it has changed."""
    pace = {"limits", "retries", "max_wait", "api_key_env"}
    voters = [{k: v for k, v in voter.items() if k not in pace} for voter in record.study.voters()]
    fixed = {k: v for k, v in asdict(record.study).items() if k not in ("concurrency", "timeout")}
    return fixed | {
        "voter": digest(voters, list(map(_code, voters))),
        "questions": digest(record.problems),
    }


def _code(voter: dict[str, Any]) -> str:
    """A digest of a user's own voter's module, whose old replies do not hold after an edit."""
    with contextlib.suppress(ImportError, OSError, ValueError):  # The launcher explains these.
        if (spec := find_spec(voter.get("run", "").partition(":")[0])) and spec.origin:
            return digest(Path(spec.origin).read_bytes())
    return ""


def document(record: Proceedings) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "started": record.started,
        "environment": record.environment,
        "study": settings(record.study),
        "questions": len(record.problems),
        "notes": findings.notes(record),
        "summary": list(_summaries(record)),
        "conclusions": {s: findings.conclusion(r) for s, r in findings.by_setting(record).items()},
    }


def save(record: Proceedings, folder: Path) -> None:
    debates = [debate for held in record.debates.values() for debate in held]
    (folder / RESULTS).write_bytes(msgspec.json.encode(document(record)))
    (folder / "transcripts.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(debates))
    _sheet(folder / "summary.csv", _summaries(record))
    _sheet(folder / "questions.csv", (_row(debate, record.study.seed) for debate in debates))
    (folder / REPORT).write_text(_report(record), encoding="utf-8")


def _sheet(path: Path, records: Iterable[dict[str, Any]]) -> None:
    rows = list(records)
    with path.open("w", newline="", encoding="utf-8") as file:
        write_csv(file, list(rows[0]), (row.values() for row in rows))


def _summaries(record: Proceedings) -> Iterator[dict[str, Any]]:
    for debates in record.debates.values():
        for finding in findings.findings(debates):
            row = asdict(finding)
            row["rounds_held"] = row.pop("rounds")
            for name in ("accuracy", "debate_gain"):
                ends = row.pop(name) or [None] * 3
                row |= zip((name, f"{name}_low", f"{name}_high"), ends, strict=True)
            yield asdict(row.pop("condition")) | row


def _row(debate: Debate, seed: int) -> dict[str, Any]:
    problem = debate.problem
    row = asdict(debate.condition) | {"seed": seed, "id": problem.id}
    row |= {"question": problem.question.text, "truth": problem.answer}
    for method, verdict in debate.verdicts.items():
        figures = asdict(verdict)
        usage = figures.pop("usage")
        figures |= asdict(usage) | {"tokens": usage.tokens}
        row |= {f"{method}_{name}": figure for name, figure in figures.items()}
    return row


def _report(record: Proceedings) -> str:
    colours = dict(zip(record.study.topology, cycle(charts.PALETTE)))
    sections = [
        (findings.table(setting, rivals), charts.picture(partial(_draw, rivals, colours), 1, 4.2))
        for setting, rivals in findings.by_setting(record).items()
    ]
    shown = {name: as_text(value) for name, value in settings(record.study).items() if value}
    return page(
        "debate/report.html",
        record=record,
        settings=shown | {"prompts": "", "seed": str(record.study.seed)},
        notes=findings.notes(record),
        sections=sections,
        shown=max(_SHOWN // len(record.debates), 1),
    )


def _draw(
    rivals: Sequence[Sequence[Debate]], colours: charts.Colours, panels: Sequence[Axes]
) -> None:
    (panel,) = panels
    found = [finding for debates in rivals for finding in findings.findings(debates)]
    priced = all(finding.cost for finding in found)
    for each in found:
        name, (value, low, high) = each.condition.topology, each.accuracy
        spent = 1000 * (each.cost or 0) if priced else each.tokens
        # Hollow markers of different sizes show through each other where points coincide.
        style: dict[str, Any] = {"mfc": "none", "ms": 5 + 3 * (list(colours).index(name) % 4)}
        if each.method == "debate":
            margins = [[value - low], [high - value]]
            panel.errorbar(
                spent, value, margins, marker="o", color=colours[name], label=name, lw=1, **style
            )
        else:
            colour = charts.INK if each.method == "single" else colours[name]
            panel.plot(spent, value, _MARKERS[each.method], color=colour, **style)
    for method in findings.BASELINES:
        panel.plot([], _MARKERS[method], color=charts.INK, mfc="none", label=METHODS[method])
    panel.set_title("Accuracy against cost")
    panel.set_xlabel("US dollars for 1,000 questions" if priced else "tokens for a question")
    panel.set_xlim(left=0)
    panel.xaxis.set_major_locator(MaxNLocator(5))
    panel.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.legend(loc="upper center", bbox_to_anchor=(0.45, -0.22), ncols=2)
