"""`covey bench rpc`, `peers`, `interfaces`, `failover`, `footprint` and `start`."""

import click

from covey.bench.calls import failover as failovers
from covey.bench.calls import rpc as echoes
from covey.bench.calls.cold_start import AgentKind, cold_start
from covey.bench.calls.contenders import BARE, PEERS, installed
from covey.bench.calls.cut_off import across_links
from covey.bench.calls.footprint import idle
from covey.cli.benchmarking import Tables, benchmark, rounds_option, seconds_option
from covey.cli.common import number_option
from covey.protocol.extras import needs


@click.command()
@rounds_option()
@seconds_option()
@benchmark()
async def rpc(rounds: int, seconds: float) -> Tables:
    """Time typed calls, directly and through a hub, beside bare nats-py."""
    yield "echo", await echoes.measure([BARE], rounds=rounds, seconds=seconds)


@click.command()
@rounds_option()
@seconds_option()
@number_option("--patience", 35.0, "Seconds to wait for a failover.", least=0)
@benchmark("faststream", "autogen-ext", "taskiq", "temporalio")
async def peers(rounds: int, seconds: float, patience: float) -> Tables:
    """Time calls and failover beside each peer that is installed."""
    present = installed()
    if absent := [name for name in PEERS if name not in present]:
        click.echo(
            f"Not installed, so not run: {', '.join(absent)}. For all of them: "
            "pip install 'faststream[nats]' 'autogen-ext[grpc]' taskiq-nats temporalio, "
            "and put Temporal's `temporal` command on PATH.",
            err=True,
        )
    yield "echo", await echoes.measure(present, rounds=rounds, seconds=seconds)
    yield "failover", await failovers.of_peers(present, patience)


@click.command()
@rounds_option()
@seconds_option()
@click.option("--only", default="", help="Run the cases whose name contains this.")
@benchmark()
async def interfaces(rounds: int, seconds: float, only: str) -> Tables:
    """Time each interface beside the same thing written by hand. Needs the bench extra."""
    with needs("bench"):
        from covey.bench.calls.interfaces import measure

    yield "interfaces", await measure(rounds=rounds, seconds=seconds, only=only)


@click.command()
@rounds_option(3)
@click.option(
    "--cut-off",
    is_flag=True,
    help="Instead, cut an agent off across links with delay and loss. Needs Linux.",
)
@benchmark()
async def failover(rounds: int, cut_off: bool) -> Tables:
    """Time how soon work restarts after its agent, hub, relay or launcher is lost."""
    if cut_off:
        yield "cut off", await across_links(rounds)
    else:
        yield "failover", await failovers.of_covey(rounds)


@click.command()
@click.option(
    "--agents",
    type=click.IntRange(1),
    multiple=True,
    default=(10, 100),
    show_default=True,
    help="A fleet's size. May be repeated.",
)
@seconds_option(15.0)
@benchmark()
async def footprint(agents: tuple[int, ...], seconds: float) -> Tables:
    """Measure the CPU and memory of idle fleets, and count false deaths."""
    yield "idle", [await idle(count, seconds) for count in agents]


@click.command()
@number_option("--plain", 100, "Plain agents in one fleet.", least=0, most=1000)
@number_option("--models", 20, "Model agents in another.", least=0, most=1000)
@rounds_option(3)
@benchmark()
async def start(plain: int, models: int, rounds: int) -> Tables:
    """Measure how soon after `covey up` every agent has answered, and the memory of each."""
    fleets: dict[AgentKind, int] = {"plain": plain, "model": models}
    yield "starts", [await cold_start(kind, size, rounds) for kind, size in fleets.items() if size]
