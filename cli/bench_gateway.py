"""`covey bench gateway`."""

import click

from covey.bench.gateway.measure import measure
from covey.bench.harness import environment
from covey.cli.common import asynchronous, json_option, number_option, print_json, print_table


@click.command()
@number_option("--rounds", 7, "Samples of each.", most=100)
@number_option("--seconds", 0.5, "Of each sample.", least=0.01, most=60)
@number_option("--streams", 1000, "Streams to hold open.", most=4000)
@json_option
@asynchronous
async def gateway(rounds: int, seconds: float, streams: int, as_json: bool) -> None:
    """Time calls beside an empty route, and tokens among open streams. Needs the gateway extra."""
    figures = await measure(rounds=rounds, seconds=seconds, streams=streams)
    if as_json:
        print_json({"environment": environment("starlette", "uvicorn"), "figures": figures})
    else:
        print_table(["", "covey"], [(f.name, f"{f.value:,.1f} {f.unit}") for f in figures])
