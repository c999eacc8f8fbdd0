"""`covey bench consensus` and `covey bench rounds`."""

from dataclasses import asdict
from pathlib import Path

import click

from covey.bench.consensus import files, items, replay
from covey.bench.consensus.crowds import CROWDS
from covey.bench.consensus.rounds import measure
from covey.cli.benchmarking import Tables, benchmark
from covey.cli.common import number_option, topology_option


@click.command()
@click.argument(
    "folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@number_option(
    "--truth-share", 0.1, "The share of items whose truth is told afterwards.", least=0, most=1
)
@click.option("--thrifty", is_flag=True, help="Stop asking once the rest cannot matter.")
@click.option("--crowds", is_flag=True, help="Replay the simulated crowds. They need no FOLDER.")
@number_option(
    "--panels", 0, "Replace each set with this many panels of three, and of five.", least=0
)
@click.option("--copies", is_flag=True, help="Add four copies of each set's worst voter.")
@benchmark()
async def consensus(
    folder: Path | None,
    truth_share: float,
    thrifty: bool,
    crowds: bool,
    panels: int,
    copies: bool,
) -> Tables:
    """Replay recorded or simulated votes, and compare covey's accuracy with majority voting's.

    FOLDER has a subfolder for each set, with votes.csv (item, voter, answer) and truth.csv (item,
    answer). The figures are percentages.
    """
    if not folder and not crowds:
        raise click.UsageError("Give a FOLDER of recorded votes, or --crowds for simulated ones.")
    sets = {n: files.load(place) for n, place in files.find_sets(folder).items()} if folder else {}
    if crowds:
        sets |= {f"simulated: {name}": crowd.items() for name, crowd in CROWDS.items()}
    if panels:
        sets = items.panels_of(sets, panels)
    if copies:
        sets = {name: items.with_copies(each) for name, each in sets.items()}
    scores = replay.measure(sets, truth_share=truth_share, thrifty=thrifty)
    scores["mean"] = replay.mean(scores.values())
    yield "sets", [{"set": name, **asdict(s), "gain": s.gain} for name, s in scores.items()]


@click.command()
@click.option(
    "--document",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="English text to be quizzed on. Default: Python's language reference.",
)
@number_option("--questions", 200, "Questions to put to the voters.")
@topology_option
@benchmark()
async def rounds(document: Path | None, questions: int, topology: str | None) -> Tables:
    """Measure what exchanging evidence adds to a vote of nine live voters."""
    shapes = [topology] if topology else ["mesh", "star", "hierarchical"]
    yield "results", [row for shape in shapes for row in await measure(shape, questions, document)]
