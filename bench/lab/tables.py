"""Results as tables of text, which the terminal and the report both show."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from covey.bench.lab import claim
from covey.bench.lab.inference import Interval
from covey.bench.lab.results import Cell, Estimate, Results
from covey.bench.lab.summary import Difference, Summary, grouped, recommend, summarise
from covey.bench.lab.trial import AXES, CONDITION

AIM = 0.25
NOTES = (
    "Time is for one round, with its 95% interval. Counts are for one round too. CPU is in percent "
    "of one core.",
    "* More busy processes than cores: this time shows the machine's limit as well as the "
    "topology's.",
)


@dataclass(frozen=True)
class TextTable:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    @property
    def width(self) -> int:
        return sum(
            max(map(len, column)) + 2 for column in zip(self.header, *self.rows, strict=True)
        )

    def fitted(self, width: int) -> "TextTable":
        """Transpose the table if that makes it fit."""
        header, *rows = zip(self.header, *self.rows, strict=True)
        turned = replace(self, header=header, rows=rows)
        return turned if turned.width <= width < self.width else self


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def measurements(rivals: Sequence[Cell], cores: int) -> TextTable:
    """Every topology under one condition."""
    trial = rivals[0].trial
    header = ["topology", "time", f"{rivals[0].unit}/s", "p50", "p99", "envelopes", "closed form"]
    header += ["KB", "hops", "busiest CPU", "mean CPU", "server CPU"]
    header += ["busiest thinks"] * bool(trial.think_ms) + ["recovery"] * (trial.fault != "none")
    finished = [(cell, summarise(cell, cores)) for cell in rivals if cell.samples]
    scored = any(figures.score is not None for _, figures in finished)
    header += ["score"] * scored
    rows = [_row(cell, figures) + [_score(figures)] * scored for cell, figures in finished]
    failures = (f"{cell.trial.topology} failed. {cell.problem}" for cell in rivals if cell.problem)
    return TextTable(trial.describe(), header, rows, " ".join(failures))


def _score(figures: Summary) -> str:
    if figures.score is None:
        return "-"
    ends = f" ({figures.score_low:.3g} to {figures.score_high:.3g})"
    return f"{figures.score:.3g}" + ends * (figures.score_high != math.inf)


def _row(cell: Cell, figures: Summary) -> list[str]:
    ends = f" ({duration(figures.wall_low)} to {duration(figures.wall_high)})"
    fit = {True: "matches", False: f"DIFFERS: {figures.closed_form}", None: "-"}
    row = [
        cell.trial.topology + " *" * figures.oversubscribed,
        duration(figures.wall) + ends * math.isfinite(figures.wall_high),
        f"{figures.throughput:,.0f}" if figures.throughput >= 10 else f"{figures.throughput:.2g}",
        duration(figures.p50),
        duration(figures.p99),
        f"{figures.envelopes - figures.resent:,.0f}"
        + (f" +{figures.resent:,.0f} resent" if figures.resent >= 1 else ""),
        fit[figures.fits_closed_form],
        f"{figures.bytes / 1000:,.1f}",
        f"{figures.mean_hops:.1f}",
        f"{figures.busiest_cpu:.0%}",
        f"{figures.mean_cpu:.0%}",
        "-" if figures.server_cpu is None else f"{figures.server_cpu:.0%}",
    ]
    row += [f"{figures.busiest_thinking:.0%}"] * bool(cell.trial.think_ms)
    return row + [duration(figures.recovery)] * (cell.trial.fault != "none")


def advice(results: Results) -> TextTable:
    rows = [(rivals[0].trial.describe(), recommend(rivals)) for rivals in grouped(results.cells)]
    return TextTable("Recommendation", ["condition", "advice"], rows)


def the_claim(results: Results) -> TextTable | None:
    header = ["condition", "star", "hub busy", "mesh/star envelopes", "mesh/star time"]
    for name in claim.HIERARCHIES.values():
        header += [f"{name}/star", "order"]
    rows = []
    for finding in claim.findings(results.cells):
        star, mesh = (summarise(cell, results.cores) for cell in (finding.star, finding.mesh))
        row = [
            finding.star.trial.describe(a for a in CONDITION if a not in ("size", "payload")),
            duration(star.wall),
            f"{star.busiest_cpu + star.busiest_thinking:.0%}",
            f"{mesh.envelopes / star.envelopes:.1f}x",
            _ratio(finding.ratios["mesh"]),
        ]
        for hierarchy in claim.HIERARCHIES:
            row += [_ratio(finding.ratios[hierarchy]), finding.verdict(hierarchy)]
        rows.append(row)
    return TextTable("A published claim", header, rows, claim.CLAIM) if rows else None


def simulations(estimates: Sequence[Estimate]) -> Iterator[TextTable]:
    if checked := [each for each in estimates if each.measured]:
        rows = [
            (
                each.trial.describe(AXES),
                duration(each.measured),
                duration(each.simulated),
                "-" if each.error is None else f"{each.error:+.0%}",
                "calibration" if each.calibrated else "held out",
            )
            for each in checked
        ]
        header = ["trial", "measured", "simulated", "error", "used as"]
        yield TextTable("The simulation against real runs", header, rows, accuracy(checked))
    if beyond := [each for each in estimates if not each.measured]:
        yield TextTable(
            "Simulated, with a core for each agent",
            ["trial", "simulated time", "envelopes"],
            [
                (
                    each.trial.describe(AXES),
                    duration(each.simulated) if each.simulated else "past the limit",
                    f"{each.envelopes:,}" if each.envelopes else "-",
                )
                for each in beyond
            ],
            "Nothing of this size was run. Membership traffic and the network are not modelled.",
        )


def accuracy(estimates: Sequence[Estimate]) -> str:
    errors = [abs(e.error) for e in estimates if e.error is not None and not e.calibrated]
    if not errors:
        return "No real run was held out, so the error is unknown. Sweep larger sizes too."
    return (
        f"Of {len(errors)} held-out runs, {sum(error <= AIM for error in errors)} are within "
        f"{AIM:.0%}. The median error is {median(errors):.0%}, and the worst {max(errors):.0%}."
    )


def comparison(changes: Sequence[Difference]) -> TextTable:
    rows = [
        (
            change.trial.describe(AXES),
            duration(change.before),
            duration(change.after),
            _ratio(Interval(change.ratio, change.low, change.high)),
            change.verdict,
        )
        for change in changes
    ]
    note = "The two runs were not interleaved, so a change in the machine's load shows here too."
    return TextTable("Time for one round", ["trial", "A", "B", "B/A", "B is"], rows, note)


def _ratio(ratio: Interval) -> str:
    return f"{ratio.value:.2f}" + f" ({ratio.low:.2f}-{ratio.high:.2f})" * math.isfinite(ratio.high)
