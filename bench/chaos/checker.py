"""Judges a run from its record, the faults struck, and the results stored at its end. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from covey.bench.chaos.plan import Fault
from covey.bench.chaos.record import Note, kind_of
from covey.bench.chaos.settings import CHUNKS, HOPS, STEPS, THREADS

LOST = "lost"
TWO_RESULTS = "has two results"
MADE_UP = "has a result that no run of it returned"
RERUN = "ran again after its result was stored"
HANGING = "left its caller hanging"
FAILED = "failed, though nothing was wrong with it"
WRONG = "has a result with a part missing, repeated or out of place"

# A call that was on four agents as each died is rightly treated as a poison task.
_FAIR_ERRORS = {
    "call": {"CrashLimit"},
    "fact": {"CrashLimit"},
    "turn": {"CrashLimit"},
    "stream": {"CrashLimit", "StreamInterrupted"},
}


class Strike(Struct, frozen=True):
    fault: Fault
    time: float
    pids: tuple[int, ...] = ()


class StoredResults(Struct):
    """What the fleet holds at the end."""

    results: dict[str, str]  # by the work's name, as its client would have noted it
    lessons: int  # the decisions that credibility has learned from


@dataclass
class Counts:
    given: int = 0
    repeated: int = 0  # those of which some part ran twice or more
    errors: Counter[str] = field(default_factory=Counter)


class ChaosVerdict(Struct):
    tallies: dict[str, Counts]  # by kind of work
    violations: dict[str, list[str]]  # the work that broke each guarantee


@dataclass(slots=True)
class History:
    """Everything noted about one piece of work, in order."""

    given: Note | None = None
    accepted: bool = False
    starts: list[Note] = field(default_factory=list)
    finishes: dict[str, Note] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)  # values in a workflow's state
    outcomes: list[Note] = field(default_factory=list)

    def repeats(self) -> Iterator[tuple[Note, Note]]:
        """Pair each start of a handler, step or voter with its next start, if it had one."""
        last: dict[str, Note] = {}
        for start in self.starts:
            if earlier := last.get(part := _label(start.value)):
                yield earlier, start
            last[part] = start


def histories(notes: Iterable[Note]) -> dict[str, History]:
    found: defaultdict[str, History] = defaultdict(History)
    for note in sorted(notes, key=lambda note: note.time):
        history = found[note.work]
        if note.kind == "started":
            history.starts.append(note)
        elif note.kind == "finished":
            history.finishes[note.value] = note
        elif note.kind == "saw":
            history.seen.update(note.value.split())
        elif note.kind in ("result", "error"):
            history.outcomes.append(note)
        else:
            history.given = history.given or note
            history.accepted |= note.kind == "accepted"
    return dict(found)


def judge(
    works: Mapping[str, History],
    stored: StoredResults | None,
    strikes: Sequence[Strike],
    planned: int,
    keep: float = math.inf,
) -> ChaosVerdict:
    """Check every guarantee.

    If results expire after `keep`, `stored` is None, and only what clients were told is checked.
    """
    killed = {pid for strike in strikes if strike.fault.action == "kill" for pid in strike.pids}
    tallies, violations = defaultdict[str, Counts](Counts), defaultdict(list)
    for name, work in works.items():
        if not work.given:
            continue
        tally = tallies[kind_of(name)]
        tally.given += 1
        tally.repeated += any(work.repeats())
        tally.errors.update(note.value for note in work.outcomes if note.kind == "error")
        if not work.outcomes and (work.accepted or work.given.pid not in killed):
            violations[HANGING].append(name)
        for violation in {*_judge_work(name, work, stored, keep)}:
            violations[violation].append(name)
    if missing := planned - tallies["task"].given:
        violations[HANGING].append(f"the submission of {missing} tasks")
    if stored:
        votes = [work for name, work in works.items() if kind_of(name) == "vote"]
        decided = sum(note.kind == "result" for vote in votes for note in vote.outcomes)
        if not decided <= stored.lessons <= len(votes):
            lessons = f"credibility, which learned from {stored.lessons} of {decided} decisions"
            violations[LOST if stored.lessons < decided else WRONG].append(lessons)
    return ChaosVerdict(dict(sorted(tallies.items())), dict(violations))


def _judge_work(
    name: str, work: History, stored: StoredResults | None, keep: float
) -> Iterator[str]:
    kind = kind_of(name)
    told = [note for note in work.outcomes if note.kind == "result"]
    results = {note.value for note in told}
    expires = max((note.time for note in work.finishes.values()), default=math.inf) + keep
    in_time = {note.value for note in work.outcomes if note.time < expires}
    if in_time - results - _FAIR_ERRORS.get(kind, set()):
        yield LOST if work.accepted else FAILED
    if stored and kind not in ("call", "stream", "job") and (told or work.accepted):
        if kept := stored.results.get(name):
            results.add(kept)
        else:
            yield LOST
    if len(results) > 1:
        yield TWO_RESULTS
    for result in results:
        yield from _judge_result(kind, result.split(), work)
    if kind in ("task", "schedule") and told and (winner := work.finishes.get(told[0].value)):
        # An earlier attempt may start late: its worker froze between its claim and its first line.
        later = (start for start in work.starts if start.time > told[0].time)
        if any(start.attempt >= winner.attempt for start in later):
            yield RERUN


def _judge_result(kind: str, values: list[str], work: History) -> Iterator[str]:
    if kind == "fact":  # the edges that its write added, and that a read then found
        yield from (LOST if count == "0" else WRONG for count in values if count != "1")
        return
    if kind == "job":  # how many messages each vertex received
        if values != [str(HOPS)] * HOPS:
            yield WRONG
        return
    if kind == "vote":
        answer, *values = values
        if answer != "-" and not any(f":{answer}:" in ballot for ballot in values):
            yield WRONG
    if set(values) - work.finishes.keys():
        yield MADE_UP
    labels = [*map(_label, values)]
    if kind == "stream" and labels != [*map(str, range(CHUNKS))]:
        yield WRONG
    if kind == "turn" and len(values) > 1:
        yield WRONG
    if kind in THREADS:
        if sorted(labels) != sorted(STEPS):
            yield WRONG
        if work.seen - set(values):  # a step's value was stored, and later replaced
            yield TWO_RESULTS


def _label(value: str) -> str:
    return value.rpartition(":")[0]


def longest_stall(works: Mapping[str, History]) -> float:
    """The most seconds for which tasks were waiting and no client collected a result."""
    changes = []
    for name, work in works.items():
        if work.given and work.outcomes and kind_of(name) == "task":
            changes += [(work.given.time, 1), (work.outcomes[0].time, -1)]
    longest, waiting, since = 0.0, 0, 0.0
    for time, change in sorted(changes):
        if change < 0:
            longest = max(longest, time - since)
        if change < 0 or not waiting:
            since = time
        waiting += change
    return longest


def recoveries(works: Mapping[str, History], strikes: Sequence[Strike]) -> list[float | None]:
    """For each strike, the seconds until work went on, or None if it held none up.

    After a fault of processes, that is until the last run that it interrupted started elsewhere.
    After one of the bus, it is until a task that started later had its result collected.
    """
    repeats: defaultdict[int, list[tuple[float, float, float]]] = defaultdict(list)
    rounds = []
    for id, work in works.items():
        for start, following in work.repeats():
            finish = work.finishes.get(start.value)
            repeats[start.pid].append(
                (start.time, finish.time if finish else math.inf, following.time)
            )
        if work.starts and work.outcomes and work.given and kind_of(id) == "task":
            rounds.append((work.starts[0].time, work.outcomes[0].time))

    def recovery(strike: Strike) -> float | None:
        if strike.fault.on_bus:
            return min(
                (end - strike.time for began, end in rounds if began > strike.time), default=None
            )
        runs = (run for pid in strike.pids for run in repeats[pid])
        return max(
            (
                again - strike.time
                for began, end, again in runs
                if began < strike.time < min(end, again)
            ),
            default=None,
        )

    return list(map(recovery, strikes))
