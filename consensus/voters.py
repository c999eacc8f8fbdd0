"""Making an agent a voter."""

from collections.abc import Callable
from typing import Any, TypeVar

from covey.consensus.ballots import Vote
from covey.consensus.reasons import CitedEvidence, Scorer, revise_by_reasons
from covey.consensus.rounds import Review
from covey.protocol import ConfigError
from covey.runtime import Agent

VOTE, REVISE = "vote", "revise"

F = TypeVar("F", bound=Callable[..., Any])


def voter(
    agent: Agent, *, scorer: Scorer | None = None, revise: Callable[..., Any] | None = None
) -> Callable[[F], F]:
    """Return a decorator that makes a function the agent's `vote` handler.

    The function takes a `Question`, and returns a `Vote` or just a choice.

    Args:
        agent: The agent that votes.
        scorer: Grades neighbours' reasons in later rounds. The default checks their quotations.
        revise: A handler from a `Review` to a `Vote`, in place of the rule that uses `scorer`.

    Raises:
        ConfigError: `agent` is not an agent, or both `scorer` and `revise` are given.
    """
    if not isinstance(agent, Agent):
        raise ConfigError("`voter` needs the agent that votes. Write @voter(agent).")
    if scorer and revise:
        raise ConfigError("A `revise` rule replaces the one that uses `scorer`. Give only one.")
    score = scorer or CitedEvidence()

    async def by_reasons(review: Review) -> Vote:
        return await revise_by_reasons(review, score)

    def register(function: F) -> F:
        agent.handler(revise or by_reasons, name=REVISE)
        return agent.handler(function, name=VOTE)

    return register
