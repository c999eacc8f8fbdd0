"""`covey bench memory`."""

from pathlib import Path

import click

from covey.bench.memory import accuracy, reading, replica, speed
from covey.cli.benchmarking import Tables, benchmark
from covey.cli.common import number_option
from covey.protocol.extras import needs

_PARTS = ("generated", "replica", "reading", "accuracy")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@number_option("--edges", 1_000_000, "Of the generated graph.", least=1_000)
@number_option("--queries", 300, "Searches to time.")
@click.option(
    "--questions",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="For `accuracy`, a folder with facts.csv, test.jsonl and confirmed.jsonl.",
)
@benchmark("networkx", "ladybug")
async def memory(
    parts: tuple[str, ...], edges: int, queries: int, questions: Path | None
) -> Tables:
    """Time search beside NetworkX and Ladybug, start a replica, and score questions."""
    parts = parts or (("accuracy",) if questions else _PARTS[:-1])
    if "accuracy" in parts and not questions:
        raise click.UsageError("`accuracy` needs a folder of questions. Name it with --questions.")
    if "generated" in parts:
        with needs("bench"):  # before a minute is spent on the graph
            import ladybug  # noqa: F401
            import networkx  # noqa: F401
    for part in parts:
        if part == "generated":
            yield part, speed.compare(speed.generated(edges), queries)
        elif part == "replica":
            yield part, await replica.measure(edges)
        elif part == "reading":
            yield part, reading.measure(edges, queries)
        elif questions:
            yield part, accuracy.measure(questions)
