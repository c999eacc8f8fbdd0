"""What later rounds add to a vote, measured on live fleets of nine reader processes."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from time import perf_counter

import nats
from nats.aio.msg import Msg

from covey.bench.consensus.readers import READERS, UNCITED, Puzzle, puzzles
from covey.bench.consensus.replay import commonest, credit
from covey.bench.harness import silent
from covey.consensus import Decision, decide
from covey.protocol import Subjects, decode_envelopes
from covey.runtime import Fleet, FleetConfig, RoleConfig, launch

_TIMED = 40


@dataclass(frozen=True)
class RoundsResult:
    topology: str
    reasons: str
    majority: float  # percent right, by a plain count of the first round
    covey: float
    rounds: float
    converged: float  # percent that ended before the round limit forced them to
    messages: float  # a decision's envelopes, counted at every hop
    ms_per_round: float  # the median, with loading and storing included


async def measure(
    topology: str, questions: int, document: Path | None = None
) -> list[RoundsResult]:
    """With cited reasons, then without. The default document is Python's language reference."""
    with tempfile.TemporaryDirectory(prefix="covey-bench-") as folder:
        if document is None:
            from pydoc_data.topics import topics

            document = Path(folder, "reference.txt")
            document.write_text("\n".join(topics.values()), encoding="utf-8")
        quiz = puzzles(document, questions)
        readers = RoleConfig(
            run="covey.bench.consensus.readers:make_reader",
            replicas=READERS,
            options={"document": str(document.resolve())},
        )
        config = FleetConfig(name="rounds", agents={"reader": readers})
        async with launch(config, folder=folder, topology=topology, say=silent) as fleet:
            return [await _sit(fleet, quiz, topic) for topic in ("cited", UNCITED)]


async def _sit(fleet: Fleet, quiz: list[Puzzle], topic: str) -> RoundsResult:
    async def ask(puzzle: Puzzle) -> Decision:
        return await decide(fleet, "reader", puzzle.question, puzzle.options, topic=topic)

    envelopes = 0

    async def note(message: Msg) -> None:
        nonlocal envelopes
        envelopes += len(message.data.splitlines())

    async def note_shared(message: Msg) -> None:
        nonlocal envelopes
        envelopes += len(decode_envelopes(message.data)[0][0].targets)

    observer = await nats.connect(fleet.url)
    await observer.subscribe(Subjects(fleet.name).hop("*", "*"), cb=note)
    await observer.subscribe(Subjects(fleet.name).role("*", "*"), cb=note_shared)
    await observer.flush()
    await observer.flush()  # The first can overtake the subscription.
    marked = [(await ask(puzzle), puzzle.truth) for puzzle in quiz]
    await observer.drain()

    # Timed apart, as the observer takes a share of the machine.
    times = []
    for puzzle in quiz[:_TIMED]:
        began = perf_counter()
        rounds = len((await ask(puzzle)).rounds)
        times.append((perf_counter() - began) / rounds)
    return RoundsResult(
        topology=fleet.topology.kind,
        reasons=topic,
        majority=100 * fmean(credit(commonest(d.rounds[0].choices), truth) for d, truth in marked),
        covey=100 * fmean(credit(_leaders(d), truth) for d, truth in marked),
        rounds=fmean(len(d.rounds) for d, _ in marked),
        converged=100 * fmean(d.ending != "round limit" for d, _ in marked),
        messages=envelopes / len(quiz),
        ms_per_round=1000 * median(times),
    )


def _leaders(decision: Decision) -> list[str]:
    if decision.outcome == "tie":
        return commonest(decision.rounds[-1].choices)
    return [decision.answer] if decision.answer else []
