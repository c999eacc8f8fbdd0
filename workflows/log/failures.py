"""Keeps where a run failed, so that it can be stored with the run's end."""

from covey.protocol.tracebacks import users_traceback
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import StoredFailure, TaskFailure

_MOST_TASKS, _LONGEST_ERROR, _LONGEST_TRACEBACK = 20, 1000, 4000


def note_failed_task(journal: Journal, frame: str, index: int, error: BaseException) -> None:
    """An outer node may yet catch the error or try again, so earlier notes can be out of date."""
    if not (stored := journal.thread.frames.get(frame)):
        return
    tasks = [task for task in _current(journal) if (task.frame, task.index) != (frame, index)]
    if len(tasks) < _MOST_TASKS:
        failure = StoredFailure.of(error)
        text = f"{failure.type_name}: {failure.message}"[:_LONGEST_ERROR]
        tasks.append(TaskFailure(frame, stored.epoch, index, text, _traceback(error)))
    journal.failed_tasks = tasks


def failure_of(journal: Journal, error: BaseException) -> StoredFailure:
    failure = StoredFailure.of(error)
    failure.tasks = _current(journal)
    failure.traceback = "" if failure.tasks else _traceback(error)
    return failure


def _current(journal: Journal) -> list[TaskFailure]:
    return list(filter(journal.thread.is_unfinished, journal.failed_tasks))


def _traceback(error: BaseException) -> str:
    return users_traceback(error)[-_LONGEST_TRACEBACK:].encode(errors="replace").decode()
