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
    """Register the handler that takes a Question and returns a Vote, or just a choice.

    In later rounds the agent weighs its neighbours' reasons with `scorer` (by default, it checks
    their quotations), unless it has its own `revise`: a handler from a Review to a Vote.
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
