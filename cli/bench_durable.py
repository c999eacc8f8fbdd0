"""`covey bench durable`."""

from pathlib import Path

import click

from covey.bench.durable import actors as on_actors
from covey.bench.durable import restate_server, scale, versus
from covey.cli.benchmarking import Parts, Tables, benchmark, rounds_option, seconds_option
from covey.cli.common import number_option

PARTS = ("speed", "cluster", "adoption", "waiters", "paused", "failover", "timers", "actors")


@click.command()
@click.argument("parts", type=click.Choice(PARTS), nargs=-1)
@click.option(
    "--restate",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    help="The restate-server to compare with. It runs only where loopback is the only network.",
)
@rounds_option()
@seconds_option(3.0)
@number_option("--running", 10_000, "Runs to adopt after a kill.", most=99_999)
@number_option("--waiters", 10_000, "Runs that one client waits for.", most=99_999)
@number_option("--paused", 100_000, "Paused threads.")
@number_option("--actors", 1_000_000, "Idle actors, each with a timer.")
@number_option("--timers", 2000, "Timers whose lateness is measured, at 100 a second.")
@number_option("--idle", 30.0, "Seconds for which the idle fleet is watched.", least=0.01)
@benchmark(*restate_server.PACKAGES.values())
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
) -> Tables:
    """Time runs and actors beside Restate, on three servers, and at scale. By default, all."""
    measures: Parts = {
        "speed": lambda: versus.beside_restate(restate, rounds=rounds, seconds=seconds),
        "cluster": lambda: versus.three_servers_beside_one(rounds=rounds, seconds=seconds),
        "adoption": lambda: scale.adoption(running),
        "waiters": lambda: scale.waiters(waiters),
        "paused": lambda: scale.paused(paused, idle),
        "failover": lambda: on_actors.failover(rounds),
        "timers": lambda: on_actors.lateness(timers),
        "actors": lambda: on_actors.idle(actors, idle),
    }
    for part in parts or PARTS:
        yield part, await measures[part]()
