"""`covey bench topology`, `compare` and `simulate`."""

import sys
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import click
import uvloop
from msgspec.structs import asdict
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from covey.bench.lab import results as records
from covey.bench.lab import runner
from covey.bench.lab.experiment import Experiment, design
from covey.bench.lab.journal import RunJournal
from covey.bench.lab.testbed import FLEET
from covey.cli import terminal
from covey.cli.common import json_option, print_json, print_table, printable
from covey.protocol.extras import needs

with needs("lab"):
    from covey.bench.lab import calibration, files, summary, tables
    from covey.bench.lab.claim import EXPERIMENT as CLAIM

_RUN = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument(
    "file", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False
)
@click.option(
    "--workload",
    help="documents (default), documents-led, scatter, pairs, broadcast, vote, or module:Class.",
)
@click.option(
    "--topology",
    help="star, mesh, hierarchical (default: these three), "
    "hierarchical:FAN_OUT, groups:COUNT, ring, chain, random:DEGREE, small-world:DEGREE, "
    "or module:function.",
)
@click.option("--size", help="Numbers of agents. Default: 4,8,16.")
@click.option("--payload", help="Bytes in a message, such as 200 (default) or 10KB.")
@click.option("--fault", help="none (default), kill-hub, kill-leaf, freeze-hub, freeze-leaf.")
@click.option("--think-ms", help="Simulated thinking about each message. Default: 0.")
@click.option(
    "--model-slots",
    help="Agents share one model that serves this many at once. Default: 0, a model each.",
)
@click.option("--latency-ms", help="Added to each crossing of an edge. Default: 0.")
@click.option(
    "--edge-latency-ms",
    type=(str, str),
    multiple=True,
    metavar="A:B MS",
    help="One edge's own latency, such as agent-0:agent-1 20.",
)
@click.option("--coalesce/--no-coalesce", default=None, help="Off: one NATS message an envelope.")
@click.option("--documents", metavar="FOLDER", help="Default: the standard library's sources.")
@click.option("--seed", type=int, help="Default: 0.")
@click.option("--repeats", type=int, help="Samples of each trial. Default: 5.")
@click.option("--duration", type=float, help="Seconds of rounds in a sample. Default: 0.3.")
@click.option("--timeout", type=float, help="Seconds that a round may take. Default: 120.")
@click.option("--claim", is_flag=True, help="Start from the sweep that tests a published claim.")
@click.option("--url", help="Use this server, and the lab agents that have joined it.")
@click.option("--fleet", default=FLEET, show_default=True, help="The fleet's name at --url.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="A new folder, or a run to resume. Default: in lab-runs/.",
)
@json_option
def topology(
    file: Path | None,
    claim: bool,
    url: str | None,
    fleet: str,
    out: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find which topology suits a workload, with real agent processes.

    Give several values with commas between, and every combination is run. FILE is TOML with the
    same keys as the options, which override it.
    """
    sys.path += [str(folder.resolve()) for folder in (file.parent if file else Path(), Path())]
    flags["edge_latency_ms"] = dict(flags["edge_latency_ms"]) or None
    given = {name: value for name, value in flags.items() if value is not None}
    experiment = design(CLAIM if claim else Experiment(), file, given)
    results = runner.prepare(experiment)
    out = out or Path("lab-runs", f"{datetime.now():%Y-%m-%d-%H%M%S}")
    with RunJournal.open(out, asdict(experiment) | {"url": bool(url), "timeout": None}) as journal:
        doing = "Resuming" if journal else "If this is interrupted, resume it"
        click.echo(f"{doing} with --out {out}.", err=True)
        try:
            with SampleProgress(len(experiment.trials()) * experiment.repeats) as progress:
                uvloop.run(
                    runner.run(
                        results, url=url, fleet=fleet, journal=journal, progress=progress.tell
                    )
                )
        finally:
            if results.cells:
                files.save(results, out)
                click.echo(f"Saved {out / files.REPORT}, with JSON and CSV beside it.\n", err=True)
    if as_json:
        print_json(files.document(results))
    else:
        show(tables.measurements(cells, results.cores) for cells in summary.grouped(results.cells))
        click.echo("\n".join(tables.NOTES) + "\n")
        show([tables.the_claim(results), tables.advice(results)])
    if failed := sum(bool(cell.problem) for cell in results.cells):
        raise click.ClickException(f"{failed} of {len(results.cells)} trials failed.")


@click.command()
@click.argument("a", type=_RUN)
@click.argument("b", type=_RUN)
@json_option
def compare(a: Path, b: Path, as_json: bool) -> None:
    """Set two runs of `covey bench topology` side by side."""
    runs = records.load(a), records.load(b)
    changes, differences = summary.compare(*runs), summary.differences(*runs)
    if as_json:
        print_json({"differences": differences, "changes": changes})
        return
    if differences:
        print_table(["setting", "A", "B"], differences, "What differs")
        click.echo()
    show([tables.comparison(changes)])


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--size",
    "sizes",
    type=click.IntRange(2),
    multiple=True,
    default=[100, 1000, 10_000],
    show_default=True,
    help="A number of agents to simulate. Repeat it for more.",
)
@click.option(
    "--calibrate-up-to",
    default=16,
    show_default=True,
    help="Larger real runs are held out, to show the error.",
)
@json_option
def simulate(run: Path, sizes: tuple[int, ...], calibrate_up_to: int, as_json: bool) -> None:
    """Simulate larger fleets from a run of `covey bench topology`, and add them to its report."""
    sys.path.append(str(Path.cwd()))
    results = records.load(run)
    with SampleProgress(None) as progress:
        results.estimates = calibration.estimate(
            results, calibrate_up_to=calibrate_up_to, sizes=sorted({*sizes}), progress=progress.tell
        )
    files.save(results, run)
    if as_json:
        print_json(results.estimates)
    else:
        show(tables.simulations(results.estimates))


class SampleProgress(Progress):
    """Redrawn only between samples, so that drawing disturbs no timing."""

    def __init__(self, total: int | None) -> None:
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        doing = TextColumn("{task.description}", markup=False)
        console = terminal.console(stderr=True)
        super().__init__(*columns, doing, console=console, auto_refresh=False, transient=True)
        self._bar, self._told = self.add_task("", total=total), set[str]()

    def tell(self, doing: str, done: int = 0) -> None:
        self.update(self._bar, description=doing, completed=done, refresh=True)
        if not self.console.is_terminal and doing not in self._told:
            self._told.add(doing)
            click.echo(doing, err=True)


def show(found: Iterable[tables.TextTable | None]) -> None:
    console = terminal.console()
    for table in filter(None, found):
        table = table.fitted(console.width) if console.is_terminal else table
        print_table(table.header, table.rows, printable(table.title))
        click.echo(printable(table.note) + "\n" * bool(table.note))
