"""`covey demo`."""

from pathlib import Path

import click

from covey.bench.demo.analysis import find_documents
from covey.bench.demo.story import Story
from covey.cli import terminal
from covey.cli.common import asynchronous, json_option, print_json, print_table, topology_option

_SHOWN = 15


@click.command()
@click.argument(
    "folder", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False
)
@topology_option
@click.option("--all", "show_all", is_flag=True, help=f"List every document, not just {_SHOWN}.")
@json_option
@asynchronous
async def demo(folder: Path | None, topology: str | None, show_all: bool, as_json: bool) -> None:
    """Find the key terms of FOLDER's text files with eight agents, two of which fail on the way.

    The default is the Python standard library's sources.
    """
    root, documents = find_documents(folder)
    story = Story(documents, terminal.console(stderr=as_json, highlight=False))
    story.tell(f"Analysing {len(documents)} documents in {root}")
    findings = await story.run(topology or "mesh")
    terms = {str(Path(path).relative_to(root)): t for path, t in findings.documents.items()}
    if as_json:
        print_json({"documents": terms, "corpus": findings.corpus})
        return
    rows = [(name, ", ".join(found)) for name, found in terms.items()]
    shown = rows if show_all or len(rows) <= 2 * _SHOWN else rows[:: len(rows) // _SHOWN][:_SHOWN]
    click.echo()
    print_table(["DOCUMENT", "KEY TERMS"], shown)
    if len(shown) < len(rows):
        click.echo(f"... and {len(rows) - len(shown)} more (--all lists them)")
    click.echo(f"\nThe corpus: {', '.join(findings.corpus)}")
