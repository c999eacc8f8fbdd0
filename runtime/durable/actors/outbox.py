"""What ties an actor to tasks: its sends, and the answers that it keeps for them."""

import asyncio
import contextlib

from covey.protocol import CoveyError
from covey.runtime.core.services import log
from covey.runtime.durable.actors.books import OutboxTask, TaskAnswer
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.submitting import SubmitBatch


async def deliver(tasks: Tasks, sends: dict[str, OutboxTask]) -> list[str]:
    """Store each send as a task, and return the ids that now exist. It is safe to repeat."""
    batches: dict[str, SubmitBatch] = {}
    errors: dict[str, CoveyError] = {}
    for id, send in sends.items():
        try:
            add = tasks.submitter.add
            batches[id] = add(send.role, send.method, send.payload, send.options, id, True)[1]
        except CoveyError as error:
            errors[id] = error
    for batch in dict.fromkeys(batches.values()):
        errors |= await asyncio.shield(batch.stored)
    if refused := [errors[id] for id in sends if id in errors]:
        log.warning("%d of an actor's sends wait in its outbox: %s", len(refused), refused[0])
    return [id for id in sends if id not in errors]


async def finished(tasks: Tasks, answers: dict[str, TaskAnswer]) -> list[str]:
    """The ids of those tasks that will never be attempted again. A dead letter may be."""
    with contextlib.suppress(CoveyError):
        found = await tasks.storage.table.resolve(answers)
        return [id for id, one in found.items() if not one or one.state in ("done", "cancelled")]
    return []
