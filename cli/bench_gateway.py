"""`covey bench gateway`."""

import click

from covey.bench.gateway.measure import measure
from covey.cli.benchmarking import Tables, benchmark, rounds_option, seconds_option
from covey.cli.common import number_option


@click.command()
@rounds_option(7)
@seconds_option(0.5)
@number_option("--streams", 1000, "Streams to hold open.", most=4000)
@benchmark("starlette", "uvicorn")
async def gateway(rounds: int, seconds: float, streams: int) -> Tables:
    """Time calls beside an empty route, and tokens among open streams. Needs the gateway extra."""
    yield "figures", await measure(rounds=rounds, seconds=seconds, streams=streams)
