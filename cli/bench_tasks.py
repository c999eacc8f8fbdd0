"""`covey bench tasks`."""

from typing import Any

import click
from msgspec.structs import astuple

from covey.bench.calls.failover import PATIENCE
from covey.bench.harness import environment
from covey.bench.tasks import strain, throughput
from covey.cli.bench_calls import print_failovers, rounds_option, seconds_option
from covey.cli.common import asynchronous, json_option, print_json, print_table

PARTS = ("backlog", "delayed", "failover", "throughput")


@click.command()
@click.argument("parts", type=click.Choice(PARTS), nargs=-1)
@rounds_option
@seconds_option
@click.option(
    "--tasks",
    "size",
    type=click.IntRange(10),
    default=1_000_000,
    show_default=True,
    help="The backlog. A tenth as many are delayed.",
)
@json_option
@asynchronous
async def tasks(
    parts: tuple[str, ...], rounds: int, seconds: float, size: int, as_json: bool
) -> None:
    """Time durable tasks beside Taskiq, and under a backlog of --tasks. By default, every part."""
    parts, found = parts or PARTS, dict[str, Any]()
    if "backlog" in parts:  # This runs first, before the other parts add to the memory in use.
        found["backlog"] = await strain.backlogs([size // 10, size])
    if "delayed" in parts:
        found["delayed"] = await strain.delays(size // 10, seconds)
    if "failover" in parts:
        found["failover"] = await strain.failovers(rounds)
    if "throughput" in parts:
        if throughput.ON_REDIS not in throughput.peers():
            click.echo(
                "Not every set-up of Taskiq can run. For both: pip install taskiq-nats "
                "taskiq-redis, and put redis-server on PATH.",
                err=True,
            )
        found["throughput"] = [
            result
            for synced in (True, False)
            for result in await throughput.measure(synced=synced, rounds=rounds, seconds=seconds)
        ]
    if as_json:
        print_json({"environment": environment(), **found})
    else:
        _print(found)


def _print(found: dict[str, Any]) -> None:
    if backlog := found.get("backlog"):
        print_table(
            ["BACKLOG", "SUBMITTED/S", "DRAINED/S", "CLIENT MB", "AGENT MB"],
            [[f"{n:,.0f}" for n in astuple(result)] for result in backlog],
        )
    if delayed := found.get("delayed"):
        click.echo(
            f"\nOne task takes {delayed.alone * 1000:.1f} ms, and "
            f"{delayed.beside_delayed * 1000:.1f} ms beside {delayed.delayed:,} delayed ones.\n"
        )
    if failovers := found.get("failover"):
        print_failovers(failovers, PATIENCE)
    if results := found.get("throughput"):
        print_table(
            ["", "SERVER SYNCS", "TASKS/S", *(f"X {peer}" for peer in throughput.peers())],
            [
                (
                    r.name,
                    "yes" if r.synced else "no",
                    f"{r.rate:,.0f}",
                    *(f"{x:.1f}" for x in r.ratios.values()),
                )
                for r in results
            ],
        )
