"""What later rounds add to a vote, measured on live fleets of nine reader processes."""

from pathlib import Path
from statistics import fmean, median
from time import perf_counter

import nats
from nats.aio.msg import Msg

from covey.bench.consensus.readers import READERS, UNCITED, Puzzle, puzzles
from covey.bench.consensus.replay import commonest, credit
from covey.bench.harness import Row, scratch_fleet, scratch_folder
from covey.consensus import Decision, decide
from covey.protocol import Subjects, decode_envelopes
from covey.runtime import Fleet, RoleConfig
from covey.topologies.shapes import topology_named

_TIMED = 40


async def measure(topology: str, questions: int, document: Path | None = None) -> list[Row]:
    """With cited reasons, then without. The default document is Python's language reference."""
    with scratch_folder() as folder:
        if document is None:
            from pydoc_data.topics import topics

            document = folder / "reference.txt"
            document.write_text("\n".join(topics.values()), encoding="utf-8")
        quiz = puzzles(document, questions)
        readers = RoleConfig(
            run="covey.bench.consensus.readers:make_reader",
            replicas=READERS,
            options={"document": str(document.resolve())},
        )
        async with scratch_fleet({"reader": readers}, topology=topology_named(topology)) as fleet:
            return [await _hold_quiz(fleet, quiz, topic) for topic in ("cited", UNCITED)]


async def _hold_quiz(fleet: Fleet, quiz: list[Puzzle], topic: str) -> Row:
    """`majority` counts the first round. It, `covey` and `converged` are percentages."""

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
    first_rounds = [credit(commonest(d.rounds[0].choices), truth) for d, truth in marked]
    return {
        "topology": fleet.topology.kind,
        "reasons": topic,
        "majority": 100 * fmean(first_rounds),
        "covey": 100 * fmean(credit(_leaders(d), truth) for d, truth in marked),
        "rounds": fmean(len(d.rounds) for d, _ in marked),
        "converged": 100 * fmean(d.ending != "round limit" for d, _ in marked),
        "messages": envelopes / len(quiz),
        "ms_per_round": 1000 * median(times),
    }


def _leaders(decision: Decision) -> list[str]:
    if decision.outcome == "tie":
        return commonest(decision.rounds[-1].choices)
    return [decision.answer] if decision.answer else []
