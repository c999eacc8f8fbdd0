"""`covey decisions`."""

import click

from covey import consensus
from covey.cli.common import (
    connected,
    json_option,
    local_time,
    number_option,
    print_json,
    print_table,
)
from covey.consensus.ballots import DEFAULT_TOPIC
from covey.consensus.explanation import brief
from covey.runtime import Fleet


@click.group()
def decisions() -> None:
    """Review votes, and report their true answers."""


@decisions.command("list")
@click.option("--topic", help="Only this topic's.")
@number_option("--limit", 20, "The most to list.")
@json_option
@connected
async def list_(fleet: Fleet, topic: str | None, limit: int, as_json: bool) -> None:
    """List the latest decisions."""
    found = await consensus.list_decisions(fleet, topic=topic, limit=limit)
    if as_json:
        print_json(found)
        return
    print_table(
        ["ID", "TIME", "TOPIC", "QUESTION", "ANSWER", "SUPPORT", "ROUNDS", "TRUTH"],
        [
            (
                decision.id,
                local_time(decision.time, "%Y-%m-%d %H:%M"),
                decision.question.topic,
                brief(decision.question.text, 50),
                brief(decision.answer or f"({decision.outcome})", 30),
                f"{decision.support:.0%}",
                len(decision.rounds),
                brief(decision.truth or "", 30),
            )
            for decision in found
        ],
    )


@decisions.command()
@click.argument("id")
@json_option
@connected
async def show(fleet: Fleet, id: str, as_json: bool) -> None:
    """Explain a decision: who voted how, and who changed their mind and why."""
    decision = await consensus.get_decision(fleet, id)
    if as_json:
        print_json(decision)
        return
    click.echo(consensus.explain(decision))


@decisions.command(context_settings={"ignore_unknown_options": True})  # so that -1 is an answer
@click.argument("id")
@click.argument("answer")
@json_option
@connected
async def confirm(fleet: Fleet, id: str, answer: str, as_json: bool) -> None:
    """Report the true ANSWER, from which the voters' credibility is learned."""
    decision = await consensus.confirm(fleet, id, answer)
    if as_json:
        print_json(decision)
        return
    first = decision.rounds[0].choices
    right = [voter for voter, choice in first.items() if choice == decision.truth]
    click.echo(f"Confirmed. Right at first: {', '.join(right) or 'nobody'}.")


@decisions.command()
@click.option(
    "--topic", default=DEFAULT_TOPIC, show_default=True, help="Credibility is kept for each topic."
)
@json_option
@connected
async def credibility(fleet: Fleet, topic: str, as_json: bool) -> None:
    """Show what has been learned of each voter."""
    rows = await consensus.standings(fleet, topic)
    if as_json:
        print_json(rows)
        return
    print_table(
        ["VOTER", "WEIGHT", "ACCURACY", "EVIDENCE"],
        [(r.voter, f"{r.weight:.0%}", f"{r.accuracy:.0%}", f"{r.evidence:.1f}") for r in rows],
    )


@decisions.command()
@json_option
@connected
async def topics(fleet: Fleet, as_json: bool) -> None:
    """List the topics, least recently used first."""
    found = await consensus.list_topics(fleet)
    if as_json:
        print_json(found)
        return
    for topic in found:
        click.echo(brief(topic))


@decisions.command()
@click.argument("topics", nargs=-1, required=True)
@connected
async def forget(fleet: Fleet, topics: tuple[str, ...]) -> None:
    """Erase what was learned of the voters on TOPICS. Decisions are kept."""
    for topic in topics:
        await consensus.forget_topic(fleet, topic)
        click.echo(f"Forgot {brief(topic)}.")
