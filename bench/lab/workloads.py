"""The built-in workloads, and finding one by name."""

import asyncio
import functools
import random
import secrets
import zlib
from collections.abc import Iterable, Sequence

from covey.bench.lab.documents import Documents, LedDocuments
from covey.bench.lab.plans import Broadcast, Call, Gather, Plan
from covey.bench.lab.plugins import plug_in
from covey.bench.lab.trial import ROLE, Trial
from covey.bench.lab.workload import Seat, Workload, everyone
from covey.consensus import Question, Vote, decide, voter
from covey.protocol import ConfigError
from covey.runtime import Agent, Context, Fleet, MemberLost
from covey.topologies import Routes


class ScatterGather(Workload):
    """Every agent answers one request, and the answers are merged on their way back."""

    def install(self, agent: Agent, seat: Seat) -> None:
        @agent.handler
        async def weigh(text: str) -> tuple[int, str]:
            await seat.think()
            return _checksum([seat.me], text), text

        @agent.reducer
        async def add(ours: tuple[int, str], theirs: tuple[int, str]) -> tuple[int, str]:
            await seat.think()
            return ours[0] + theirs[0], ours[1]

    async def round(self, fleet: Fleet, trial: Trial) -> bool:
        text = _text(trial.seed, trial.payload)
        got = await everyone(fleet, "weigh", text, reduce="add", returns=tuple[int, str])
        return bool(got.value == (_checksum(got.contributors, text), text))

    def plan(self, routes: Routes, trial: Trial) -> Plan:
        return [[Gather("weigh", trial.payload, trial.payload, "add")]]


class RandomPairs(Workload):
    """Every agent calls a few others at once. The seed picks them."""

    unit, each = "calls", 4

    def install(self, agent: Agent, seat: Seat) -> None:
        @agent.handler
        async def echo(text: str) -> tuple[str, str]:
            await seat.think()
            return seat.me, text

        @agent.handler
        async def chat(ctx: Context) -> bool:
            text = _text(seat.trial.seed, seat.trial.payload)
            partners = self._partners(seat.me, ctx.fleet.routes.members, seat.trial.seed)
            echoes = await asyncio.gather(*(ctx.fleet.call(p, "echo", text) for p in partners))
            return echoes == [[partner, text] for partner in partners]

        @agent.reducer
        async def both(ours: bool, theirs: bool) -> bool:
            return ours and theirs

    async def round(self, fleet: Fleet, trial: Trial) -> bool:
        return (await everyone(fleet, "chat", reduce="both")).value is True

    def plan(self, routes: Routes, trial: Trial) -> Plan:
        def calls(member: str) -> Plan:
            partners = self._partners(member, routes.members, trial.seed)
            return [[Call(p, "echo", trial.payload, trial.payload) for p in partners]]

        return [[Gather("chat", 0, 0, "both", thinks=False, merge_thinks=False, nested=calls)]]

    def _partners(self, me: str, members: Sequence[str], seed: int) -> list[str]:
        choose = random.Random(f"{seed} {me}")
        pairs = (choose.sample(members, min(2, len(members))) for _ in range(self.each))
        return [pair[-1] if pair[0] == me else pair[0] for pair in pairs]


class Broadcasts(Workload):
    """A few broadcasts at once, then a gather to see that each agent heard each exactly once."""

    unit, each = "deliveries", 4

    def install(self, agent: Agent, seat: Seat) -> None:
        @agent.on("news")
        async def hear(news: tuple[str, str]) -> None:
            edition, text = news
            seat.memory[edition] = seat.memory.get(edition, 0) + _checksum([seat.me], text)
            await seat.think()

        @agent.handler
        async def heard(edition: str) -> int:
            await seat.think()  # This queues behind the thinking that the broadcasts began.
            return int(seat.memory.pop(edition, 0))

        @agent.reducer
        async def total(ours: int, theirs: int) -> int:
            return ours + theirs

    async def round(self, fleet: Fleet, trial: Trial) -> bool:
        news = edition, text = secrets.token_hex(4), _text(trial.seed, trial.payload)
        reached = await asyncio.gather(*(fleet.broadcast("news", news) for _ in range(self.each)))
        got = await everyone(fleet, "heard", edition, reduce="total")
        if any(set(members) != set(got.contributors) for members in reached):
            raise MemberLost("The members changed during the round.")
        return bool(got.value == self.each * _checksum(got.contributors, text))

    def plan(self, routes: Routes, trial: Trial) -> Plan:
        check = Gather("heard", 10, 10, "total", merge_thinks=False)
        return [[Broadcast("news", trial.payload)] * self.each, [check]]


class Voting(Workload):
    """One stored decision of `covey.consensus`, in which every fourth agent dissents."""

    unit = "ballots"

    def install(self, agent: Agent, seat: Seat) -> None:
        @voter(agent)
        async def vote(question: Question) -> Vote:
            await seat.think()
            return Vote(_opinion(seat.me))

    async def round(self, fleet: Fleet, trial: Trial) -> bool:
        context = _text(trial.seed, trial.payload)
        decision = await decide(fleet, ROLE, "Proceed?", ["yes", "no"], context=context, rounds=1)
        if decision.answer is None or len(decision.absentees) > (trial.fault != "none"):
            raise MemberLost(f"Voters were absent: {decision.absentees}")
        choices = decision.rounds[0].choices
        return decision.answer == "yes" and choices == {m: _opinion(m) for m in choices}

    def plan(self, routes: Routes, trial: Trial) -> Plan:
        return [[Call(member, "vote", trial.payload, 20) for member in routes.members]]


WORKLOADS: dict[str, type[Workload]] = {
    "documents": Documents,
    "documents-led": LedDocuments,
    "scatter": ScatterGather,
    "pairs": RandomPairs,
    "broadcast": Broadcasts,
    "vote": Voting,
}


def find_workload(name: str) -> Workload:
    kind = WORKLOADS.get(name) or plug_in(name, "workload", WORKLOADS)
    try:
        workload = kind()
    except TypeError as error:
        raise ConfigError(f"{name} cannot be made: {error}. Name a subclass of Workload.") from None
    if not isinstance(workload, Workload):
        raise ConfigError(f"{name} is not a workload. Name a subclass of Workload.")
    return workload


@functools.lru_cache(maxsize=4)
def _text(seed: int, size: int) -> str:
    return random.Random(seed).randbytes(size).hex()[:size]


def _checksum(members: Iterable[str], text: str) -> int:
    start = zlib.crc32(text.encode())
    return sum(zlib.crc32(member.encode(), start) for member in members)


def _opinion(member: str) -> str:
    return "no" if int(member.rpartition("-")[2]) % 4 == 3 else "yes"
