"""What a thread asks and why it failed, in the detail that a person needs to act on it."""

from collections import Counter
from typing import Any

from msgspec import Struct

from covey.protocol import decode
from covey.workflows.fleet.answers import queued_answers
from covey.workflows.log.plain import plain, shown_updates, stored_names
from covey.workflows.log.records import Paused, Sent
from covey.workflows.log.thread import Frame, Thread, path_of

_MOST_FINISHED = 100


class OpenPause(Struct):
    """`schema` is the JSON Schema of the answer. An `answered` pause waits for a replica."""

    id: str
    node: str
    value: Any
    choices: list[Any] | None
    schema: dict[str, Any] | None
    until: float | None
    answered: bool


class StepTask(Struct):
    """A task of an unfinished step. `path` has the nodes whose subgraphs it is inside.

    For a `Send`, `send` is its number among those to its node, from 1, and `argument` is what it
    was sent. A task that finished has a `result`, and one that failed has an `error`.
    """

    node: str
    path: list[str]
    step: int
    send: int | None
    argument: Any
    result: Any = None
    error: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        send = f", Send {self.send}" if self.send else ""
        return f"{' > '.join([*self.path, self.node])}{send}, step {self.step}"


class ThreadInspection(Struct):
    """`finished` has the first 100 of the `finished_count` tasks that a resume will not repeat.

    `traceback` is that of a failure outside any node.
    """

    pauses: list[OpenPause]
    failed: list[StepTask]
    finished: list[StepTask]
    finished_count: int
    traceback: str


def inspect_thread(thread: Thread, *, tracebacks: bool) -> ThreadInspection:
    taken = queued_answers(thread)
    pauses = [_open_pause(pause, pause.id in taken) for pause in thread.pauses]
    failure = None if thread.head else thread.failure
    failed, finished = [], list[StepTask]()
    # An edit of the state may have replaced the step that failed.
    unfinished = filter(thread.is_unfinished, failure.tasks if failure else [])
    for stored in sorted(unfinished, key=lambda task: (task.frame, task.index)):
        (task,) = _tasks(stored.frame, thread.frames[stored.frame], [stored.index])
        task.error, task.traceback = stored.error, stored.traceback if tracebacks else ""
        failed.append(task)
    for name, frame in thread.frames.items():
        indexes = sorted(frame.results)[: _MOST_FINISHED - len(finished)]
        for index, task in zip(indexes, _tasks(name, frame, indexes), strict=True):
            task.result = shown_updates([plain(update) for update in frame.results[index].updates])
            finished.append(task)
    count = sum(len(frame.results) for frame in thread.frames.values())
    traceback = failure.traceback if failure and tracebacks else ""
    return ThreadInspection(pauses, failed, finished, count, traceback)


def _open_pause(pause: Paused, answered: bool) -> OpenPause:
    value, choices, schema = map(decode, (pause.value, pause.choices, pause.schema))
    return OpenPause(pause.id, pause.node, value, choices, schema, pause.until, answered)


def _tasks(name: str, frame: Frame, indexes: list[int]) -> list[StepTask]:
    due, step = frame.checkpoint.next, frame.checkpoint.step + 1
    path = [call.rpartition(":")[0] for call in path_of(name)]
    nodes, sends, numbers = stored_names(due), Counter[str](), {}
    for index, task in enumerate(due):
        if isinstance(task, Sent):
            sends[task.node] += 1
            numbers[index] = sends[task.node]
    return [StepTask(nodes[i], path, step, numbers.get(i), _argument(due[i])) for i in indexes]


def _argument(task: object) -> Any:
    if not isinstance(task, Sent):
        return None
    return decode(task.arg) if isinstance(task.arg, bytes) else plain(task.arg)
