"""`covey bench memory`."""

from pathlib import Path

import click

from covey.bench.memory import accuracy, reading, replica, speed
from covey.cli.common import asynchronous, json_option, number_option, print_json, print_table
from covey.protocol.extras import needs

_PARTS = ("generated", "packages", "replica", "reading", "accuracy")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@number_option("--edges", 1_000_000, "Of the generated graph.", least=1_000)
@number_option("--queries", 300, "Searches to time.")
@click.option(
    "--questions",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="For `accuracy`, a folder with facts.csv, test.jsonl and confirmed.jsonl.",
)
@json_option
@asynchronous
async def memory(
    parts: tuple[str, ...], edges: int, queries: int, questions: Path | None, as_json: bool
) -> None:
    """Time search beside NetworkX and Ladybug, start a replica, and score questions."""
    parts = parts or (("accuracy",) if questions else _PARTS[:-1])
    if "accuracy" in parts and not questions:
        raise click.UsageError("`accuracy` needs a folder of questions. Name it with --questions.")
    if {"generated", "packages"} & set(parts):
        with needs("bench"):  # before a minute is spent on the graph
            import ladybug  # noqa: F401
            import networkx  # noqa: F401
    results = {}
    for part in parts:
        if part == "generated":
            rows = speed.compare(speed.generated(edges), queries)
        elif part == "packages":
            rows = speed.compare(speed.packages(), queries)
        elif part == "reading":
            rows = reading.measure(edges, queries)
        elif part == "accuracy" and questions:
            rows = accuracy.measure(questions)
        else:
            rows = await replica.measure(edges)
        results[part] = rows
        if not as_json:
            header = [name.replace("_", " ").upper() for name in rows[0]]
            print_table(header, [list(row.values()) for row in rows], part)
            click.echo()
    if as_json:
        print_json(results)
