"""Judges a run from its record, the faults struck, and the results stored at its end. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from covey.bench.chaos.plan import Fault
from covey.bench.chaos.record import Note, is_call

LOST = "lost"
TWO_RESULTS = "has two results"
MADE_UP = "has a result that no run of it returned"
RERUN = "ran again after its result was stored"
HANGING = "left its caller hanging"
FAILED = "failed, though nothing was wrong with it"


class Strike(Struct, frozen=True):
    fault: Fault
    time: float
    pids: tuple[int, ...] = ()


class Verdict(Struct):
    tasks: int
    calls: int
    tasks_run_twice: int
    calls_run_twice: int
    call_errors: dict[str, int]
    violations: dict[str, list[str]]  # the work that broke each guarantee


@dataclass(slots=True)
class History:
    """Everything noted about one task or call, in order."""

    given: Note | None = None
    starts: list[Note] = field(default_factory=list)
    finishes: dict[str, Note] = field(default_factory=dict)
    outcomes: list[Note] = field(default_factory=list)


def histories(notes: Iterable[Note]) -> dict[str, History]:
    found: defaultdict[str, History] = defaultdict(History)
    for note in sorted(notes, key=lambda note: note.time):
        history = found[note.work]
        if note.kind == "started":
            history.starts.append(note)
        elif note.kind == "finished":
            history.finishes[note.value] = note
        elif note.kind in ("result", "error"):
            history.outcomes.append(note)
        else:
            history.given = history.given or note
    return dict(found)


def judge(
    works: Mapping[str, History], stored: Mapping[str, str], strikes: Sequence[Strike], planned: int
) -> Verdict:
    killed = {pid for strike in strikes if strike.fault.action == "kill" for pid in strike.pids}
    tasks = {id: work for id, work in works.items() if work.given and not is_call(id)}
    calls = {id: work for id, work in works.items() if work.given and is_call(id)}
    violations = defaultdict(list)
    for id, task in tasks.items():
        for violation in _judge_task(task, stored.get(id)):
            violations[violation].append(id)
    for id, call in calls.items():
        for violation in _judge_call(call, killed):
            violations[violation].append(id)
    if len(tasks) < planned:
        violations[HANGING].append(f"the submission of {planned - len(tasks)} tasks")
    outcomes = (note for call in calls.values() for note in call.outcomes)
    return Verdict(
        len(tasks),
        len(calls),
        sum(len(task.starts) > 1 for task in tasks.values()),
        sum(len(call.starts) > 1 for call in calls.values()),
        dict(Counter(note.value for note in outcomes if note.kind == "error")),
        dict(violations),
    )


def _judge_task(task: History, stored: str | None) -> Iterator[str]:
    seen = [note for note in task.outcomes if note.kind == "result"]
    results = {note.value for note in seen} | ({stored} if stored else set())
    if not stored or len(seen) < len(task.outcomes):
        yield LOST
    if len(results) > 1:
        yield TWO_RESULTS
    if not task.outcomes:
        yield HANGING
    if results - task.finishes.keys():
        yield MADE_UP
    elif seen:
        # An earlier attempt may start late: its worker froze between its claim and its first line.
        winner = task.finishes[seen[0].value].attempt
        if any(start.time > seen[0].time and start.attempt >= winner for start in task.starts):
            yield RERUN


def _judge_call(call: History, killed: set[int]) -> Iterator[str]:
    assert call.given
    if not call.outcomes and call.given.pid not in killed:
        yield HANGING
    for outcome in call.outcomes:
        if outcome.kind == "result" and outcome.value not in call.finishes:
            yield MADE_UP
        # A call that was on four agents as each died is rightly taken for their killer.
        elif outcome.kind == "error" and outcome.value != "CrashLimit":
            yield FAILED


def recoveries(works: Mapping[str, History], strikes: Sequence[Strike]) -> list[float | None]:
    """For each strike, the seconds until work went on, or None if it held none up.

    After a fault of processes, that is until the last run that it interrupted started elsewhere.
    After one of the bus, it is until a task that started later had its result collected.
    """
    repeats: defaultdict[int, list[tuple[float, float, float]]] = defaultdict(list)
    rounds = []
    for id, work in works.items():
        for start, following in zip(work.starts, work.starts[1:], strict=False):
            finish = work.finishes.get(start.value)
            repeats[start.pid].append(
                (start.time, finish.time if finish else math.inf, following.time)
            )
        if work.starts and work.outcomes and work.given and not is_call(id):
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
