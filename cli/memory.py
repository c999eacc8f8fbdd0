"""`covey memory`."""

from datetime import datetime
from pathlib import Path
from typing import Any

import click
import msgspec

from covey.agents.memory import Answer, Query, Receipt
from covey.agents.memory.files import COLUMNS, read_changes, read_confirmations
from covey.cli.common import connected, json_option, print_json, print_table
from covey.cli.terminal import data_output
from covey.protocol import RemoteError
from covey.protocol.escaping import printable, printable_json
from covey.protocol.tables.files import write_csv
from covey.runtime import Fleet

_EXPORT_SECONDS = 3600
_UNLEARNABLE = ("InvalidQuery", "UnknownEntity", "AmbiguousEntity")

role_option = click.option("--role", default="memory", show_default=True, help="The memory's role.")
at_option = click.option(
    "--at",
    type=datetime.fromisoformat,
    metavar="TIME",
    callback=lambda _, __, moment: moment and moment.astimezone(),
    help="A past moment, such as 2026-05-01T12:00 (local time unless it has an offset).",
)


@click.group()
def memory() -> None:
    """Fill, search and export a running fleet's graph memory."""


@memory.command("import")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@role_option
@json_option
@connected
async def import_(fleet: Fleet, file: Path, role: str, as_json: bool) -> None:
    """Add the rows of a CSV or JSON Lines FILE. A malformed row stops it before it begins."""
    changes = read_changes(file)
    receipts, rows = [], 0
    try:
        for change in changes:
            receipts.append(await fleet.call(role, "write", change, returns=Receipt))
            rows += change.size
    finally:
        if 0 < len(receipts) < len(changes):
            click.echo(f"Only {rows:,} rows were stored. Importing again is safe.", err=True)
    added, ended = sum(r.added for r in receipts), sum(r.ended for r in receipts)
    if as_json:
        print_json({"rows": rows, "added": added, "superseded": ended})
    else:
        click.echo(f"Read {rows:,} rows: {added:,} facts added, {ended:,} superseded.")


@memory.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@role_option
@json_option
@connected
async def confirm(fleet: Fleet, file: Path, role: str, as_json: bool) -> None:
    """Teach memory from a CSV or JSON Lines FILE with the columns `question` and `answers`."""
    confirmations, refused = read_confirmations(file), []
    for line, confirmation in confirmations:
        try:
            await fleet.call(role, "confirm", confirmation)
        except RemoteError as error:
            if error.type_name not in _UNLEARNABLE:
                raise
            refused.append({"line": line, "reason": error.message})
    learned = len(confirmations) - len(refused)
    if as_json:
        print_json({"learned": learned, "refused": refused})
    else:
        click.echo(f"Learned from {learned:,} of {len(confirmations):,} questions.")
        if refused:
            print_table(["LINE", "NOT LEARNED"], [[*each.values()] for each in refused])
    if refused:
        raise click.exceptions.Exit(1)


@memory.command()
@click.argument("question", required=False)
@click.option("--from", "start", metavar="ENTITY", help="Start from this entity.")
@click.option("--relation", "relations", multiple=True, help="Follow only these relations.")
@click.option("--via", multiple=True, help="The relation of each step in turn.")
@click.option("--hops", type=int, help="The longest path. Default: 3.")
@click.option("--threshold", type=float, help="The lowest score. Default: 0.1.")
@click.option(
    "--direction",
    type=click.Choice(["both", "out", "in"], case_sensitive=False),
    help="Follow edges from subject to object (out), back, or both.",
)
@click.option("--layer", "layers", multiple=True, help="The layers to search; '*' for all.")
@click.option("--limit", type=int, help="The most paths. Default: 20.")
@click.option("--offset", type=int, help="How many paths to skip.")
@click.option("--explain", is_flag=True, help="Show what each pruning removed.")
@at_option
@role_option
@json_option
@connected
async def search(fleet: Fleet, role: str, as_json: bool, **options: Any) -> None:
    """Find the best paths for a QUESTION, or from an entity."""
    query = Query(**{name: value for name, value in options.items() if value not in (None, ())})
    answer = await fleet.call(role, "search", query, returns=Answer)
    if as_json:
        print_json(answer)
        return
    rows = [
        (f"{p.score:.3f}", p.entity, p, " ".join(t.text for e in p.edges for t in e.passages[-1:]))
        for p in answer.paths
    ]
    if answer.note:
        click.echo(printable(answer.note))
    else:
        print_table(["SCORE", "ENTITY", "PATH", "PASSAGES"], rows)
    if answer.confidence:
        click.echo(printable(f"Read as: {answer.reading} (confidence {answer.confidence:.2f})."))
    if answer.others:
        click.echo()
        others = [
            (f"{r.confidence:.2f}", " ".join(r.via), "; ".join(p.entity for p in r.paths))
            for r in answer.others
        ]
        print_table(["CONFIDENCE", "OTHER READING", "SUCH AS"], others)
    if answer.next_offset:
        click.echo(f"There are more. Continue with --offset {answer.next_offset}.", err=True)
    if not answer.complete:
        click.echo("The search reached its work limit, so there may be more.", err=True)
    if answer.pruned:
        click.echo()
        print_table(
            ["PRUNED BY", "STEPS", "SUCH AS"],
            [
                (why, cut.count, str(cut.examples[0]) if cut.examples else "")
                for why, cut in answer.pruned.items()
            ],
        )


@memory.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True), default="-")
@at_option
@role_option
@json_option
@connected
async def export(fleet: Fleet, file: str, at: datetime | None, role: str, as_json: bool) -> None:
    """Write what holds to FILE or standard output: CSV, or JSON Lines for .jsonl or --json."""
    pages = fleet.stream(role, "export", {"at": at}, timeout=_EXPORT_SECONDS)
    rows = [row async for page in pages for row in page]  # Read all before opening the file.
    try:
        with data_output(file) as output:
            if as_json or file.lower().endswith((".jsonl", ".ndjson")):
                output.write(printable_json(msgspec.json.Encoder().encode_lines(rows).decode()))
            else:
                used = {column for row in rows for column in row}.union(COLUMNS[:3])
                header = [column for column in COLUMNS if column in used]
                cells = (map(row.get, header) for row in rows)
                write_csv(output, header, cells, excel=file != "-")  # type: ignore[arg-type]
    except OSError as error:
        raise click.FileError(file, error.strerror) from None
