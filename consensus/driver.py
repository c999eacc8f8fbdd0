"""Holding a vote on a fleet."""

import asyncio
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from covey.consensus import metrics, records
from covey.consensus.ballots import (
    DEFAULT_TOPIC,
    Answers,
    Normaliser,
    Question,
    SpoiledBallot,
    loosely,
)
from covey.consensus.decision import Decision
from covey.consensus.panel import Panel
from covey.consensus.rounds import Deliberation
from covey.consensus.tally import Rules
from covey.consensus.thrift import next_to_ask
from covey.consensus.voters import REVISE, VOTE
from covey.protocol import ConfigError, RemoteError, UnknownMethod
from covey.runtime import Fleet, MemberLost
from covey.runtime.core.bridge import either_way

ROUND_TIMEOUT = 120.0


@either_way
async def decide(
    fleet: Fleet,
    voters: str | Sequence[str],
    question: str,
    options: Iterable[str] | None = None,
    *,
    context: str = "",
    topic: str = DEFAULT_TOPIC,
    threshold: float = Rules.threshold,
    quorum: float = Rules.quorum,
    rounds: int = Rules.rounds,
    thrifty: bool = False,
    normalise: Normaliser = loosely,
    timeout: float = ROUND_TIMEOUT,
) -> Decision:
    """Put a question to voters, store the decision and learn from it.

    Args:
        fleet: An async or blocking fleet.
        voters: The roles or members that vote.
        question: The text of the question.
        options: The allowed answers. With none, any answer will do.
        context: Source text that reasons may quote. It is not stored.
        topic: The subject under which credibility is learned.
        threshold: The share of the weight cast that is a clear majority, and ends the vote.
        quorum: More than this share of the invited weight must vote.
        rounds: The most rounds to hold, the first included.
        thrifty: Whether to ask only as many voters as it takes to settle the vote.
        normalise: Maps answers to a canonical form.
        timeout: The seconds that a voter has for each answer.

    Returns:
        The decision. A tie and a lack of quorum are outcomes, not errors.

    Raises:
        ConfigError: An argument is not valid, or no voter has any weight.
        UnknownTarget: A name in `voters` is no role or member.
        UnknownMethod: A target has no `vote` handler.
        LimitExceeded: The question is too long, or there are too many topics.
        StorageFull: The fleet's budget for votes is used up.
    """
    asking = Question.checked(question, options, context, topic)
    answers = Answers(asking.options, normalise)
    rules = Rules(threshold=threshold, quorum=quorum, rounds=rounds)
    stated = invited(fleet, voters)
    await fleet.budgets.admit("votes", len(question))
    known = await records.credibility(fleet, topic)
    if not known.decisions:
        await records.check_room_for_topic(fleet)
    panel = Panel(known, stated, asking.options)
    vote = Deliberation(asking, panel, answers, rules)

    batch = next_to_ask(panel, (), {}, rules) if thrifty else list(stated)
    while batch:
        vote.cast(await _ask(fleet, VOTE, dict.fromkeys(batch, asking), timeout))
        batch = next_to_ask(panel, vote.asked, vote.choices, rules) if thrifty else []
    vote.close()
    while not vote.ending:
        vote.cast(await _ask(fleet, REVISE, _reviews(fleet, vote), timeout))
        vote.close()

    decision = vote.decision(id=secrets.token_hex(6), time=time.time())
    await records.keep(fleet, decision, vote.unaided_leaders)
    metrics.count_decision(fleet, decision)
    return decision


def invited(fleet: Fleet, voters: str | Sequence[str]) -> dict[str, float]:
    """The configured weight of each voter, the dead included: they count against the quorum."""
    targets = [voters] if isinstance(voters, str) else voters
    for target in targets:
        fleet.view.workers(target, VOTE)  # raises if the target is unknown or cannot vote
    weights = {m.id: m.weight for target in targets for m in fleet.members(target) if m.weight}
    if not weights:
        raise ConfigError(
            f"{voters!r} has no member with any weight. Start one, or give it weight."
        )
    resting = fleet.topology.resting(fleet.routes)
    return {voter: weight for voter, weight in weights.items() if voter not in resting} or weights


def _reviews(fleet: Fleet, vote: Deliberation) -> dict[str, Any]:
    members, reviews = fleet.view.members, vote.reviews(fleet.routes)
    # A voter with no rule for revising stands by its vote.
    return {voter: review for voter, review in reviews.items() if members[voter].offers(REVISE)}


async def _ask(
    fleet: Fleet, method: str, payloads: Mapping[str, Any], timeout: float
) -> dict[str, Any]:
    """Each voter's reply, or the error that stands in for it."""

    async def ask(voter: str) -> Any:
        member = fleet.view.members.get(voter)
        if member is None or member.state != "ready":
            return MemberLost(f"{voter} is {member.state if member else 'gone'}.")
        if not member.offers(method):  # This happens during a rolling restart.
            return UnknownMethod(voter, method, member.methods)
        # A call would wait for a lost member to be restarted; a gather gives up on it.
        gathered = await fleet.gather(voter, method, payloads[voter], timeout=timeout)
        error = gathered.missing.get(voter)
        if isinstance(error, RemoteError) and error.type_name == "InvalidPayload":
            return SpoiledBallot(error.message)  # such as NaN, which cannot even be sent
        return error or gathered.answers[voter]

    return dict(zip(payloads, await asyncio.gather(*map(ask, payloads)), strict=True))
