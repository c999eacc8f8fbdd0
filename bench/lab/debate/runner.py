"""Runs every condition of a study on the lab's testbed."""

import asyncio
import random
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import Struct

from covey.bench.harness import environment
from covey.bench.lab.debate.agent import RUN
from covey.bench.lab.debate.asking import Asker, FleetAsker, Rehearsal
from covey.bench.lab.debate.holding import Debate, hold
from covey.bench.lab.debate.questions import Exercise
from covey.bench.lab.debate.study import Condition, Study
from covey.bench.lab.journal import RunJournal
from covey.bench.lab.layouts import lay_out, routes_of
from covey.bench.lab.runner import Progress
from covey.bench.lab.testbed import FLEET, Testbed
from covey.bench.lab.trial import numbered
from covey.protocol.usage import Usage
from covey.runtime import RoleConfig

_REHEARSED = 10


class Proceedings(Struct, kw_only=True):
    """The raw record of a study. It holds only conditions that answered every question."""

    started: str
    environment: dict[str, str]
    study: Study
    problems: list[Exercise]
    debates: dict[Condition, list[Debate]] = {}
    spent: Usage = Usage()


def prepare(study: Study, problems: list[Exercise]) -> Proceedings:
    if study.limit and study.limit < len(problems):
        kept = random.Random(study.seed).sample(range(len(problems)), study.limit)
        problems = [problems[index] for index in sorted(kept)]
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return Proceedings(started=started, environment=environment(), study=study, problems=problems)


async def estimate(record: Proceedings) -> Usage:
    """What the whole study will use, from a rehearsal of a few questions that asks nobody."""
    study, problems = record.study, record.problems
    some = problems[:: max(len(problems) // _REHEARSED, 1)]
    asker = Rehearsal(study, RunJournal())
    for condition in study.conditions():
        members = numbered(condition.size)
        routes = routes_of(lay_out(condition.topology, members, study.seed), members)
        for problem in some:
            await hold(study, condition, routes, members, problem, asker, may_settle=False)
    spent, scale = asker.spent, len(problems) / len(some)
    counts = (spent.requests, spent.input_tokens, spent.output_tokens)
    requests, sent, received = (round(scale * count) for count in counts)
    return Usage(requests, sent, received, None if spent.cost is None else scale * spent.cost)


async def run(
    record: Proceedings, journal: RunJournal, progress: Progress = lambda doing, done: None
) -> None:
    """Add each condition's debates to `record`. Replies that `journal` has are not asked again."""
    study = record.study
    role = RoleConfig(run=RUN, replica_options=study.voters())
    async with Testbed.open(None, FLEET) as testbed:
        asker = FleetAsker(study, journal, testbed.fleet)
        try:
            for condition in study.conditions():
                if len(testbed.members) < condition.size:
                    progress(f"starting {condition.size} voters", _done(record))
                    await testbed.enlarge(condition.size, role)
                await testbed.arrange(lay_out(condition.topology, testbed.members, study.seed))
                record.debates[condition] = await _debates(
                    record, condition, testbed, asker, progress
                )
        finally:
            record.spent = asker.spent


def _done(record: Proceedings) -> int:
    return len(record.debates) * len(record.problems)


async def _debates(
    record: Proceedings, condition: Condition, testbed: Testbed, asker: Asker, progress: Progress
) -> list[Debate]:
    study, routes, held = record.study, testbed.fleet.routes, dict[str, Debate]()
    failures: list[Exception] = []

    async def work(waiting: Iterator[Exercise]) -> None:
        # After a failure no question is begun, but those under way finish: they are paid for.
        while not failures and (problem := next(waiting, None)):
            progress(f"{condition.topology}, {condition.setting}", _done(record) + len(held))
            try:
                held[problem.id] = await hold(
                    study, condition, routes, testbed.members, problem, asker
                )
            except Exception as error:
                failures.append(error)

    await asyncio.gather(*map(work, [iter(record.problems)] * study.concurrency))
    if failures:
        raise failures[0]
    return [held[problem.id] for problem in record.problems]
