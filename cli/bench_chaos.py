"""`covey bench chaos` and `covey bench soak`."""

import statistics
import sys
from pathlib import Path
from typing import Any

import click

from covey.bench.chaos.run import PATIENCE, ChaosOutcome, Scenario, run_scenario
from covey.bench.chaos.settings import Tampering
from covey.bench.chaos.tampering import BREAKS
from covey.cli.common import asynchronous, json_option, number_option, print_json, print_table

_EXAMPLES = 3
_SOAK_TASKS_A_MINUTE, _SOAK_FAULTS_A_MINUTE, _SOAK_KEEP = 1800, 5, 60.0

seed_option = click.option(
    "--seed",
    type=int,
    default=1,
    show_default=True,
    help="Fixes the faults' kinds, times and lengths.",
)
keep_option = click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Leave the record and all output in this folder.",
)


@click.command()
@number_option("--tasks", 104_000, "How many to submit.")
@number_option("--faults", 220, "How many to strike.", least=0)
@number_option("--seconds", 170.0, "How long work and faults last.")
@number_option(
    "--patience",
    PATIENCE,
    "Seconds with no progress, at the end, until a caller counts as hanging.",
    least=0,
)
@seed_option
@click.option("--only", type=click.Choice(["server", "cluster"]), help="Default: half on each.")
@click.option(
    "--break",
    "broken",
    type=click.Choice(list(BREAKS)),
    multiple=True,
    help="Break a guarantee on purpose, to see the checker fail.",
)
@keep_option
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
    **output: Any,
) -> None:
    """Kill, freeze and cut off a working fleet, then check every piece of its work."""
    clusters = [only == "cluster"] if only else [False, True]
    scenarios = [
        Scenario(
            cluster=cluster,
            tasks=(tasks + index) // len(clusters),
            faults=(faults + index) // len(clusters),
            seconds=seconds / len(clusters),
            patience=patience,
            seed=seed,
            tampering=Tampering(broken),
        )
        for index, cluster in enumerate(clusters)
    ]
    await _run_all(scenarios, **output)


@click.command()
@number_option("--minutes", 20.0, "How long it lasts.", least=10)
@seed_option
@keep_option
@json_option
@asynchronous
async def soak(minutes: float, seed: int, **output: Any) -> None:
    """Give a fleet mixed work and faults for a long time, and check that nothing grows."""
    scenario = Scenario(
        tasks=int(minutes * _SOAK_TASKS_A_MINUTE),
        faults=int(minutes * _SOAK_FAULTS_A_MINUTE),
        seconds=minutes * 60,
        seed=seed,
        tampering=Tampering(keep=_SOAK_KEEP),
    )
    await _run_all([scenario], **output)


async def _run_all(scenarios: list[Scenario], keep: Path | None, as_json: bool) -> None:
    outcomes = []
    for scenario in scenarios:
        label = "On a cluster of three" if scenario.cluster else "On one server"
        with click.progressbar(length=scenario.faults, label=label, file=sys.stderr) as bar:
            outcomes.append(
                await run_scenario(scenario, keep=keep, report=lambda fault: bar.update(1))
            )
        if not as_json:
            _show(outcomes[-1])
    if as_json:
        print_json(outcomes)
    if not all(outcome.is_sound for outcome in outcomes):
        raise click.ClickException("A guarantee was broken. --keep leaves the evidence.")


def _show(outcome: ChaosOutcome) -> None:
    verdict, rows = outcome.verdict, []
    for name, all_times in outcome.recoveries.items():
        times = [time for time in all_times if time is not None]
        figures = [f"{f(times):.2f}" if times else "-" for f in (min, statistics.median, max)]
        rows.append((name, len(all_times), len(times), *figures))
    print_table(["FAULT", "STRUCK", "HELD UP WORK", "RECOVERY: BEST s", "MEDIAN", "WORST"], rows)
    faults = sum(map(len, outcome.recoveries.values()))
    click.echo(f"{faults} faults. {outcome.rolls_finished} rolls ran to their end.")
    click.echo(f"Tasks stalled for at most {outcome.longest_stall:.1f} s.\n")
    print_table(
        ["WORK", "GIVEN", "RAN TWICE OR MORE", "ERRORS"],
        [
            (kind, f"{t.given:,}", t.repeated, ", ".join(f"{n} {e}" for e, n in t.errors.items()))
            for kind, t in verdict.tallies.items()
        ],
    )
    if outcome.trends:
        click.echo()
        print_table(
            ["GAUGE", "OF", "FIRST THIRD", "SECOND", "LAST", ""],
            [
                (t.unit, t.of, *(f"{x:,.1f}" for x in t.thirds), "" if t.is_flat else "GREW")
                for t in outcome.trends
            ],
        )
    for violation, works in verdict.violations.items():
        click.echo(f"FAILED: {violation}: {len(works):,}, such as {', '.join(works[:_EXAMPLES])}")
    if not verdict.violations:
        click.echo("None lost, one stored result each, no caller left hanging.")
    click.echo()
