"""Whether a run is given new input or resumes its thread, and which pause an answer is for."""

import re
from typing import Any

import msgspec

from covey.workflows.control import Command
from covey.workflows.errors import InvalidAnswer, UnknownThread
from covey.workflows.log.journal import Journal

PAUSE_ID = re.compile(r"[0-9a-f]{32}")


def is_input(given: Any) -> bool:
    return given is not None and not isinstance(given, Command)


def nothing_to_resume(journal: Journal) -> UnknownThread:
    return UnknownThread(f"Thread {journal.thread_id!r} has nothing to resume. Give it an input.")


def bind_answer(given: Any, journal: Journal) -> Any:
    """Bind an answer to the pause that is open when it arrives, so that it reaches no later one."""
    if is_input(given):
        return given
    given, thread = given or Command(), journal.thread
    if not (thread.salt or given.update is not None or given.goto):
        raise nothing_to_resume(journal)
    if given.resume is None:
        return given
    answers, open_ids = given.resume, [pause.id for pause in thread.pauses]
    by_id = isinstance(answers, dict) and answers
    if not (by_id and all(isinstance(key, str) and PAUSE_ID.fullmatch(key) for key in answers)):
        if len(open_ids) > 1:
            raise InvalidAnswer("The answer does not say which pause it is for.", open_ids)
        if thread.status in ("failed", "cancelled"):
            raise InvalidAnswer(
                f"The last run ended as {thread.status}: resume with no answer.", []
            )
        if not thread.is_paused:
            raise InvalidAnswer("There is nothing to answer, or it was already answered.", [])
        # A breakpoint asks nothing, so any answer just lifts it.
        answers = dict.fromkeys(open_ids, answers) or None
    for id in answers or ():
        if id not in open_ids:
            raise InvalidAnswer(f"Pause {id} is unknown, or was already answered.", open_ids)
    return msgspec.structs.replace(given, resume=answers)


def check_pause_was_seen(journal: Journal, given: Any) -> None:
    thread, queued_run = journal.thread, journal.queued_run
    meant = queued_run.request.replaces_pause if is_input(given) else given and given.resume
    # Input would discard a pause that nobody has seen yet, and a bare resume would lift it.
    if queued_run.waited and thread.is_paused and not meant:
        raise InvalidAnswer(
            "The run ahead of this one paused, so this one was not started. Look, then resend it.",
            [pause.id for pause in thread.pauses],
        )
