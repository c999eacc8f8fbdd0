"""`covey bench supervisor`, `covey bench conversation` and `covey bench planner`."""

import click

from covey.bench import agents
from covey.bench.harness import environment
from covey.cli.common import asynchronous, json_option, number_option, print_json, print_table

rounds_option = number_option("--rounds", 30, "Samples of each.")


def _print(timings: list[agents.Timing], as_json: bool) -> None:
    if as_json:
        print_json({"environment": environment(), "timings": timings})
    else:
        rows = [(t.case, f"{t.median_ms:.1f}", f"{t.p90_ms:.1f}", t.note) for t in timings]
        print_table(["ms", "median", "p90", ""], rows)


@click.command()
@rounds_option
@json_option
@asynchronous
async def supervisor(rounds: int, as_json: bool) -> None:
    """Time hand-offs and requests, with an instant, simulated model. Needs the llm extra."""
    _print(await agents.overheads(rounds), as_json)


@click.command()
@number_option("--turns", 510, "Questions on one thread.")
@json_option
@asynchronous
async def conversation(turns: int, as_json: bool) -> None:
    """Time a long conversation beside bare pydantic-ai, with an instant, simulated model."""
    from covey.bench.conversation import conversation

    _print(await conversation(turns), as_json)


@click.command()
@number_option("--tools", 1000, "Tools in each graph.")
@rounds_option
@json_option
@asynchronous
async def planner(tools: int, rounds: int, as_json: bool) -> None:
    """Time planning on random graphs of tools."""
    _print(await agents.planning(tools, rounds), as_json)
