"""The benchmarks of calls: `covey bench rpc`, `peers`, `interfaces`, `failover` and so on."""

import click

from covey.bench.calls import failover as failovers
from covey.bench.calls import footprint as footprints
from covey.bench.calls import metering
from covey.bench.calls import rpc as echoes
from covey.bench.calls.cold_start import AgentKind, cold_start
from covey.bench.calls.contenders import BARE, PEERS, installed
from covey.bench.harness import environment
from covey.cli.common import asynchronous, json_option, number_option, print_json, print_table
from covey.protocol.extras import needs

rounds_option = number_option("--rounds", 5, "Samples of each.")
seconds_option = number_option("--seconds", 1.0, "Of each sample.", least=0.01)


@click.command()
@rounds_option
@seconds_option
@json_option
@asynchronous
async def rpc(rounds: int, seconds: float, as_json: bool) -> None:
    """Time typed calls, directly and through a hub, beside bare nats-py."""
    results = await echoes.measure([BARE], rounds=rounds, seconds=seconds)
    if as_json:
        print_json({"environment": environment(), "echo": results})
    else:
        _print_echoes(results)


@click.command()
@rounds_option
@seconds_option
@json_option
@asynchronous
async def metrics(rounds: int, seconds: float, as_json: bool) -> None:
    """Time calls that are counted and scraped, beside the same calls with neither."""
    costs = await metering.measure(rounds=rounds, seconds=seconds)
    if as_json:
        print_json({"environment": environment(), "metrics": costs})
    else:
        print_table(
            ["IN FLIGHT", "REQUESTS/S", "VS UNCOUNTED"],
            [
                (c.in_flight, f"{c.requests_per_second:,.0f}", f"{c.versus_uncounted:.3f}")
                for c in costs
            ],
        )


@click.command()
@rounds_option
@seconds_option
@click.option("--patience", default=35.0, show_default=True, help="Seconds to wait for a failover.")
@json_option
@asynchronous
async def peers(rounds: int, seconds: float, patience: float, as_json: bool) -> None:
    """Time calls and failover beside each peer that is installed."""
    present = installed()
    if absent := [name for name in PEERS if name not in present]:
        click.echo(
            f"Not installed, so not run: {', '.join(absent)}. For all of them: "
            "pip install 'faststream[nats]' 'autogen-ext[grpc]' taskiq-nats temporalio, "
            "and put Temporal's `temporal` command on PATH.",
            err=True,
        )
    results = await echoes.measure(present, rounds=rounds, seconds=seconds)
    recoveries = await failovers.of_peers(present, patience)
    if as_json:
        print_json({"environment": environment(), "echo": results, "failover": recoveries})
    else:
        _print_echoes(results)
        print_failovers(recoveries, patience)


@click.command()
@rounds_option
@seconds_option
@click.option("--only", default="", help="Run the cases whose name contains this.")
@json_option
@asynchronous
async def interfaces(rounds: int, seconds: float, only: str, as_json: bool) -> None:
    """Time each interface beside the same thing written by hand. Needs the bench extra."""
    with needs("bench"):
        from covey.bench.calls.interfaces import measure

    results = await measure(rounds=rounds, seconds=seconds, only=only)
    if as_json:
        print_json({"environment": environment(), "interfaces": results})
        return
    print_table(
        ["", "COVEY /s", "BY HAND /s", "RATIO"],
        [
            (r.name, f"{r.covey_per_second:,.0f}", f"{r.by_hand_per_second:,.0f}", f"{r.ratio:.2f}")
            for r in results
        ],
    )


@click.command()
@number_option("--rounds", 3, "Samples of each.")
@json_option
@asynchronous
async def failover(rounds: int, as_json: bool) -> None:
    """Time how soon work restarts after its agent, hub, relay or launcher is lost."""
    results = await failovers.of_covey(rounds)
    if as_json:
        print_json({"environment": environment(), "failover": results})
    else:
        print_failovers(results, failovers.PATIENCE)


@click.command()
@click.option(
    "--agents",
    type=click.IntRange(1),
    multiple=True,
    default=(10, 100),
    show_default=True,
    help="A fleet's size. May be repeated.",
)
@number_option("--seconds", 15.0, "Of each sample.", least=0.01)
@json_option
@asynchronous
async def footprint(agents: tuple[int, ...], seconds: float, as_json: bool) -> None:
    """Measure the CPU and memory of idle fleets, and count false deaths."""
    results = [await footprints.idle(count, seconds) for count in agents]
    if as_json:
        print_json({"environment": environment(), "idle": results})
        return
    print_table(
        ["AGENTS", "START s", "% OF A CORE", "% EACH", "MB EACH", "FALSE DEATHS"],
        [
            (
                r.agents,
                f"{r.start_seconds:.1f}",
                f"{r.core_percent:.1f}",
                f"{r.core_percent_per_agent:.3f}",
                f"{r.agent_mb:.1f}",
                r.false_deaths,
            )
            for r in results
        ],
    )


def _print_echoes(results: list[echoes.RpcResult]) -> None:
    print_table(
        ["", "REQUESTS/s", "IN FLIGHT", "x BARE", "p50 ms", "x BARE", "IDLE MB", "START s"],
        [
            (
                r.name,
                f"{r.requests_per_second:,.0f}",
                r.in_flight,
                f"{r.throughput_vs_bare:.2f}",
                f"{r.p50_ms:.3f}",
                f"{r.p50_vs_bare:.2f}",
                f"{r.idle_worker_mb:.0f}",
                f"{r.start_seconds:.2f}",
            )
            for r in results
        ],
    )


def print_failovers(results: list[failovers.FailoverResult], patience: float) -> None:
    def show(seconds: float | None) -> str:
        return f"not in {patience:g}" if seconds is None else f"{seconds:.3f}"

    print_table(
        ["", "FAULT", "SECONDS UNTIL THE WORK RESTARTS"],
        [(r.name, r.fault, ", ".join(map(show, r.seconds))) for r in results],
    )


@click.command()
@number_option("--plain", 100, "Plain agents in one fleet.", least=0, most=1000)
@number_option("--models", 20, "Model agents in another.", least=0, most=1000)
@number_option("--rounds", 3, "Starts of each fleet.")
@json_option
@asynchronous
async def start(plain: int, models: int, rounds: int, as_json: bool) -> None:
    """Measure how soon after `covey up` every agent has answered, and the memory of each."""
    fleets: dict[AgentKind, int] = {"plain": plain, "model": models}
    results = [await cold_start(kind, count, rounds) for kind, count in fleets.items() if count]
    if as_json:
        print_json({"environment": environment(), "starts": results})
        return
    print_table(
        ["AGENTS", "START s", "BARE START s", "TIMES BARE", "CPU s", "MB EACH"],
        [
            (
                f"{r.agents} {r.kind}",
                f"{r.seconds:.2f}",
                f"{r.bare_seconds:.2f}",
                f"{r.seconds / r.bare_seconds:.1f}",
                f"{r.cpu_seconds:.1f}",
                f"{r.mb_each:.1f}",
            )
            for r in results
        ],
    )
