"""Asking a role, and following its answer."""

import contextlib
import os
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from covey.agents.chat.protocol import Ask, BlockShown, ChatEvent, Replied, Reply, TextWritten
from covey.agents.errors import ModelFailed, ModelRefused
from covey.protocol import ConfigError
from covey.runtime import Fleet
from covey.workflows import Command, Event, Interrupt, RunCancelled, RunFailed, RunHandle, Runs

ASK, CHAT, CONSULT = "ask", "chat", "consult"

# A question with no thread gets one of its own, which is kept for this many seconds.
_ONE_OFF, _ONE_OFF_TTL = "once-", 7 * 24 * 3600.0

_FAILURES = {kind.__name__: kind for kind in (ModelFailed, ModelRefused, ConfigError)}


def as_ask(given: Ask | str) -> Ask:
    return Ask(given) if isinstance(given, str) else given


def thread_of(ask: Ask, key: str) -> str:
    return ask.thread or _ONE_OFF + key


def run_request(ask: Ask, key: str = "") -> dict[str, Any]:
    """The fields of the RunRequest for `ask`. Sent again with one `key`, it starts nothing new."""
    key = key or os.urandom(16).hex()
    thread, question = thread_of(ask, key), {"ask": ask, "unanswered": [ask.text]}
    return {
        "input": question if ask.text else Command(resume=ask.answers or None),
        "thread_id": thread,
        "run_id": key,
        "ttl": _ONE_OFF_TTL if thread.startswith(_ONE_OFF) else None,
    }


def chat_events(event: Event, role: str = "", thread: str = "") -> list[ChatEvent]:
    """What one event of a run on `role` means to someone who is chatting: one thing, or nothing."""
    if event.kind == "custom":
        with contextlib.suppress(msgspec.ValidationError):  # a tool may stream anything
            return [msgspec.convert(event.data, ChatEvent)]
    elif event.kind == "updates" and not event.path and "turns" in (event.data or ()):
        return [Replied(msgspec.convert(event.data["turns"][-1]["reply"], Reply), agent=role)]
    elif event.kind == "end" and event.data["status"] == "paused":
        pauses = [Interrupt(pause["value"], pause["id"]) for pause in event.data["interrupts"]]
        return [Replied(Reply(status="paused", pauses=pauses, thread=thread), agent=role)]
    return []


async def follow(fleet: Fleet, role: str, run: RunHandle) -> AsyncGenerator[ChatEvent, None]:
    """A run's events are read from its thread, so they go on whichever replica drives it."""
    events = Runs(fleet).events(run.thread_id, run.run_id, kinds=("custom", "updates", "end"))
    replies: list[ChatEvent] = []
    async with contextlib.aclosing(events):
        async for event in events:
            for found in chat_events(event, role, run.thread_id):
                if isinstance(found, Replied):
                    replies = [found]
                else:
                    yield found
            if event.kind == "end" and (error := event.data["error"]):
                kind = _FAILURES.get(error["type"])
                raise kind(error["message"]) if kind else RunFailed(error["type"], error["message"])
    if not replies:
        raise RunCancelled(run.thread_id)
    yield replies[0]


async def keeps_threads(fleet: Fleet, role: str) -> bool:
    """Whether `role` is a chat role, rather than a plain worker with an `ask` handler."""
    workers = fleet.view.workers(role, ASK)
    methods = workers[0].methods if workers else await fleet.describe(role)
    return CHAT in methods and "start" in methods


async def converse(
    fleet: Fleet,
    role: str,
    ask: Ask | str,
    *,
    idempotency_key: str = "",
    timeout: float | None = None,
) -> AsyncGenerator[ChatEvent, None]:
    """Ask a role, and yield what happens. The last event is `Replied`.

    A plain worker is sent the text alone, and has `timeout` to return text or a Reply.
    """
    ask, key = as_ask(ask), idempotency_key or os.urandom(16).hex()
    if await keeps_threads(fleet, role):
        run = await Runs(fleet).start(role, **run_request(ask, key))
        async with contextlib.aclosing(follow(fleet, role, run)) as events:
            async for event in events:
                yield event
        return
    answer = await fleet.call(
        role, ASK, ask.text, returns=str | Reply, timeout=timeout, idempotency_key=key
    )
    reply, parent = Reply(answer) if isinstance(answer, str) else answer, "".join(ask.chain[-1:])
    if reply.text:
        yield TextWritten(key, 0, reply.text, agent=role, parent=parent)
    for number, block in enumerate(reply.blocks):
        yield BlockShown(f"{key}-{number}", block, agent=role, parent=parent)
    yield Replied(reply, agent=role, parent=parent)
