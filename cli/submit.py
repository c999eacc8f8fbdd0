"""`covey submit`: hand over one task, or a file of them."""

import contextlib
from pathlib import Path
from typing import Any

import click
from rich.progress import MofNCompleteColumn, Progress

from covey.cli import terminal
from covey.cli.common import Duration, connected, json_option, print_json, printable, read_payload
from covey.cli.task_files import TaskFile, field_names, results_file
from covey.protocol.tables.notation import COMMA, DAY_FIRST, MONTH_FIRST, POINT
from covey.runtime import Fleet

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(context_settings={"ignore_unknown_options": True})  # so that -1 is a payload
@click.argument("role")
@click.argument("method")
@click.argument("payload", metavar="[JSON]", required=False)
@click.option("--from", "source", type=_FILE, help="CSV or JSON Lines, with one payload a row.")
@click.option("--results", type=_FILE, help="Wait, and write the results here: .csv or JSON Lines.")
@click.option("--wait", is_flag=True, help="Wait until the tasks have finished.")
@click.option("--id", help="The task's id, or the prefix of a file's ids.")
@click.option("--id-column", help="The file's column that holds each task's id.")
@click.option("--header-line", type=click.IntRange(1), help="The line of the CSV file's header.")
@click.option("--decimal", type=click.Choice([POINT, COMMA]), help="The CSV file's decimal mark.")
@click.option(
    "--dates", type=click.Choice([DAY_FIRST, MONTH_FIRST]), help="How to read 01/02/2026."
)
@click.option("--retries", type=click.IntRange(0), help="Attempts after the first. Default: 3.")
@click.option("--backoff", type=Duration(), help="Before the first retry; it doubles. Default: 1s.")
@click.option("--timeout", type=Duration(), help="The time limit of each attempt. Default: 10m.")
@click.option("--delay", type=Duration(), help="The wait before the first attempt.")
@click.option("--priority", type=int, help="From -1000 to 1000. Higher goes first. Default: 0.")
@click.option("--tenant", help="Whose work it is. Tenants share slots fairly.")
@click.option("--key", help="The actor that it is a turn of.")
@json_option
@connected
async def submit(
    fleet: Fleet,
    role: str,
    method: str,
    payload: str | None,
    source: Path | None,
    results: Path | None,
    wait: bool,
    id: str | None,
    id_column: str | None,
    header_line: int | None,
    decimal: str | None,
    dates: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Store durable tasks. If a file's run is interrupted, repeat the command: no task repeats."""
    options = {name: value for name, value in given.items() if value is not None}
    if source is None:
        if results or id_column or header_line or decimal or dates:
            raise click.UsageError(
                "--results, --id-column, --header-line, --decimal and --dates go with --from FILE."
            )
        value = read_payload(payload or "null")
        if misfit := await fleet.tasks.misfit(role, method, [value]):
            raise click.ClickException(misfit[1])
        task = await fleet.submit(role, method, value, id=id, **options)
        if wait:
            result = await task.result()
            print_json({"id": task.id, "result": result} if as_json else result)
        elif as_json:
            print_json({"id": task.id, "created": task.created})
        else:
            click.echo(printable(task.id))
        return
    if payload is not None:
        raise click.UsageError(f"Give a payload or --from FILE, not both (found {payload!r:.40}).")
    fields = await field_names(fleet, role, method)
    file = TaskFile(
        source, id_column, fields=fields, decimal=decimal, dates=dates, header_line=header_line
    )
    failed = None
    if results and results.exists() and results.samefile(source):
        raise click.UsageError("--results names the input file. Choose another name.")
    console = terminal.console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        results_file(results) if results else contextlib.nullcontext() as output,
        Progress(*columns, console=console, disable=not console.is_terminal) as progress,
    ):

        def bar(label: str) -> Any:
            which = progress.add_task(label, total=file.count)
            return lambda count: progress.update(which, completed=count)

        batch = await file.submit(fleet, role, method, id, bar("Stored"), **options)
        if wait or results:
            if not fleet.view.workers(role, method) or role in fleet.view.tasks.paused:
                console.print(f"Waiting: {role} is paused, or has no replica ready.", markup=False)
            failed = await file.collect(batch, output, bar("Finished"))
    first, last = batch[0].id, batch[-1].id
    if as_json:
        print_json({"tasks": len(batch), "first": first, "last": last, "failed": failed})
    else:
        verb = "stored" if failed is None else "finished"
        click.echo(printable(f"{len(batch):,} {verb}: {first} to {last}"))
    if failed:
        raise click.ClickException(
            f"{failed:,} gave no result. See `covey tasks list --role {role} --state failed`."
        )
