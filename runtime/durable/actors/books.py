"""What an actor stores beside its state: answers, timers and an outbox. No I/O."""

import math
from typing import Literal

import msgspec
from msgspec import Struct

from covey.protocol import Failure, decode, encode
from covey.protocol.envelope import Place
from covey.runtime.durable.records import TaskOptions

# A caller is remembered this long past its deadline, for requests that were held up on the way.
LATE = 120.0
# No JSON text begins with this, so it marks an answer that is an error.
_FAILED = b"!"

Outcome = bytes | Failure
Verdict = Literal["run", "early", "repeat"]


class CallerSession(Struct, array_like=True, gc=False):
    """One process's calls to one key, for deduplication and order."""

    last: int  # The number of the latest call that has had its turn.
    expires: float
    answers: dict[int, bytes]  # Those that the caller may not have yet, oldest first.


class ActorTimer(Struct, array_like=True, gc=False):
    method: str
    payload: bytes
    due: float
    task: str = ""  # Once its handler has failed, this task retries it.


class OutboxTask(Struct, array_like=True, gc=False):
    role: str
    method: str
    payload: bytes
    options: TaskOptions


class TaskAnswer(Struct, array_like=True, gc=False):
    """It is kept until the task's own record has the result."""

    submitted: float  # This tells a task from a later one with its id. It is 0 for a send.
    result: bytes


class OrphanAnswer(Struct, array_like=True, gc=False):
    """The answer to a task that a restored backup lacks, in case its id is submitted again."""

    expires: float  # When the task's record would have.
    result: bytes


class Books(Struct, array_like=True, gc=False):
    """Times are by the server's clock."""

    timers: dict[str, ActorTimer] = {}
    outbox: dict[str, OutboxTask] = {}  # By the id that each task is to have.
    tasks: dict[str, TaskAnswer] = {}
    sessions: dict[str, CallerSession] = {}
    writer: str = ""  # The version of the code that wrote the state.
    orphans: dict[str, OrphanAnswer] = {}

    def judge(self, place: Place) -> Verdict:
        """A call is early if one that its caller made before it has not had its turn."""
        session = self.sessions.get(place[0])
        last = session.last if session else 0
        return "repeat" if place[1] <= last else "early" if place[2] > last else "run"

    def record(self, place: Place, outcome: Outcome | None, *, deadline: float) -> None:
        """A call has had its turn, or with no outcome, has missed it for good."""
        caller, number, _, oldest_open = place
        session = self.sessions.get(caller)
        if session is None:
            session = self.sessions[caller] = CallerSession(0, 0.0, {})
        session.last, answers = number, session.answers
        if deadline + LATE > session.expires:
            session.expires = deadline + LATE
        while answers and (first := next(iter(answers))) < oldest_open:
            del answers[first]
        if outcome is not None:
            answers[number] = outcome if isinstance(outcome, bytes) else _FAILED + encode(outcome)

    def answer_to(self, place: Place) -> Outcome:
        answer = self.sessions[place[0]].answers.get(place[1])
        if answer is None:
            return Failure(
                "OutcomeUnknown",
                "The call came again after its answer was dropped, so it was not run. Read the "
                "actor to learn whether it took effect.",
            )
        return decode(answer[1:], Failure) if answer.startswith(_FAILED) else answer

    def answer_to_task(self, id: str, submitted: float, *, now: float) -> bytes | None:
        """None unless the task has had its turn."""
        if (orphan := self.orphans.pop(id, None)) and now < orphan.expires:
            self.tasks[id] = TaskAnswer(submitted, orphan.result)
        answer = self.tasks.get(id)
        return answer.result if answer and answer.submitted == submitted else None

    def forget_callers(self, *, now: float) -> bool:
        """Drop the sessions and orphans that have expired. True if any session had."""
        if self.orphans:
            self.orphans = {id: each for id, each in self.orphans.items() if now < each.expires}
        expired = [caller for caller, session in self.sessions.items() if session.expires <= now]
        for caller in expired:
            del self.sessions[caller]
        return bool(expired)

    def next_due(self) -> float:
        return min((t.due for t in self.timers.values() if not t.task), default=math.inf)

    def due(self, *, now: float) -> list[tuple[str, ActorTimer]]:
        due = [(name, t) for name, t in self.timers.items() if t.due <= now and not t.task]
        return sorted(due, key=lambda named: named[1].due)


write_books = msgspec.msgpack.Encoder().encode
_read = msgspec.msgpack.Decoder(Books).decode


def read_books(data: bytes) -> Books:
    return _read(data) if data else Books()
