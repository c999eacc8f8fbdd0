"""One debate on one question, and the baselines that it is measured against."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from covey.bench.lab.debate.asking import Asker, Request, Said
from covey.bench.lab.debate.questions import Exercise
from covey.bench.lab.debate.study import Condition, Study
from covey.consensus import Review
from covey.consensus.ballots import Ballot
from covey.protocol.usage import Usage
from covey.topologies import Routes

METHODS = {
    "debate": "debate",
    "single": "one agent",
    "majority": "independent majority",
    "sampled": "one agent, same tokens",
}
MOST_SAMPLES = 1000


class Verdict(Struct, frozen=True):
    """What one method answered and used. Its time is that of each round's slowest reply."""

    answer: str | None
    correct: bool
    tied: bool
    usage: Usage
    rounds: int
    messages: int
    seconds: float


class Statement(Struct, frozen=True):
    voter: str
    heard: list[str]
    said: Said


class Debate(Struct, frozen=True):
    condition: Condition
    problem: Exercise
    faulty: list[str]
    verdicts: dict[str, Verdict]  # by method
    transcript: list[list[Statement]]  # by round
    samples: list[str | None]


async def hold(
    study: Study,
    condition: Condition,
    routes: Routes,
    members: Sequence[str],
    problem: Exercise,
    asker: Asker,
    *,
    may_settle: bool = True,
) -> Debate:
    """Answers are counted by head, and nothing is learned from one question for the next."""
    seed = f"{study.seed} {problem.id}"
    faulty = condition.faulty_among(routes, members, seed)
    honest = [member for member in members if member not in faulty]
    first = dict(
        zip(honest, await asker.ask_all([Request(m, problem) for m in honest]), strict=True)
    )
    first |= await _faulty_replies(condition, faulty, problem, asker, seed)
    transcript = [[Statement(member, [], first[member]) for member in members]]
    ballots = _ballots(transcript[0])
    until_settled = condition.rounds == "settled"
    last = study.most_rounds if isinstance(condition.rounds, str) else condition.rounds
    earlier: dict[str, str] | None = None
    for number in range(2, last + 1):
        choices = {voter: ballot.choice for voter, ballot in ballots.items()}
        agreed = len(set(choices.values())) < 2 and all(voter in choices for voter in honest)
        if until_settled and may_settle and (agreed or choices == earlier):
            break
        earlier = choices
        speeches = await _later_round(number, routes, honest, ballots, problem, asker)
        transcript.append(speeches)
        ballots |= _ballots(speeches)

    def verdict(choices: Iterable[str | None], rounds: list[list[Statement]]) -> Verdict:
        answer, tied = plurality(choices, seed)
        speeches = [speech for held in rounds for speech in held]
        return Verdict(
            answer,
            answer == problem.answer,
            tied,
            sum((speech.said.usage for speech in speeches), Usage()),
            len(rounds),
            sum(len(speech.heard) for speech in speeches),
            sum(max((speech.said.seconds for speech in held), default=0) for held in rounds),
        )

    debate = verdict((ballot.choice for ballot in ballots.values()), transcript)
    calls = sum(speech.voter in honest for held in transcript for speech in held)
    drawn = await _sample(members[0], problem, asker, debate.usage.tokens, calls)
    samples = [speech.said.choice for speech in drawn]
    verdicts = {
        "debate": debate,
        "single": verdict(samples[:1], [drawn[:1]]),
        "majority": verdict((said.choice for said in first.values()), transcript[:1]),
        "sampled": verdict(samples, [drawn]),
    }
    return Debate(condition, problem, faulty, verdicts, transcript, samples)


def plurality(choices: Iterable[str | None], seed: str) -> tuple[str | None, bool]:
    """The commonest answer, and whether it tied. Every method draws the same lots in a tie."""
    counts = Counter(choice for choice in choices if choice is not None)
    leaders = [choice for choice, count in counts.items() if count == max(counts.values())]
    winner = max(leaders, key=lambda c: random.Random(f"{seed} {c}").random(), default=None)
    return winner, len(leaders) > 1


def _ballots(speeches: Iterable[Statement]) -> dict[str, Ballot]:
    return {
        s.voter: Ballot(s.voter, s.said.choice, s.voter, s.said.confidence, s.said.text)
        for s in speeches
        if s.said.choice is not None
    }


async def _later_round(
    number: int,
    routes: Routes,
    honest: Sequence[str],
    ballots: dict[str, Ballot],
    problem: Exercise,
    asker: Asker,
) -> list[Statement]:
    requests, hearing = [], []
    for voter in honest:
        heard = [name for name in sorted(routes.neighbours(voter)) if name in ballots]
        if heard:
            # A voter that has not answered yet still hears the others.
            own = ballots.get(voter, Ballot(voter, "", voter))
            weights = dict.fromkeys([voter, *heard], 1.0)
            review = Review(
                problem.question, number, own, tuple(map(ballots.__getitem__, heard)), weights
            )
            requests.append(Request(voter, problem, review))
            hearing.append(heard)
    replies = await asker.ask_all(requests)
    return list(map(Statement, (request.member for request in requests), hearing, replies))


async def _faulty_replies(
    condition: Condition, faulty: Sequence[str], problem: Exercise, asker: Asker, seed: str
) -> dict[str, Said]:
    """Faulty voters speak once, and never move."""
    if condition.behaviour == "misleading":
        replies = await asker.ask_all([Request(m, problem, misleading=True) for m in faulty])
    elif condition.behaviour == "random":
        options = problem.question.options or (problem.answer, problem.wrong)
        replies = [Said(random.Random(f"{seed} {member}").choice(options)) for member in faulty]
    else:
        replies = [Said(None)] * len(faulty)
    return dict(zip(faulty, replies, strict=True))


async def _sample(
    member: str, problem: Exercise, asker: Asker, tokens: int, calls: int
) -> list[Statement]:
    """Ask again until `tokens` are used. A voter that reports none is asked `calls` times."""
    drawn, used = list[Statement](), 0
    while len(drawn) < MOST_SAMPLES and (used < tokens if used else len(drawn) < calls):
        said = await asker.ask(Request(member, problem, sample=len(drawn)))
        drawn.append(Statement(member, [], said))
        used += said.usage.tokens
    return drawn
