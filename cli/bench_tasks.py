"""`covey bench tasks`."""

import click

from covey.bench.tasks import strain, throughput
from covey.cli.benchmarking import Parts, Tables, benchmark, rounds_option, seconds_option
from covey.cli.common import number_option

# The backlog comes first, before the other parts add to this process's memory.
PARTS = ("backlog", "delayed", "tenants", "failover", "throughput")


@click.command()
@click.argument("parts", type=click.Choice(PARTS), nargs=-1)
@rounds_option()
@seconds_option()
@number_option(
    "--tasks",
    1_000_000,
    "The backlog. A tenth as many are delayed, and a fifth as many are one tenant's.",
    least=10,
)
@benchmark("taskiq")
async def tasks(parts: tuple[str, ...], rounds: int, seconds: float, tasks: int) -> Tables:
    """Time durable tasks beside Taskiq, and under a backlog of --tasks. By default, every part."""
    chosen = [part for part in PARTS if part in parts or not parts]
    if "throughput" in chosen and throughput.ON_REDIS not in throughput.peers():
        click.echo(
            "Not every set-up of Taskiq can run. For both: pip install taskiq-nats "
            "taskiq-redis, and put redis-server on PATH.",
            err=True,
        )
    measures: Parts = {
        "backlog": lambda: strain.backlogs([tasks // 10, tasks]),
        "delayed": lambda: strain.delays(tasks // 10, seconds),
        "tenants": lambda: strain.tenants(tasks // 5, seconds),
        "failover": lambda: strain.failovers(rounds),
        "throughput": lambda: throughput.measure(rounds=rounds, seconds=seconds),
    }
    for part in chosen:
        yield part, await measures[part]()
