"""`covey bench workflows`."""

import click

from covey.bench.harness import environment
from covey.bench.workflows import growth, savers, versus
from covey.cli.common import asynchronous, json_option, number_option, print_json, print_table


@click.command()
@number_option("--rounds", 3, "Samples of each.")
@click.option("--only", default="", help='Cases whose name holds this, as "fan-out" or "growth".')
@number_option("--steps", 10_000, "Of the long run.", least=10)
@number_option("--tasks", 100_000, "Of the large DAG.", least=20)
@json_option
@asynchronous
async def workflows(rounds: int, only: str, steps: int, tasks: int, as_json: bool) -> None:
    """Time state graphs beside LangGraph, and see how costs grow. Needs the bench extra."""
    comparisons = await versus.measure(rounds=rounds, only=only)
    figures = await growth.measure(steps=steps, tasks=tasks) if only in "growth" else []
    if as_json:
        measured_on = environment("langgraph")
        print_json({"environment": measured_on, "comparisons": comparisons, "growth": figures})
        return
    if comparisons:
        print_table(
            ["per second", "checkpoints", "interface", "covey", "LangGraph", "ratio"],
            [
                (
                    c.case,
                    c.checkpoints,
                    c.interface,
                    f"{c.covey:,.0f}",
                    f"{c.langgraph:,.0f}",
                    f"{c.ratio:.1f}x",
                )
                for c in comparisons
            ],
        )
    if figures:
        print_table(["", "covey"], [(f.name, f"{f.value:,.2f} {f.unit}") for f in figures])


@click.command()
@number_option("--rounds", 3, "Samples of each.")
@number_option("--threads", 128, "That run at once.")
@number_option("--steps", 20, "Of each thread.")
@number_option("--appends", 1000, "Steps of the thread whose size is measured, 1 KB each.")
@click.option("--postgres", default="", metavar="URL", help="A database to make a schema in.")
@json_option
@asynchronous
async def checkpointers(
    rounds: int, threads: int, steps: int, appends: int, postgres: str, as_json: bool
) -> None:
    """Time LangGraph on covey's checkpointer, SQLite and Postgres. Needs the bench extra."""
    figures = await savers.measure(
        rounds=rounds, threads=threads, steps=steps, appends=appends, postgres=postgres
    )
    if as_json:
        print_json({"environment": environment("langgraph"), "savers": figures})
        return
    print_table(
        ["saver", "steps a second", "covey's ratio", "CPU a step", "stored"],
        [
            (
                f.saver,
                f"{f.steps_per_second:,.0f}",
                f"{f.ratio:.1f}x",
                f"{f.cpu:,.0f} us",
                f"{f.stored_bytes / 1e6:,.1f} MB",
            )
            for f in figures
        ],
    )
