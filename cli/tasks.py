"""`covey tasks`, `covey pause` and `covey resume`."""

import re
import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import msgspec

from covey.cli.common import (
    Duration,
    connected,
    json_option,
    local_time,
    number_option,
    print_json,
    print_table,
    printable,
)
from covey.protocol import encode
from covey.runtime import Fleet, QueueStatus
from covey.runtime.durable.status import STATES
from covey.runtime.storage.budgets import KINDS

_UNITS = {"": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size. Write 500MB or 2GiB.")
    return int(float(found[1]) * _UNITS[found[2]])


def budget(text: str) -> tuple[str, int]:
    kind, equals, amount = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not a budget. Write threads=20GB.")
    return kind.strip(), size(amount)


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--newer-than", type=Duration(), help="Submitted less than this long ago."),
        click.option("--older-than", type=Duration(), help="Submitted more than this long ago."),
        click.option("--error", help="The last error holds this text, in any case."),
        click.option(
            "--state",
            "--status",
            type=click.Choice(STATES, case_sensitive=False),
            help="Only tasks in this state. A dead letter's is failed.",
        ),
        click.option("--tenant", help="Only this tenant's tasks."),
        click.option("--prefix", help="Only tasks whose ids begin with this."),
        click.option("--method", help="Only this method's tasks."),
        click.option("--role", help="Only this role's tasks."),
    ):
        command = option(command)
    return command


def chosen(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        click.option("--dry-run", is_flag=True, help="Only say how many would be changed."),
        click.option("--all", "everything", is_flag=True, help="Needed if nothing else chooses."),
        filtered,
        click.argument("ids", metavar="[ID]...", nargs=-1),
    ):
        command = option(command)
    return command


@click.group()
def tasks() -> None:
    """Look at durable tasks, and retry or cancel them."""


@tasks.command("list")
@filtered
@number_option("--limit", 50, "The most tasks to show.", least=0)
@click.option("--cursor", default="", help="Go on from the page that gave this cursor.")
@json_option
@connected
async def list_tasks(fleet: Fleet, limit: int, cursor: str, as_json: bool, **filters: Any) -> None:
    """Show each queue, and the tasks that match."""
    found, cursor = (
        await fleet.tasks.page(cursor=cursor, limit=limit, **filters) if limit else ([], cursor)
    )
    # A full page comes with a cursor even if nothing follows it.
    more = bool(cursor or not limit) and bool(
        (await fleet.tasks.page(cursor=cursor, limit=1, **filters))[0]
    )
    cursor = cursor if more else ""
    queues = [
        queue
        for queue in await fleet.tasks.queues()
        if filters["role"] in (None, queue.role) and filters["method"] in (None, queue.method)
    ]
    if as_json:
        print_json({"queues": queues, "tasks": found, "more": more, "cursor": cursor})
        return
    print_table(
        ["QUEUE", "QUEUED", "DELAYED", "RUNNING", "FAILED", "OLDEST", "WORKERS", "NOTE"],
        map(_queue_row, queues),
    )
    click.echo()
    print_table(
        ["TASK", "QUEUE", "STATE", "ATTEMPTS", "SUBMITTED", "ERROR"],
        [
            (
                t.id,
                f"{t.role}.{t.method}",
                t.state,
                t.attempts,
                local_time(t.submitted),
                t.error[:100],
            )
            for t in found
        ],
    )
    if more:
        remedy = f"add --cursor {shlex.quote(cursor)}" if cursor else "narrow the filters"
        click.echo(printable(f"There are more. Raise --limit, or {remedy}"))


def _queue_row(queue: QueueStatus) -> tuple[object, ...]:
    notes = ["paused"] * queue.paused + ["no live worker"] * (not queue.workers)
    counts = (f"{n:,}" for n in (queue.queued, queue.delayed, queue.running, queue.failed))
    oldest = f"{queue.oldest_age:,.0f} s" if queue.queued else ""
    return f"{queue.role}.{queue.method}", *counts, oldest, queue.workers, ", ".join(notes)


@tasks.command()
@click.argument("id")
@json_option
@connected
async def show(fleet: Fleet, id: str, as_json: bool) -> None:
    """Show a task's state, its attempts, and its payload or result."""
    task = await fleet.task(id)
    status = await task.status()
    name, value = (
        ("result", await task.result())
        if status.state == "done"
        else ("payload", await task.payload())
    )
    if as_json:
        print_json({**msgspec.structs.asdict(status), name: value})
        return
    facts = {
        "queue": f"{status.role}.{status.method}",
        "state": f"running on {status.member}" if status.state == "running" else status.state,
        "priority": status.priority,
        "tenant": printable(status.tenant),
        "submitted": local_time(status.submitted),
        "due": local_time(status.due) if status.state == "delayed" else "",
        "finished": local_time(status.finished),
        name: "" if status.state == "cancelled" else encode(value).decode(),
    }
    for label, fact in {"task": id, **facts}.items():
        if fact:
            click.echo(f"{label:<10} {fact}")
    ended = status.attempts - (status.state == "running")
    for number, attempt in enumerate(status.history, ended - len(status.history) + 1):
        failure, took = attempt.failure, attempt.ended - attempt.started
        outcome = failure.traceback or f"{failure.type}: {failure.message}" if failure else "done"
        heading = (
            f"attempt {number} on {attempt.member}, {local_time(attempt.started)}, {took:.3f} s"
        )
        click.echo(f"\n{heading}\n{outcome.rstrip()}")


@tasks.command()
@chosen
@connected
async def retry(fleet: Fleet, **choice: Any) -> None:
    """Queue dead letters again, each with all its retries."""
    await _in_bulk(fleet.tasks.retry, "retried", **choice)


@tasks.command()
@chosen
@connected
async def cancel(fleet: Fleet, **choice: Any) -> None:
    """Cancel unfinished tasks, or with --state failed discard dead letters."""
    await _in_bulk(fleet.tasks.cancel, "cancelled", **choice)


@tasks.command()
@click.option("--delay", type=Duration(), required=True, help="How long from now they are due.")
@chosen
@connected
async def reschedule(fleet: Fleet, delay: float, **choice: Any) -> None:
    """Change when tasks that have not begun are due."""
    await _in_bulk(partial(fleet.tasks.reschedule, delay), "rescheduled", **choice)


async def _in_bulk(
    act: Callable[..., Any],
    done: str,
    ids: tuple[str, ...],
    everything: bool,
    dry_run: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    # Empty text, as from a shell variable that is not set, would match every task.
    if not (ids or everything or any(value not in (None, "") for value in filters.values())):
        raise click.UsageError("Choose tasks by ID or with a filter such as --role, or give --all.")
    count = await act(ids=ids or None, dry_run=dry_run, **filters)
    if as_json:
        print_json({done: count, "dry_run": dry_run})
    else:
        click.echo(f"{count:,} would be {done}" if dry_run else f"{count:,} {done}")


@tasks.command()
@click.option("--keep", type=Duration(), help="How long finished tasks are kept.")
@click.option("--max-bytes", type=size, help="New tasks are refused once this much is stored.")
@click.option(
    "--budget",
    "budgets",
    type=budget,
    multiple=True,
    metavar="KIND=SIZE",
    help=f"The same for a kind of data: {', '.join(KINDS)}. May be repeated.",
)
@json_option
@connected
async def configure(
    fleet: Fleet,
    keep: float | None,
    max_bytes: int | None,
    budgets: tuple[tuple[str, int], ...],
    as_json: bool,
) -> None:
    """Show how long tasks are kept and what may be stored, after changing what is given."""
    await fleet.tasks.configure(keep=keep, max_bytes=max_bytes, budgets=dict(budgets))
    found, keep = await fleet.tasks.budgets(), fleet.view.tasks.keep
    if as_json:
        kinds = {kind: {"used": used, "budget": most} for kind, (used, most) in found.items()}
        print_json({"keep": keep, "max_bytes": found["tasks"][1], "budgets": kinds})
    else:
        click.echo(f"Finished tasks are kept for {keep:,.0f} s.")
        rows = [(kind, f"{used:,}", f"{most:,}") for kind, (used, most) in found.items()]
        print_table(("kind", "bytes", "budget"), rows)


@click.command()
@click.argument("role")
@connected
async def pause(fleet: Fleet, role: str) -> None:
    """Start no more of ROLE's tasks and runs. Running ones finish, and new ones are accepted."""
    await fleet.tasks.pause(role)
    click.echo(f"{role} is paused. `covey resume {role}` lets its tasks and runs start again.")


@click.command()
@click.argument("role")
@connected
async def resume(fleet: Fleet, role: str) -> None:
    """Let ROLE's tasks and runs start again."""
    await fleet.tasks.resume(role)
    click.echo(f"{role} is taking tasks and runs.")
