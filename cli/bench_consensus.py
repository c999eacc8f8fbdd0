"""`covey bench consensus` and `covey bench rounds`."""

from dataclasses import astuple
from pathlib import Path

import click

from covey.bench.consensus import replay
from covey.cli.common import (
    asynchronous,
    json_option,
    number_option,
    print_json,
    print_table,
    topology_option,
)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@number_option(
    "--truth-share", 0.1, "The share of items whose truth is told afterwards.", least=0, most=1
)
@click.option("--thrifty", is_flag=True, help="Stop asking once the rest cannot matter.")
@json_option
def consensus(folder: Path, truth_share: float, thrifty: bool, as_json: bool) -> None:
    """Replay recorded votes, and compare covey's accuracy with majority voting's.

    FOLDER has a subfolder for each set, with votes.csv (item, voter, answer) and truth.csv (item,
    answer).
    """
    scores = replay.measure(folder, truth_share=truth_share, thrifty=thrifty)
    if as_json:
        print_json({"sets": scores})
        return
    rows = [*scores.items(), ("mean", replay.mean(scores.values()))]
    print_table(
        ["SET", "MAJORITY %", "COVEY %", "VOTES USED %"],
        [(name, *(f"{figure:.1f}" for figure in astuple(score))) for name, score in rows],
    )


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
