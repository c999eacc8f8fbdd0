"""`covey bench supervisor` and `covey bench conversation`."""

import click

from covey.cli.benchmarking import Tables, benchmark, rounds_option
from covey.cli.common import number_option
from covey.protocol.extras import needs


@click.command()
@rounds_option(30)
@benchmark("pydantic-ai-slim")
async def supervisor(rounds: int) -> Tables:
    """Time hand-offs and requests, with an instant, simulated model. Needs the llm extra."""
    with needs("llm"):
        from covey.bench.agents.handoffs import measure

    yield "timings", await measure(rounds)


@click.command()
@number_option("--turns", 510, "Questions on one thread.")
@benchmark("pydantic-ai-slim")
async def conversation(turns: int) -> Tables:
    """Time a long conversation beside bare pydantic-ai, with an instant, simulated model."""
    with needs("llm"):
        from covey.bench.agents.conversation import measure

    yield "timings", await measure(turns)
