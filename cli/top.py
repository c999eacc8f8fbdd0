"""A live view of a fleet in the terminal."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import datetime

import click
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from covey.cli import schedules, terminal
from covey.cli.common import connected, json_option, number_option, print_json, printable
from covey.runtime import Fleet, FleetEvent
from covey.runtime.durable.status import QueueStatus
from covey.runtime.membership.demand import RoleDemand
from covey.runtime.observing.snapshot import EdgeStats, MemberStats, Snapshot, Snapshots

_EVENTS, _EDGES = 8, 5
_FIRST_RATES_AFTER = 0.5
_MEMBER_COLUMNS = "MEMBER STATE RUN QUEUE OLDEST DONE/S ERR/S MEAN RELAY/S LAG CPU RAM"
_QUEUE_COLUMNS = "QUEUE WORKERS QUEUED OLDEST RUNNING DELAYED WAITING DEAD TENANTS LOADED"
_STYLES = {
    "none": "red",
    "dead": "red",
    "silent": "red",
    "starting": "yellow",
    "draining": "yellow",
}


@click.command()
@number_option("--interval", 1.0, "Seconds between views.", least=0.1, most=3600)
@click.option("--once", is_flag=True, help="Print one view and exit, as when output is piped.")
@json_option
@connected
async def top(fleet: Fleet, interval: float, once: bool, as_json: bool) -> None:
    """Watch members, rates, queues and recent events, until Ctrl-C."""
    snapshots, console = Snapshots(fleet), terminal.console()
    recent = deque[FleetEvent](maxlen=_EVENTS)

    async def follow() -> None:
        after = max(await fleet.event_log.latest() - _EVENTS, 0)
        async for event in fleet.events(after=after, follow=True):
            recent.append(event)

    fleet.services.spawn(follow())
    await snapshots.take()
    await asyncio.sleep(_FIRST_RATES_AFTER)
    if as_json:
        print_json(await snapshots.take())
    elif once or not console.is_terminal:
        console.width = console.width if console.is_terminal else 200
        console.print(_draw(await snapshots.take(), recent))
    else:
        with (
            contextlib.suppress(asyncio.CancelledError),
            Live(console=console, screen=True, auto_refresh=False) as live,
        ):
            while True:
                live.update(_draw(await snapshots.take(), recent, console.height), refresh=True)
                await asyncio.sleep(interval)


def _draw(now: Snapshot, events: Sequence[FleetEvent], height: int = 1_000_000) -> RenderableType:
    """What needs attention comes first in each table, in case not all of it fits."""
    members = sorted(now.members, key=lambda member: _state(member) == "ready")
    queues = sorted(now.queues, key=lambda queue: (-queue.oldest_age, -queue.failed))
    ticking = sorted(now.schedules, key=lambda each: (not each.error, each.paused, each.next or 0))
    edges = sorted(now.edges, key=lambda edge: -edge.envelopes.per_second)[:_EDGES]
    sections: dict[str, list[Sequence[str]]] = {
        _QUEUE_COLUMNS: [_queue_row(queue) for queue in queues],
        "AUTOSCALED REPLICAS MIN MAX DEMAND": [_scaling_row(now, each) for each in now.scaling],
        schedules.COLUMNS: [schedules.row(schedule) for schedule in ticking],
        "EDGE ENVELOPES/S BYTES/S": [_edge_row(edge) for edge in edges if edge.bytes.per_second],
        "TIME EVENT": [(f"{datetime.fromtimestamp(e.time):%X}", str(e)) for e in reversed(events)],
    }
    below = [_table(header, rows[: height // 8]) for header, rows in sections.items() if rows]
    room = max(height - 4 - sum(table.row_count + 2 for table in below), 3)
    parts = [_title(now), "", _table(_MEMBER_COLUMNS, map(_member_row, members[:room]))]
    if len(members) > room:
        parts.append(f"... and {len(members) - room} more")
    return Group(*parts, *(part for table in below for part in ("", table)))


def _title(now: Snapshot) -> RenderableType:
    ready = sum(_state(member) == "ready" for member in now.members)
    facts = [now.topology, f"{ready} of {len(now.members)} ready", now.hub and f"hub {now.hub}"]
    facts.append("" if now.connected else "BUS UNREACHABLE")
    return Text(f"{now.fleet}: {', '.join(filter(None, facts))}", "bold")


def _state(member: MemberStats) -> str:
    return "silent" if member.state == "ready" and not member.activity else member.state


def _member_row(member: MemberStats) -> Sequence[str]:
    if (a := member.activity) is None:
        return member.id, _state(member)
    handled = a.handled.per_second
    return (
        member.id,
        member.state,
        f"{a.running}/{a.slots}",
        f"{a.queued:,}",
        _seconds(a.running_age_seconds),
        f"{handled:,.0f}",
        f"{a.errors.per_second:,.0f}",
        _seconds(a.handler_seconds.per_second / handled if handled else 0),
        f"{a.relayed.per_second:,.0f}",
        _seconds(a.loop_lag_seconds),
        f"{a.cpu_seconds.per_second:.0%}",
        f"{a.memory_bytes / 1e6:,.0f}MB",
    )


def _scaling_row(now: Snapshot, scaled: RoleDemand) -> Sequence[str]:
    replicas = sum(m.role == scaled.role and m.state != "dead" for m in now.members)
    counts = (replicas, scaled.min, scaled.max, math.ceil(scaled.demand))
    return scaled.role, *(f"{count:,}" for count in counts)


def _edge_row(edge: EdgeStats) -> Sequence[str]:
    envelopes, size = edge.envelopes.per_second, int(edge.bytes.per_second)
    return f"{edge.source} -> {edge.target}", f"{envelopes:,.0f}", decimal(size)


def _queue_row(queue: QueueStatus) -> Sequence[str]:
    return (
        f"{queue.role}.{queue.method}",
        "paused" if queue.paused else str(queue.workers or "none"),
        f"{queue.queued:,}",
        _seconds(queue.oldest_age),
        *(
            f"{count:,}"
            for count in (queue.running, queue.delayed, queue.waiting, queue.failed, queue.tenants)
        ),
        f"{queue.loaded:,}",
    )


def _seconds(seconds: float) -> str:
    if not seconds:
        return "-"
    return f"{seconds * 1000:.1f}ms" if seconds < 0.1 else f"{seconds:,.1f}s"


def _table(header: str, rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for index, name in enumerate(header.split()):
        table.add_column(name, no_wrap=not index)  # so that names are the last to be cut
    for row in rows:
        cells = (
            Text(printable(cell).replace("\n", " "), no_wrap=True, overflow="ellipsis")
            for cell in row
        )
        table.add_row(*cells, style=_STYLES.get(row[1]))
    return table
