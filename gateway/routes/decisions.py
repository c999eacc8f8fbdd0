"""Votes."""

from msgspec import Struct
from msgspec.structs import asdict

from covey import consensus
from covey.consensus import Decision
from covey.consensus.ballots import DEFAULT_TOPIC
from covey.consensus.driver import ROUND_TIMEOUT
from covey.consensus.records import Standing, count_decisions, page_decisions
from covey.consensus.tally import Rules
from covey.consensus.voters import VOTE
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.routes import Limit, Offset, Seconds, paged
from covey.gateway.routes.calls import check_handler

endpoints = Endpoints()


class Poll(Struct, forbid_unknown_fields=True):
    """`voters` are roles or members. With no `options`, any answer will do."""

    voters: str | list[str]
    question: str
    options: list[str] | None = None
    context: str = ""
    topic: str = DEFAULT_TOPIC
    threshold: float = Rules.threshold
    quorum: float = Rules.quorum
    rounds: int = Rules.rounds
    thrifty: bool = False
    timeout: Seconds = ROUND_TIMEOUT


class Truth(Struct, forbid_unknown_fields=True):
    truth: str


@endpoints.add("POST /v1/decisions")
async def decide(request: HttpRequest, body: Poll) -> Decision:
    """Hold a vote. Credibility is kept for each topic for ever, so only operators open topics."""
    for target in [body.voters] if isinstance(body.voters, str) else body.voters:
        check_handler(request.fleet, request.principal, target, VOTE)
    if body.topic != DEFAULT_TOPIC and not await consensus.standings(request.fleet, body.topic):
        request.principal.check_operates(f"The first vote on the topic {body.topic!r:.80}")
    return await consensus.decide(request.fleet, **asdict(body))


@endpoints.add("GET /v1/decisions", "operators")
async def list_decisions(
    request: HttpRequest, *, topic: str = "", text: str = "", cursor: Offset = 0, limit: Limit = 20
) -> list[Decision]:
    """The latest decisions whose id or question holds `text`. `Next-Cursor` leads to more."""
    page, before = await page_decisions(
        request.fleet, topic=topic, text=text, before=cursor, limit=limit
    )
    return paged(page, str(before or ""))


@endpoints.add("GET /v1/decision-count", "operators")
async def decision_count(request: HttpRequest, *, topic: str = "") -> int:
    """How many decisions are kept, on one topic or on all."""
    return await count_decisions(request.fleet, topic)


@endpoints.add("GET /v1/topics", "operators")
async def list_topics(request: HttpRequest) -> list[str]:
    """The topics on which credibility has been learned, least recently used first."""
    return await consensus.list_topics(request.fleet)


@endpoints.add("GET /v1/topics/{topic}/credibility", "operators")
async def topic_credibility(request: HttpRequest, topic: str) -> list[Standing]:
    """What has been learned of each voter on a topic, most credible first."""
    return await consensus.standings(request.fleet, topic)


@endpoints.add("GET /v1/decisions/{id}", "operators")
async def get_decision(request: HttpRequest, id: str) -> Decision:
    """One decision, round by round."""
    return await consensus.get_decision(request.fleet, id)


@endpoints.add("POST /v1/decisions/{id}/confirm", "operators")
async def confirm_decision(request: HttpRequest, id: str, body: Truth) -> Decision:
    """Report the true answer, from which voters' credibility is learned."""
    return await consensus.confirm(request.fleet, id, body.truth)
