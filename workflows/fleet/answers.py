"""A pause takes one answer: the first that is stored. Whoever sends another is told which won."""

from contextlib import aclosing

from covey.protocol import decode, encode
from covey.workflows.control import Command
from covey.workflows.engine.inputs import PAUSE_ID
from covey.workflows.errors import InvalidAnswer
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Answered, unpack
from covey.workflows.log.thread import Thread
from covey.workflows.remote import from_json


def pauses_named(given: object) -> list[str]:
    """The ids of the pauses that a request answers by id."""
    answers = given.resume if isinstance(given, Command) else None
    ids = answers if isinstance(answers, dict) else ()
    return [id for id in ids if isinstance(id, str) and PAUSE_ID.fullmatch(id)]


def queued_answers(thread: Thread) -> dict[str, bytes]:
    """The answers that are stored, by pause, and whose runs have yet to begin."""
    answers: dict[str, bytes] = {}
    for queued_run in thread.queue.values():
        if queued_run.request.resumes and not (queued_run.begun or queued_run.cancelled):
            given = from_json(decode(queued_run.request.input), lambda plain: plain)
            for id in pauses_named(given):
                answers.setdefault(id, encode(given.resume[id]))
    return answers


async def answer_to(journal: Journal, id: str) -> bytes | None:
    """The answer that a pause took, however long ago. An open or withdrawn one has none."""
    thread = journal.thread
    if any(pause.id == id for pause in thread.pauses):
        return queued_answers(thread).get(id)
    answer = None
    async with aclosing(journal.saver.read(journal.thread_id, 0)) as entries:
        async for entry in entries:
            if id.encode() in entry.value:  # Most entries need not be decoded.
                for record in unpack(entry.value).records:
                    if isinstance(record, Answered) and record.id == id:
                        answer = record.value
    return answer


async def check_unanswered(journal: Journal, given: object) -> None:
    """Raise InvalidAnswer if a pause that `given` names has its answer already."""
    for id in pauses_named(given):
        if (answer := await answer_to(journal, id)) is not None:
            taken = queued_answers(journal.thread)
            raise InvalidAnswer(
                f"Pause {id} was already answered with {answer.decode():.200}.",
                [pause.id for pause in journal.thread.pauses if pause.id not in taken],
            )
