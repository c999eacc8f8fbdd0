"""Everything that was said and done on a thread, read from its log."""

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from covey.agents.chat.attachments import without_data
from covey.agents.chat.client import chat_events
from covey.agents.chat.narration import Narrator, messages_in
from covey.agents.chat.protocol import (
    AnswerGiven,
    Ask,
    Asked,
    CutShort,
    PauseOpened,
    Retrying,
    TextWritten,
    TranscriptEntry,
    Waiting,
)
from covey.protocol import InvalidPayload, decode
from covey.runtime import Fleet
from covey.workflows import Event, Runs, UnknownThread
from covey.workflows.fleet.events import events
from covey.workflows.log.thread import Thread
from covey.workflows.messages import text_of

_KINDS = ("step", "custom", "updates", "paused", "answered", "replaced", "end")


async def transcript(fleet: Fleet, thread: str) -> list[TranscriptEntry]:
    """Return all that has happened on a conversation so far, in order.

    Each message is one whole `TextWritten`, and an event that was repeated appears once.

    Args:
        fleet: An async fleet.
        thread: The conversation.

    Raises:
        UnknownThread: There is no such thread.
    """
    runs, entries = Runs(fleet), dict[Any, TranscriptEntry]()
    question = 0  # An id need be unique only within one question.
    is_retold = False
    role = (await runs.summary(thread)).role
    found = events(runs.saver, thread, after=0, kinds=_KINDS, run="", follow=False)
    async with contextlib.aclosing(found):
        async for event, state in found:
            if event.kind == "step" and event.data["source"] == "input" and not event.path:
                question, is_retold = event.offset, bool(_users_messages(state))
            told = list(_entries(event, state, role, thread))
            if is_retold and event.kind == "updates" and not event.path:
                told += Narrator(role).retold(event.data, event.offset)
            for entry in told:
                id = getattr(entry, "id", event.offset)
                key = question, type(entry), entry.agent, id
                if isinstance(entry, TextWritten):
                    earlier = getattr(entries.get(key), "text", "")
                    entry = replace(entry, at=0, text=earlier[: entry.at] + entry.text)
                if not isinstance(entry, Retrying | Waiting):
                    entries[key] = entry
    return list(entries.values())


def _question_in(state: Thread) -> Ask:
    """A hosted graph keeps no `ask` in its state, so there the run's request is read."""
    if "ask" not in state.top.values and state.head:
        return decode(decode(state.head.request.input, dict[str, Raw])["ask"], Ask)  # type: ignore[no-any-return]
    return decode(bytes(state.top.values["ask"]), Ask)  # type: ignore[no-any-return]


def _users_messages(state: Thread) -> list[str]:
    """The questions of a run that was given messages, as `Runs.start` does, and not an `Ask`."""
    if "ask" in state.top.values or not (state.head and state.head.request.input):
        return []
    given = messages_in(decode(state.head.request.input), "user")
    return [text_of(message.get("content") or "") for message in given if message["role"] == "user"]


async def first_question(fleet: Fleet, thread: str) -> str:
    """What began a conversation, or nothing if no question has been taken in yet."""
    found = events(Runs(fleet).saver, thread, after=0, kinds=["step"], run="", follow=False)
    with contextlib.suppress(UnknownThread):
        async with contextlib.aclosing(found):
            async for event, state in found:
                asked = (e for e in _entries(event, state, "", thread) if isinstance(e, Asked))
                return next((question.text for question in asked), "")
    return ""


def _entries(event: Event, state: Thread, role: str, thread: str) -> Iterator[TranscriptEntry]:
    data = event.data
    match event.kind:
        case "step" if data["source"] == "input" and not event.path:
            for text in _users_messages(state)[-1:]:
                yield Asked(text, [], event.time, agent=role)
            with contextlib.suppress(KeyError, InvalidPayload):  # It may be any graph's thread.
                ask = _question_in(state)
                yield Asked(ask.text, without_data(ask.attachments), event.time, agent=role)
        case "paused":
            yield PauseOpened(data["id"], data["value"], agent=role)
        case "answered":
            yield AnswerGiven(data["id"], data["value"], agent=role)
        case "end" if data["status"] in ("failed", "cancelled"):
            reason = data["error"]["message"] if data["error"] else ""
            yield CutShort(data["status"], reason, agent=role)
        case "custom" | "updates" | "replaced":
            yield from chat_events(event, role, thread)
