"""`covey bench durable`."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import click

from covey.bench.durable import actors as on_actors
from covey.bench.durable import restate_server, scale, versus
from covey.bench.harness import environment
from covey.cli.bench_calls import rounds_option
from covey.cli.common import asynchronous, json_option, number_option, print_json, print_table

PARTS = ("speed", "cluster", "adoption", "waiters", "paused", "failover", "timers", "actors")


@click.command()
@click.argument("parts", type=click.Choice(PARTS), nargs=-1)
@click.option(
    "--restate",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    help="The restate-server to compare with. It runs only where loopback is the only network.",
)
@rounds_option
@number_option("--seconds", 3.0, "Of each sample.", least=0.01)
@number_option("--running", 10_000, "Runs to adopt after a kill.", most=99_999)
@number_option("--waiters", 10_000, "Runs that one client waits for.", most=99_999)
@number_option("--paused", 100_000, "Paused threads.")
@number_option("--actors", 1_000_000, "Idle actors, each with a timer.")
@number_option("--timers", 2000, "Timers whose lateness is measured, at 100 a second.")
@number_option("--idle", 30.0, "Seconds for which the idle fleet is watched.", least=0.01)
@json_option
@asynchronous
async def durable(
    parts: tuple[str, ...],
    restate: Path | None,
    rounds: int,
    seconds: float,
    running: int,
    waiters: int,
    paused: int,
    actors: int,
    timers: int,
    idle: float,
    as_json: bool,
) -> None:
    """Time runs and actors beside Restate, on three servers, and at scale. By default, all."""
    measures: dict[str, Callable[[], Awaitable[list[Any]]]] = {
        "speed": lambda: versus.beside_restate(restate, rounds=rounds, seconds=seconds),
        "cluster": lambda: versus.three_servers_beside_one(rounds=rounds, seconds=seconds),
        "adoption": lambda: scale.adoption(running),
        "waiters": lambda: scale.waiters(waiters),
        "paused": lambda: scale.paused(paused, idle),
        "failover": lambda: on_actors.failover(rounds),
        "timers": lambda: on_actors.lateness(timers),
        "actors": lambda: on_actors.idle(actors, idle),
    }
    found: dict[str, Any] = {}
    for part in parts or PARTS:
        found[part] = await measures[part]()
        if not as_json:
            _print(part, found[part])
    if as_json:
        peers = restate_server.PACKAGES.values() if restate and "speed" in found else ()
        print_json({"environment": environment(*peers), **found})


def _print(part: str, results: list[Any]) -> None:
    if columns := {"speed": ("covey", "Restate"), "cluster": ("3 servers", "1 server")}.get(part):
        print_table(
            ["per second", "in flight", *columns, "ratio"],
            [
                (r.case, r.in_flight, f"{r.rate:,.0f}")
                + ((f"{r.baseline:,.0f}", f"{r.ratio:.2f}x") if r.baseline else ("not run", ""))
                for r in results
            ],
        )
    else:
        print_table([part, ""], [(r.name, f"{r.value:,.2f} {r.unit}") for r in results])
    click.echo()
