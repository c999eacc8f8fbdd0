"""`covey bench workflows` and `covey bench checkpointers`."""

import click

from covey.bench.workflows import growth, savers, versus
from covey.cli.benchmarking import Tables, benchmark, rounds_option
from covey.cli.common import number_option


@click.command()
@rounds_option(3)
@click.option("--only", default="", help='Cases whose name holds this, as "fan-out" or "growth".')
@number_option("--steps", 10_000, "Of the long run.", least=10)
@number_option("--tasks", 100_000, "Of the large DAG.", least=20)
@benchmark("langgraph")
async def workflows(rounds: int, only: str, steps: int, tasks: int) -> Tables:
    """Time state graphs beside LangGraph, and see how costs grow. Needs the bench extra."""
    yield "comparisons", await versus.measure(rounds=rounds, only=only)
    if only in "growth":
        yield "growth", await growth.measure(steps=steps, tasks=tasks)


@click.command()
@rounds_option(3)
@number_option("--threads", 128, "That run at once.")
@number_option("--steps", 20, "Of each thread.")
@number_option("--appends", 1000, "Steps of the thread whose size is measured, 1 KB each.")
@click.option("--postgres", default="", metavar="URL", help="A database to make a schema in.")
@benchmark("langgraph")
async def checkpointers(
    rounds: int, threads: int, steps: int, appends: int, postgres: str
) -> Tables:
    """Time LangGraph on covey's checkpointer, SQLite and Postgres. Needs the bench extra."""
    rows = await savers.measure(
        rounds=rounds, threads=threads, steps=steps, appends=appends, postgres=postgres
    )
    yield "savers", rows
