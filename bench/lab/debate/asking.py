"""Getting one reply from one voter, and never paying for the same one twice."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from msgspec import Struct

from covey.agents.chat.client import CONSULT
from covey.agents.chat.protocol import Ask, Reply, Sampling
from covey.bench.lab.debate.agent import SCRIPT, ScriptCue
from covey.bench.lab.debate.prompts import read_answer
from covey.bench.lab.debate.questions import Exercise, normalise
from covey.bench.lab.debate.study import Study
from covey.bench.lab.journal import RunJournal, digest
from covey.consensus import Review, SpoiledBallot
from covey.consensus.ballots import Answers, usage_in
from covey.consensus.voters import REVISE, VOTE
from covey.protocol import CoveyError
from covey.protocol.usage import Usage
from covey.runtime import Fleet

_CHARACTERS_A_TOKEN = 4
USUAL_REPLY = 150


class Request(Struct, frozen=True):
    """Equal requests get the same reply, so conditions share their first round."""

    member: str
    problem: Exercise
    review: Review | None = None
    misleading: bool = False
    sample: int = 0


class Said(Struct, frozen=True):
    """A voter's reply. It has no `choice` if the voter abstained or could not be understood."""

    choice: str | None
    text: str = ""
    usage: Usage = Usage()
    seconds: float = 0.0
    prompt: str = ""
    confidence: float | None = None


class Asker(ABC):
    def __init__(self, study: Study, journal: RunJournal) -> None:
        self._study, self._journal, self._voters = study, journal, study.voters()
        self.spent = Usage()  # by this process, apart from what the journal already had

    async def ask(self, request: Request) -> Said:
        key = digest(self._study.seed, request)
        if said := self._journal.get(key, Said):
            return said
        voter = self._voters[int(request.member.rpartition("-")[2]) % len(self._voters)]
        prompts, problem = self._study.prompts, request.problem
        if not request.misleading:
            prompt = prompts.honest(problem, request.review)
        elif "model" in voter:
            prompt = prompts.misleading(problem)
        else:
            return Said(problem.wrong, f"I am certain that it is {problem.wrong}.")
        said = await self._reply(voter, request, prompt, seed=int(key[:7], 16))
        self._journal.put(key, said, sync="scripted" not in voter)
        self.spent += said.usage
        return said

    async def ask_all(self, requests: Sequence[Request]) -> list[Said]:
        """If one fails, the others still finish, since they are being paid for."""
        replies = await asyncio.gather(*map(self.ask, requests), return_exceptions=True)
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        return [reply for reply in replies if isinstance(reply, Said)]

    @abstractmethod
    async def _reply(self, voter: dict[str, Any], request: Request, prompt: str, seed: int) -> Said:
        """Have the voter answer."""


class FleetAsker(Asker):
    def __init__(self, study: Study, journal: RunJournal, fleet: Fleet) -> None:
        super().__init__(study, journal)
        self._fleet = fleet

    async def _reply(self, voter: dict[str, Any], request: Request, prompt: str, seed: int) -> Said:
        problem, review, began = request.problem, request.review, perf_counter()
        if "model" in voter:
            ask = Ask(prompt, settings=Sampling(seed=seed))
            reply = await self._call(request, CONSULT, ask, Reply)
            choice = read_answer(reply.text, problem)
            choice = problem.wrong if request.misleading else choice
            usage = sum(reply.usage.values(), Usage())
            return Said(choice, reply.text, usage, perf_counter() - began, prompt)
        if "scripted" in voter:
            vote = await self._call(request, SCRIPT, ScriptCue(problem, review, seed))
            usage = Usage(1, _tokens(prompt), _tokens(vote["reason"]))
            return Said(vote["choice"], vote["reason"], usage, perf_counter() - began)
        if review and not self._fleet.view.members[request.member].offers(REVISE):
            return Said(review.own.choice, review.own.reason)
        vote = await self._call(request, REVISE if review else VOTE, review or problem.question)
        usage, took = usage_in(vote) or Usage(), perf_counter() - began
        try:
            ballot = Answers(problem.question.options, normalise).read(request.member, vote)
        except SpoiledBallot as error:
            return Said(None, str(error), usage, took)
        if not ballot:
            return Said(None, "", usage, took)
        return Said(ballot.choice, ballot.reason, usage, took, confidence=ballot.confidence)

    async def _call(self, request: Request, method: str, payload: Any, returns: Any = Any) -> Any:
        member, timeout = request.member, self._study.timeout
        try:
            return await self._fleet.call(member, method, payload, returns=returns, timeout=timeout)
        except CoveyError as error:
            # An outage is not a wrong answer, so it ends the run and is not scored.
            raise CoveyError(
                f"{member} failed on question {request.problem.id}: {error}\nEvery reply so far is "
                "kept. Run the same command again to resume."
            ) from error


class Rehearsal(Asker):
    """Stands in for the voters, to count what they would be asked."""

    async def _reply(self, voter: dict[str, Any], request: Request, prompt: str, seed: int) -> Said:
        length = voter.get("settings", {}).get("max_tokens", USUAL_REPLY)
        length = 5 if "scripted" in voter else min(length, USUAL_REPLY)
        cost = _price(voter, _tokens(prompt), length) if "model" in voter else None
        # Real replies differ, and so two conditions share a request only if they hear the same.
        text = f"{seed:08x}".ljust(length * _CHARACTERS_A_TOKEN, ".")
        return Said(request.problem.answer, text, Usage(1, _tokens(prompt), length, cost))


def _tokens(text: str) -> int:
    return -(-len(text) // _CHARACTERS_A_TOKEN)


def _price(voter: dict[str, Any], sent: int, received: int) -> float | None:
    from covey.agents.llm import options, pricing

    endpoint = options.read_options(voter, options.AgentOptions)
    return pricing.estimate(endpoint, sent, received)
