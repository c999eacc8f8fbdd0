"""`covey bench gateway`."""

import click

from covey.bench.gateway.measure import measure
from covey.bench.harness import environment
from covey.cli.common import asynchronous, json_option, print_json, print_table


@click.command()
@click.option(
    "--rounds", type=click.IntRange(1, 100), default=7, show_default=True, help="Samples of each."
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.01, 60),
    default=0.5,
    show_default=True,
    help="Of each sample.",
)
@click.option(
    "--streams",
    type=click.IntRange(1, 4000),
    default=1000,
    show_default=True,
    help="Streams to hold open.",
)
@json_option
@asynchronous
async def gateway(rounds: int, seconds: float, streams: int, as_json: bool) -> None:
    """Time calls beside an empty route, and tokens among open streams. Needs the gateway extra."""
    figures = await measure(rounds=rounds, seconds=seconds, streams=streams)
    if as_json:
        print_json({"environment": environment("starlette", "uvicorn"), "figures": figures})
    else:
        print_table(["", "covey"], [(f.name, f"{f.value:,.1f} {f.unit}") for f in figures])
