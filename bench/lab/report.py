"""The HTML report: one file, with no script and nothing to fetch."""

from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2

from covey.bench.lab import charts, tables
from covey.bench.lab.layouts import routes_of
from covey.bench.lab.results import Results
from covey.bench.lab.summary import grouped
from covey.bench.lab.trial import CONDITION

# The axes that one row of charts holds fixed.
_CHARTED = [axis for axis in CONDITION if axis != "size"]
_CLEAREST_SIZE = 14


def page(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(template).render(values)


def render(results: Results) -> str:
    cores, experiment = results.cores, results.experiment
    colours = dict(zip(experiment.topology, cycle(charts.PALETTE)))
    drawings = []
    for cells in grouped(results.cells, ["topology"]):
        cell = min(cells, key=lambda cell: abs(cell.trial.size - _CLEAREST_SIZE))
        routes = routes_of(cell.topology, cell.members)
        drawings.append((cell.trial.topology, routes, charts.positions(routes)))
    sections = []
    for cells in grouped(results.cells, _CHARTED):
        trial, finished = cells[0].trial, [cell for cell in cells if cell.samples]
        estimates = [e for e in results.estimates if e.trial.key(_CHARTED) == trial.key(_CHARTED)]
        sections.append(
            {
                "title": trial.describe(_CHARTED),
                "measured": finished and charts.measured(finished, cores, colours),
                "simulated": estimates and charts.simulated(estimates, colours),
                "sizes": [
                    (rivals[0].trial.size, tables.measurements(rivals, cores))
                    for rivals in grouped(cells, ["size"])
                ],
            }
        )
    return page(
        "report.html",
        results=results,
        settings=experiment.described(),
        colours=colours,
        drawings=drawings,
        sections=sections,
        notes=tables.NOTES,
        claim=tables.the_claim(results),
        simulations=list(tables.simulations(results.estimates)),
        advice=tables.advice(results),
    )
