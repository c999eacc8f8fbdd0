"""`covey bench debate`."""

import sys
from pathlib import Path
from typing import Any

import click
import uvloop

from covey.bench.lab.journal import RunJournal, digest
from covey.cli.bench_topology import SampleProgress, show
from covey.cli.common import json_option, print_json
from covey.protocol.extras import needs

with needs("lab"):
    from covey.bench.lab.debate import files, findings, questions, runner
    from covey.bench.lab.debate.study import design
    from covey.bench.lab.files import REPORT

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("file", metavar="[QUESTIONS]", type=_FILE, required=False)
@click.option("--settings", type=_FILE, help="TOML with the options' keys, voters and prompts.")
@click.option(
    "--voter",
    help="By position, repeating: PROVIDER:MODEL, MODEL@URL, agent:MODULE:ATTRIBUTE, or "
    "scripted:CHANCE. Default: scripted:0.6, which is no model.",
)
@click.option(
    "--topology",
    help="mesh, star, chain (default: these three), ring, random:DEGREE, small-world:DEGREE, "
    "hierarchical:FAN_OUT, groups:COUNT, or module:function.",
)
@click.option("--size", help="Numbers of voters. Default: 5.")
@click.option("--rounds", help="Numbers of rounds, the first included, or settled. Default: 2.")
@click.option("--most-rounds", type=int, help="Where settled gives up. Default: 5.")
@click.option("--faulty", help="Numbers of faulty voters. Default: 0.")
@click.option("--behaviour", help="What they do: misleading (default), random or silent.")
@click.option("--place", help="Where they sit: hub (default), leaf or random.")
@click.option("--limit", type=int, help="Use this many questions, which the seed picks.")
@click.option("--seed", type=int, help="Default: 0.")
@click.option("--concurrency", type=int, help="Questions at once. Default: 4.")
@click.option("--timeout", type=float, help="Seconds that a reply may take. Default: 300.")
@click.option("--estimate", is_flag=True, help="Print the estimated cost, and ask no voter.")
@click.option("--yes", is_flag=True, help="Do not ask before using models.")
@click.option("--out", type=click.Path(path_type=Path), help="Default: a folder in lab-runs/.")
@json_option
def debate(
    file: Path | None,
    settings: Path | None,
    estimate: bool,
    yes: bool,
    out: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure the accuracy and cost of debates, by topology and against baselines.

    QUESTIONS is CSV or JSON Lines with `question` and `answer`. The default is 60 sums. Give
    several values with commas between, and every combination is run. The same command resumes.
    """
    sys.path += [str(path.resolve()) for path in (settings.parent if settings else Path(), Path())]
    study = design(settings, {name: value for name, value in flags.items() if value is not None})
    record = runner.prepare(study, questions.load(file) if file else questions.built_in(study.seed))
    conditions, asked, voters = len(study.conditions()), len(record.problems), study.voters()
    expected = uvloop.run(runner.estimate(record))
    if estimate and as_json:
        return print_json(expected)
    simulated = " The voters are scripted, so this is free." * all("scripted" in v for v in voters)
    click.echo(
        f"Conditions: {conditions:,}. Questions: {asked:,}. Estimated for the whole run: "
        f"{findings.describe(expected)}.{simulated}",
        err=not estimate,
    )
    if estimate:
        return None
    identity = files.identity(record)
    out = out or Path("lab-runs", f"debate-{digest(identity)[:8]}")
    with RunJournal.open(out, identity) as journal:
        if journal:
            click.echo(f"Resuming: {len(journal):,} replies are kept in {out}.", err=True)
        if not yes and sys.stdin.isatty() and any("model" in voter for voter in voters):
            click.confirm("Go on?", abort=True, err=True)
        try:
            with SampleProgress(conditions * asked) as progress:
                uvloop.run(runner.run(record, journal, progress.tell))
        finally:
            click.echo(f"Used this time: {findings.describe(record.spent)}.", err=True)
            if record.debates:
                files.save(record, out)
                click.echo(f"Saved {out / REPORT}, with JSON and CSV beside it.\n", err=True)
    if as_json:
        return print_json(files.document(record))
    show(findings.table(*group) for group in findings.by_setting(record).items())
    return click.echo("\n".join(findings.notes(record)))
