"""`covey bench consensus` and `covey bench rounds`."""

from dataclasses import astuple
from pathlib import Path

import click

from covey.bench.consensus import files, items, replay
from covey.bench.consensus.crowds import CROWDS
from covey.cli.common import (
    asynchronous,
    json_option,
    number_option,
    print_json,
    print_table,
    topology_option,
)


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
@json_option
def consensus(
    folder: Path | None,
    truth_share: float,
    thrifty: bool,
    crowds: bool,
    panels: int,
    copies: bool,
    as_json: bool,
) -> None:
    """Replay recorded or simulated votes, and compare covey's accuracy with majority voting's.

    FOLDER has a subfolder for each set, with votes.csv (item, voter, answer) and truth.csv (item,
    answer).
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
    if as_json:
        print_json({"sets": scores})
        return
    rows = [*scores.items(), ("mean", replay.mean(scores.values()))]
    print_table(
        ["SET", "MAJORITY %", "COVEY %", "VOTES USED %"],
        [(name, *(f"{figure:.1f}" for figure in astuple(score))) for name, score in rows],
    )
    click.echo(f"Least gain on majority: {min(s.gain for s in scores.values()):+.1f} points")


@click.command()
@click.option(
    "--document",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="English text to be quizzed on. Default: Python's language reference.",
)
@number_option("--questions", 200, "Questions to put to the voters.")
@topology_option
@json_option
@asynchronous
async def rounds(
    document: Path | None, questions: int, topology: str | None, as_json: bool
) -> None:
    """Measure what exchanging evidence adds to a vote of nine live voters."""
    from covey.bench.consensus.rounds import measure  # the replay needs no bus

    results = [
        result
        for shape in ([topology] if topology else ["mesh", "star", "hierarchical"])
        for result in await measure(shape, questions, document)
    ]
    if as_json:
        print_json({"results": results})
        return
    print_table(
        [
            "TOPOLOGY",
            "REASONS",
            "MAJORITY %",
            "COVEY %",
            "ROUNDS",
            "CONVERGED %",
            "MESSAGES",
            "MS/ROUND",
        ],
        [(r.topology, r.reasons, *(f"{n:.1f}" for n in astuple(r)[2:])) for r in results],
    )
