"""Commands that show what a fleet is doing, and what it did."""

import contextlib
import time
from datetime import datetime

import click

from covey.cli.common import (
    Duration,
    asynchronous,
    connected,
    fleet_option,
    json_option,
    print_json,
    print_table,
    url_option,
)
from covey.runtime import Fleet
from covey.runtime.connecting import locate
from covey.runtime.membership.joining import open_node, outsider_id
from covey.runtime.observability import inspection
from covey.runtime.observability import tail as taps
from covey.runtime.observing import doctor as examination


@click.command()
@click.option("--role", default="", help="Only what goes to, from or through a role or a member.")
@click.option(
    "--id",
    "--correlation-id",
    "id",
    default="",
    help="Only this correlation id or task id. With * at its end, all that start so.",
)
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many.")
@json_option
@url_option
@fleet_option
@asynchronous
async def tail(
    url: str | None, fleet: str | None, role: str, id: str, count: int | None, as_json: bool
) -> None:
    """Print envelopes and attempts at tasks as they pass, a line for each edge that they cross."""
    shown = 0
    async with (
        open_node(*locate(url, fleet), outsider_id("client"), existing=True) as node,
        contextlib.aclosing(taps.tail(node, target=role, correlation_id=id)) as envelopes,
    ):
        async for seen in envelopes:
            if as_json:
                print_json(seen)
            else:
                if seen.missed:
                    click.echo(f"... {seen.missed:,} not shown; narrow with --role or --id")
                what = f"{seen.type} {seen.kind} {seen.method}".rstrip()
                _echo(
                    f"{_clock(seen.time)[11:]} {seen.source} -> {seen.target}  {what}  "
                    f"id={seen.correlation_id} hops={seen.hops} "
                    f"attempt={seen.attempt}  {seen.payload_bytes:,} B {seen.preview}"
                )
            if (shown := shown + 1) == count:
                return


@click.command()
@click.argument("member")
@json_option
@connected
async def inspect(fleet: Fleet, member: str, as_json: bool) -> None:
    """Show a member's work in hand, with the age and the stack of each piece."""
    found = await inspection.inspect(fleet.view, fleet.command, member)
    if as_json:
        print_json(found)
        return
    click.echo(f"{member}: {found.running} running, {found.queued} queued")
    for work in found.work:
        facts = [
            "queued" if work.age_seconds is None else f"running for {work.age_seconds:,.1f} s",
            work.seconds_left is not None and f"{work.seconds_left:,.0f} s left",
            f"attempt {work.attempt}",
            f"from {work.sender}",
            work.awaits and f"waits for {', '.join(work.awaits)}",
            work.cancelled and "cancelled",
            work.correlation_id == found.blocked_by and "has the event loop",
        ]
        click.echo()
        _echo(f"{work.method} {work.correlation_id}: {', '.join(str(f) for f in facts if f)}")
        for line in work.stack:
            _echo(f"    {line}")
    if unshown := found.running + found.queued - len(found.work):
        click.echo(f"\n... and {unshown:,} more")
    if not found.blocked_by and "run_until_complete" not in found.loop_stack[-1]:  # else it is idle
        click.echo()
        _echo(f"The event loop is at {found.loop_stack[-1]}")


@click.command()
@click.option("--since", type=Duration(), help="Only the last 90s, 15m, 2h or 7d.")
@click.option("--kind", multiple=True, help="Only this kind, such as dead. May be repeated.")
@click.option("--follow", "-f", is_flag=True, help="Go on with new events as they happen.")
@json_option
@connected
async def events(
    fleet: Fleet, since: float | None, kind: tuple[str, ...], follow: bool, as_json: bool
) -> None:
    """Print the stored log of deaths, reassignments and failures, oldest first."""
    start, seen = 0.0 if since is None else time.time() - since, set()
    async for event in fleet.event_log.read(since=start, follow=follow):
        seen.add(event.kind)
        if kind and event.kind not in kind:
            continue
        if as_json:
            print_json(event)
        else:
            _echo(f"{_clock(event.time)}  {event.kind:<11} {event}")
    if not seen.intersection(kind or seen):
        others = f" There are other kinds: {', '.join(sorted(seen))}." if seen else ""
        click.echo(f"No such event is stored.{others}", err=True)


@click.command()
@url_option
@fleet_option
@click.option("--monitor", metavar="URL", help="The server's monitoring port, to check syncing.")
@json_option
@asynchronous
async def doctor(url: str | None, fleet: str | None, monitor: str | None, as_json: bool) -> None:
    """Check the server's version, JetStream, credentials and durability. Exits 1 on a failure."""
    findings = await examination.examine(url, fleet, monitor)
    if as_json:
        print_json(findings)
    else:
        rows = [(f.verdict, f.check, f"{f.found}\n{f.remedy}".strip()) for f in findings]
        print_table(["VERDICT", "CHECK", "FOUND"], rows)
    if any(finding.verdict == "failure" for finding in findings):
        raise SystemExit(1)


def _clock(moment: float) -> str:
    return datetime.fromtimestamp(moment).isoformat(" ", "milliseconds")


def _echo(line: str) -> None:
    """Print exactly one line, even if text from users or models in it has line breaks."""
    click.echo(line.replace("\n", "\\n"))
