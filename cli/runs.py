"""Commands for the threads of workflows."""

from datetime import datetime
from typing import Any

import click
import msgspec

from covey.cli.common import (
    connected,
    json_option,
    local_time,
    number_option,
    print_json,
    print_table,
    read_payload,
)
from covey.protocol import decode, encode, suggest
from covey.protocol.escaping import printable
from covey.runtime import Fleet
from covey.workflows import Interrupt, RunHandle, Runs
from covey.workflows.fleet.inspection import ThreadInspection, inspect_thread
from covey.workflows.log.journal import Journal

thread_argument = click.argument("thread_id", metavar="THREAD")
wait_option = click.option(
    "--wait/--no-wait", default=True, help="Wait for the run to end or pause."
)


@click.group()
def runs() -> None:
    """Start, list, show, resume, signal or cancel workflow runs. Each is named by its thread."""


def _echo(label: str, value: Any) -> None:
    text = value if isinstance(value, str) else encode(value).decode()
    click.echo(f"{label:8}{printable(text)}")


def _echo_pauses(pauses: list[Interrupt]) -> None:
    for pause in pauses:
        _echo("pause", f"{pause.id} {encode(pause.value).decode()}")
        if pause.choices:
            _echo("choices", pause.choices)


def _echo_step(found: ThreadInspection) -> None:
    for task in found.failed:
        _echo("failed", f"{task}: {task.error}")
        if task.send:
            _echo("sent", encode(task.argument).decode())
        _echo_traceback(task.traceback)
    _echo_traceback(found.traceback)
    for task in found.finished:
        _echo("done", f"{task}: {encode(task.result).decode()}")
    if more := found.finished_count - len(found.finished):
        _echo("done", f"and {more:,} more")


def _echo_traceback(text: str) -> None:
    for line in text.splitlines():
        _echo("", line)


async def _report(client: Runs, run: RunHandle, *, wait: bool, as_json: bool) -> None:
    if not as_json:
        _echo("thread", run.thread_id)
    result = await client.wait(run) if wait else None
    if as_json:
        print_json(result or run)
    elif result:
        _echo("status", result.status)
        _echo_pauses(result.interrupts)
        _echo("state", encode(result.values).decode())
    else:
        _echo("run", run.run_id)


@runs.command()
@click.argument("role")
@click.argument("payload", metavar="JSON")
@click.option("--thread", "thread_id", default="", help="Its thread. Default: a new one.")
@click.option("--replace-pause", is_flag=True, help="Replace an open pause, not wait for it.")
@click.option("--priority", type=int, help="From -1000 to 1000. Higher goes first.")
@click.option("--tenant", help="Whose work it is. Tenants share slots fairly.")
@wait_option
@json_option
@connected
async def start(
    fleet: Fleet,
    role: str,
    payload: str,
    thread_id: str,
    replace_pause: bool,
    wait: bool,
    as_json: bool,
    priority: int | None,
    tenant: str | None,
) -> None:
    """Start a run on a role that serves a graph. JSON of - is read from stdin."""
    client = Runs(fleet)
    run = await client.start(
        role,
        read_payload(payload),
        thread_id=thread_id,
        replace_pause=replace_pause,
        priority=priority,
        tenant=tenant,
    )
    if thread_id and not replace_pause:
        summary = await client.summary(thread_id)
        if summary.status == "paused" and run.run_id in summary.runs:
            click.echo(
                "The thread is paused, so this input waits until `covey runs resume` answers it.",
                err=True,
            )
    await _report(client, run, wait=wait, as_json=as_json)


@runs.command("list")
@click.option("--role", default="", help="Only this role's.")
@click.option(
    "--status",
    type=click.Choice(
        ["running", "waiting", "paused", "done", "failed", "cancelled"], case_sensitive=False
    ),
    help="Only threads in this state.",
)
@click.option("--owner", default="", help="Only this owner's.")
@click.option("--prefix", default="", help="Only threads whose id starts with this.")
@click.option("--cursor", default="", help="Go on from where an earlier list ended.")
@number_option("--limit", 50, "The most to list.")
@json_option
@connected
async def list_threads(
    fleet: Fleet, status: str | None, limit: int, as_json: bool, **filters: str
) -> None:
    """List threads, latest change first."""
    threads = await Runs(fleet).threads(status=status or "", limit=limit, **filters)
    if not threads and (role := filters["role"]) and role not in fleet.view.roles:
        raise click.ClickException(f"There is no role {role!r}. {suggest(role, fleet.view.roles)}")
    if threads.cursor:
        click.echo(f"For the next page, add --cursor {threads.cursor}", err=True)
    if as_json:
        print_json(threads)
        return
    print_table(
        ["thread", "role", "status", "step", "next", "updated"],
        [
            (t.thread_id, t.role, t.status, t.step, ", ".join(t.next), local_time(t.updated))
            for t in threads
        ],
    )


@runs.command()
@thread_argument
@number_option("--steps", 20, "How many.", least=0)
@click.option("--checkpoint", help="Show the state at this checkpoint instead of the latest.")
@json_option
@connected
async def show(
    fleet: Fleet, thread_id: str, steps: int, checkpoint: str | None, as_json: bool
) -> None:
    """Show a thread's state, open pauses and latest steps, and where and why it failed."""
    client = Runs(fleet)
    summary, state = await client.summary(thread_id), await client.state(thread_id, checkpoint)
    history = [
        {
            "checkpoint": past.config["configurable"]["checkpoint_id"],
            "time": past.created_at,
            **past.metadata,
        }
        async for past in client.history(thread_id, limit=steps)
    ]
    thread = (await Journal.read(client.saver, thread_id)).thread
    found = inspect_thread(thread, tracebacks=True)
    if as_json:
        parts = msgspec.structs.asdict(summary) | msgspec.structs.asdict(found)
        print_json({**parts, "values": state.values, "history": history})
        return
    for label in ("role", "status", "driver", "error", "next", "runs", "signals"):
        if value := getattr(summary, label):
            _echo(label, value)
    for wait in summary.waits:
        until = f" until {local_time(wait.until)}" if wait.until else ""
        _echo("waits", f"{wait.node}: {wait.kind} {wait.name}".rstrip() + until)
    _echo_pauses(summary.interrupts)
    _echo_step(found)
    _echo("state", encode(state.values).decode())
    click.echo()
    print_table(
        ["checkpoint", "step", "source", "nodes", "time", "took"],
        [
            (
                past["checkpoint"],
                past["step"],
                past["source"],
                ", ".join(past["nodes"]),
                local_time(past["time"] and datetime.fromisoformat(past["time"]).timestamp()),
                f"{past['duration'] * 1000:,.1f} ms",
            )
            for past in history
        ],
    )


@runs.command()
@thread_argument
@click.option("--answer", help="The answer to a pause, as text.")
@click.option("--answer-json", help="The answer to a pause, as JSON: true, 3, {...}.")
@click.option("--pause", help="Which pause, if several are open.")
@click.option(
    "--role", default="", help="A role that serves the graph, if a program began the thread."
)
@wait_option
@json_option
@connected
async def resume(
    fleet: Fleet,
    thread_id: str,
    answer: str | None,
    answer_json: str | None,
    pause: str | None,
    role: str,
    wait: bool,
    as_json: bool,
) -> None:
    """Answer a pause, or go on after a breakpoint, a failure or a cancel."""
    if answer is not None and answer_json is not None:
        raise click.UsageError("Give --answer or --answer-json, not both.")
    if pause and answer is None and answer_json is None:
        raise click.UsageError("--pause needs --answer or --answer-json.")
    given = answer if answer_json is None else decode(answer_json.encode())
    client = Runs(fleet)
    run = await client.resume(thread_id, given, pause=pause, role=role)
    await _report(client, run, wait=wait, as_json=as_json)


@runs.command()
@thread_argument
@click.argument("name")
@click.argument("payload", metavar="[JSON]", default="null")
@click.option("--idempotency-key", help="Send nothing if the thread has had this key.")
@json_option
@connected
async def signal(
    fleet: Fleet,
    thread_id: str,
    name: str,
    payload: str,
    idempotency_key: str | None,
    as_json: bool,
) -> None:
    """Send a signal to a thread's `wait_for`. JSON of - is read from stdin."""
    value = read_payload(payload)
    sent = await Runs(fleet).signal(thread_id, name, value, idempotency_key=idempotency_key)
    if as_json:
        print_json({"sent": sent})
    else:
        _echo("signal", "sent" if sent else "not sent: the thread has had this key")


@runs.command()
@thread_argument
@json_option
@connected
async def cancel(fleet: Fleet, thread_id: str, as_json: bool) -> None:
    """Stop a thread's runs and withdraw its pauses. Its state is kept, and it can be resumed."""
    client = Runs(fleet)
    await client.cancel(thread_id)
    summary = await client.summary(thread_id)
    print_json(summary) if as_json else _echo("status", summary.status)


@runs.command()
@thread_argument
@connected
async def delete(fleet: Fleet, thread_id: str) -> None:
    """Erase a thread and its history."""
    await Runs(fleet).delete(thread_id)
