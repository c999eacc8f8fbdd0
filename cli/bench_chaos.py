"""`covey bench chaos`."""

import statistics
import sys
from pathlib import Path

import click

from covey.bench.chaos.run import PATIENCE, Act, Outcome, perform
from covey.bench.chaos.sabotage import BREAKS
from covey.cli.common import asynchronous, json_option, print_json, print_table

_EXAMPLES = 3


@click.command()
@click.option("--tasks", type=click.IntRange(1), default=104_000, show_default=True)
@click.option("--faults", type=click.IntRange(0), default=220, show_default=True)
@click.option("--seconds", type=click.FloatRange(1), default=170, show_default=True)
@click.option(
    "--patience",
    type=click.FloatRange(0),
    default=PATIENCE,
    show_default=True,
    help="Seconds with no progress, at the end, until a caller counts as hanging.",
)
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--only", type=click.Choice(["server", "cluster"]), help="Default: half on each.")
@click.option(
    "--break",
    "broken",
    type=click.Choice(list(BREAKS)),
    multiple=True,
    help="Break a guarantee on purpose, to see the checker fail.",
)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Leave the record and all output in this folder.",
)
@json_option
@asynchronous
async def chaos(
    tasks: int,
    faults: int,
    seconds: float,
    patience: float,
    seed: int,
    only: str | None,
    broken: tuple[str, ...],
    keep: Path | None,
    as_json: bool,
) -> None:
    """Kill, freeze and cut off a working fleet, then check every task and call."""
    clusters = [only == "cluster"] if only else [False, True]
    outcomes = []
    for index, cluster in enumerate(clusters):
        act = Act(
            cluster=cluster,
            tasks=(tasks + index) // len(clusters),
            faults=(faults + index) // len(clusters),
            seconds=seconds / len(clusters),
            patience=patience,
            seed=seed,
            broken=broken,
        )
        label = "On a cluster of three" if cluster else "On one server"

        with click.progressbar(length=act.faults, label=label, file=sys.stderr) as bar:
            outcomes.append(await perform(act, keep=keep, report=lambda fault: bar.update(1)))
        if not as_json:
            _show(outcomes[-1])
    if as_json:
        print_json(outcomes)
    if any(outcome.verdict.violations for outcome in outcomes):
        raise click.ClickException("A guarantee was broken. --keep leaves the evidence.")


def _show(outcome: Outcome) -> None:
    verdict, rows = outcome.verdict, []
    for name, all_times in outcome.recoveries.items():
        times = [time for time in all_times if time is not None]
        figures = [f"{f(times):.2f}" if times else "-" for f in (min, statistics.median, max)]
        rows.append((name, len(all_times), len(times), *figures))
    print_table(["FAULT", "STRUCK", "HELD UP WORK", "RECOVERY: BEST s", "MEDIAN", "WORST"], rows)
    errors = ", ".join(f"{count} {name}" for name, count in verdict.call_errors.items())
    click.echo(f"{sum(map(len, outcome.recoveries.values()))} faults")
    click.echo(f"{verdict.tasks:,} tasks, of which {verdict.tasks_run_twice:,} ran twice or more")
    click.echo(
        f"{verdict.calls:,} calls, of which {verdict.calls_run_twice:,} ran twice or more; "
        f"errors: {errors or 'none'}"
    )
    for violation, works in verdict.violations.items():
        click.echo(f"FAILED: {violation}: {len(works):,}, such as {', '.join(works[:_EXAMPLES])}")
    if not verdict.violations:
        click.echo("None lost, one stored result each, no caller left hanging.")
    click.echo()
