"""Sending a signal to a thread, where it is buffered until a `wait_for` uses it."""

from typing import Any

from covey.protocol import LimitExceeded
from covey.protocol.limits import MIB
from covey.workflows.codec import Codec
from covey.workflows.errors import InvalidValue, UnknownThread
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Signalled
from covey.workflows.log.storage import LogStorage
from covey.workflows.log.thread import MAX_SIGNALS

SIGNAL = Codec("The signal's value")
_LONGEST_NAME = 256


def check_name(name: str, what: str = "name") -> None:
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise InvalidValue(
            f"A signal's {what} is {name!r:.60}. Use 1 to {_LONGEST_NAME} printable characters."
        )


async def send(saver: LogStorage, thread_id: str, name: str, value: Any, key: str | None) -> bool:
    """Returns False if the thread has already had a signal with this idempotency key."""
    check_name(name)
    if key is not None:
        check_name(key, "idempotency key")
    if len(data := SIGNAL.encode(value)) > MIB:
        remedy = "Keep the value elsewhere, and send a reference."
        raise LimitExceeded("A signal's size", size=len(data), limit=MIB, remedy=remedy)
    journal = Journal(saver, thread_id)
    async with saver.admission(thread_id):
        journal.load_from_cache()
        await journal.refresh()
        signal = Signalled(name, data, key or "", await saver.now())
        is_new = await _store(journal, signal)
        if journal.thread.woken:
            await saver.relist(thread_id, journal.thread)
        journal.save_to_cache()
    return is_new


async def _store(journal: Journal, signal: Signalled) -> bool:
    saver, thread_id = journal.saver, journal.thread_id
    while (thread := journal.thread).salt:
        if signal.key in thread.signal_keys:
            return False
        if thread.wait_ended_by(signal):
            await saver.relist_later(thread_id, thread)
        elif len(thread.signals) >= MAX_SIGNALS:
            raise LimitExceeded(
                f"The number of signals that thread {thread_id!r} has not used",
                size=len(thread.signals) + 1,
                limit=MAX_SIGNALS,
                remedy="Check their names, or send this one when `wait_for` has used some.",
            )
        if saver.fleet:
            await saver.fleet.budgets.admit("threads", len(signal.value))
        if await journal.attempt(signal):
            return True
        # A busy run would win every compare-and-set, which matters only near the limit.
        thread = journal.thread
        is_new = thread.salt and signal.key not in thread.signal_keys
        if is_new and thread.status == "running" and len(thread.signals) < MAX_SIGNALS // 2:
            await journal.post(signal)
            if journal.thread.salt:
                return True
    raise UnknownThread(f"There is no thread {thread_id!r}. Start a run on it first.")
