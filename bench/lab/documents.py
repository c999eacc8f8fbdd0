"""Collaborative analysis: each agent reads its share, and all end up with the merged findings."""

import functools
import hashlib
import random
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path

from covey.bench.demo.analysis import count_terms, find_documents
from covey.bench.lab.plans import Gather, Plan
from covey.bench.lab.trial import Trial
from covey.bench.lab.workload import Seat, Workload, everyone
from covey.protocol import encode
from covey.runtime import Agent, Context, Fleet, MemberLost
from covey.topologies import Routes

Findings = dict[int, str]  # by the document's number

# Bytes on the wire, for the plan.
_DIGEST, _ID = 20, 11


class Documents(Workload):
    """A hub or root merges the findings and hands them out. A mesh has no such member, so there
    each agent sends its findings to every other.
    """

    unit, each = "documents", 2

    def led(self, routes: Routes) -> bool:
        return routes.entry is not None

    def install(self, agent: Agent, seat: Seat) -> None:
        @agent.handler
        async def analyse(team: list[str]) -> Findings:
            await seat.think()
            if seat.me not in team:
                return {}
            numbers = range(team.index(seat.me), self.each * seat.trial.size, len(team))
            return _analyse(numbers, *seat.trial.key(_SOURCE))

        @agent.reducer
        async def combine(ours: Findings, theirs: Findings) -> Findings:
            await seat.think()
            ours.update(theirs)
            return ours

        @agent.handler
        async def adopt(findings: Findings) -> list[str]:
            await seat.think()
            return [_digest(findings)]

        @agent.handler
        async def share(team: list[str], ctx: Context) -> None:
            told = await everyone(ctx.fleet, "learn", await analyse(team))
            if unseen := set(team).difference(told.contributors):
                raise MemberLost(f"{seat.me} does not see {unseen.pop()}.")

        @agent.handler
        async def learn(findings: Findings, ctx: Context) -> None:
            if ctx.sender != seat.me:
                await seat.think()
            seat.memory.setdefault("findings", {}).update(findings)

        @agent.handler
        async def attest() -> str:
            return _digest(seat.memory.pop("findings", {}))

        @agent.reducer
        async def agree(ours: list[str], theirs: list[str]) -> list[str]:
            return sorted({*ours, *theirs})

    async def round(self, fleet: Fleet, trial: Trial) -> bool:
        team = fleet.routes.members
        if self.led(fleet.routes):
            merged = await everyone(fleet, "analyse", team, reduce="combine")
            held = (await everyone(fleet, "adopt", merged.value, reduce="agree")).value
        else:
            await everyone(fleet, "share", team)
            answers = (await everyone(fleet, "attest")).answers
            held = [digest for member, digest in answers.items() if member in team]
        return set(held) == {_right_digest(self.each * trial.size, *trial.key(_SOURCE))}

    def plan(self, routes: Routes, trial: Trial) -> Plan:
        team, found = _ID * trial.size, self.each * trial.payload
        if self.led(routes):
            return [
                [Gather("analyse", team, found, "combine", grows=True)],
                [Gather("adopt", found * trial.size, _DIGEST, "agree", merge_thinks=False)],
            ]
        return [
            [Gather("share", team, 0, nested=lambda _: [[Gather("learn", found, 0)]])],
            [Gather("attest", 0, _DIGEST, thinks=False)],
        ]


class LedDocuments(Documents):
    """The same program on every topology: one member merges, in a mesh too."""

    def led(self, routes: Routes) -> bool:
        return True


# The fields of a trial that decide what is found.
_SOURCE = ("documents", "seed", "payload")


def _analyse(numbers: Iterable[int], folder: str, seed: int, size: int) -> Findings:
    """Each document's commonest terms, repeated or cut to `size` characters."""
    corpus, findings = _corpus(folder, seed), {}
    for number in numbers:
        terms = count_terms(corpus[number % len(corpus)]).most_common(size // 4 + 1)
        words = islice(cycle([term for term, _ in terms] or ["..."]), size // 4 + 1)
        findings[number] = " ".join(words)[:size]
    return findings


@functools.lru_cache(maxsize=4)
def _corpus(folder: str, seed: int) -> list[Path]:
    _, documents = find_documents(Path(folder) if folder else None)
    if not folder:
        # The fifth of middling length, so that no one long file sets the time of every round.
        documents.sort(key=lambda path: path.stat().st_size)
        documents = documents[2 * len(documents) // 5 : 3 * len(documents) // 5]
    return random.Random(seed).sample(documents, len(documents))


@functools.lru_cache(maxsize=4)
def _right_digest(count: int, folder: str, seed: int, size: int) -> str:
    return _digest(_analyse(range(count), folder, seed, size))


def _digest(findings: Findings) -> str:
    return hashlib.blake2b(encode(sorted(findings.items())), digest_size=8).hexdigest()
