"""Asking a role, and following its answer."""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec

from covey.agents.chat.attachments import storing, without_data
from covey.agents.chat.narration import Narrator
from covey.agents.chat.protocol import (
    Ask,
    BlockShown,
    ChatEvent,
    Replied,
    Reply,
    TextWritten,
    Withdrawn,
)
from covey.agents.errors import ModelFailed, ModelRefused
from covey.protocol import ConfigError, InvalidPayload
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
    """Return the fields of the `RunRequest` that asks a chat role `ask`.

    Args:
        ask: The question, or the answers to a thread's pauses.
        key: An idempotency key. A second request with the same key starts nothing new.
    """
    key = key or os.urandom(16).hex()
    thread, question = thread_of(ask, key), {"ask": ask, "unanswered": [ask.text]}
    return {
        "input": question if ask.text else Command(resume=ask.answers or None),
        "thread_id": thread,
        "run_id": key,
        "ttl": _ONE_OFF_TTL if thread.startswith(_ONE_OFF) else None,
        "replace_pause": bool(ask.text),
    }


@contextlib.asynccontextmanager
async def asking(fleet: Fleet, ask: Ask, key: str = "") -> AsyncIterator[dict[str, Any]]:
    """Give `run_request`'s fields, with the attachments stored apart from the checkpoints."""
    key = key or os.urandom(16).hex()
    async with storing(fleet, thread_of(ask, key), ask.attachments):
        files = without_data(ask.attachments)
        yield run_request(msgspec.structs.replace(ask, attachments=files), key)


def _has_turns(update: Any) -> bool:
    return isinstance(update, dict) and "turns" in update


def chat_events(event: Event, role: str = "", thread: str = "") -> list[ChatEvent]:
    """Translate an event of a run into chat events. There is at most one.

    Args:
        event: An event from `Runs.events`.
        role: The role that a `Replied` event is attributed to.
        thread: The thread that a paused reply names.
    """
    if event.kind == "custom":
        with contextlib.suppress(msgspec.ValidationError):  # a tool may stream anything
            return [msgspec.convert(event.data, ChatEvent)]
    elif event.kind == "updates" and not event.path and _has_turns(event.data):
        with contextlib.suppress(LookupError, TypeError, msgspec.ValidationError):
            # A hosted graph may have `turns` of its own.
            return [Replied(msgspec.convert(event.data["turns"][-1]["reply"], Reply), agent=role)]
    elif event.kind == "replaced":
        return [Withdrawn(event.data["ids"], agent=role)]
    elif event.kind == "end" and event.data["status"] == "paused":
        pauses = [Interrupt(pause["value"], pause["id"]) for pause in event.data["interrupts"]]
        return [Replied(Reply(status="paused", pauses=pauses, thread=thread), agent=role)]
    return []


def failure(type_name: str, message: str) -> Exception:
    """The error for a run that failed, as its own kind if a caller is meant to catch that."""
    kind = _FAILURES.get(type_name)
    return kind(message) if kind else RunFailed(type_name, message)


async def follow(fleet: Fleet, role: str, run: RunHandle) -> AsyncGenerator[ChatEvent, None]:
    """Yield a run's chat events. They are read from its thread, so they survive a failover."""
    kinds = ("custom", "updates", "replaced", "end")
    events = Runs(fleet).events(run.thread_id, run.run_id, kinds=kinds)
    replies: list[ChatEvent] = []
    async with contextlib.aclosing(events):
        async for event in events:
            for found in chat_events(event, role, run.thread_id):
                if isinstance(found, Replied):
                    replies = [found]
                else:
                    yield found
            if event.kind == "end" and (error := event.data["error"]):
                raise failure(error["type"], error["message"])
            if event.kind == "end" and event.data["status"] == "done" and not replies:
                # A hosted graph tells no chat events in a run that did not begin as a question.
                state = await Runs(fleet).state(run.thread_id)
                ending = Narrator(role).reply(state.values, run.thread_id)
                for found in ending[:-1]:
                    yield found
                replies = ending[-1:]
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

    Args:
        fleet: An async fleet.
        role: A model agent, a supervisor, or a plain worker with an `ask` handler. A plain worker
            is sent the text alone, and returns text or a `Reply`.
        ask: The question.
        idempotency_key: Asking again with the same key starts nothing new.
        timeout: The seconds that a plain worker has to answer.

    Raises:
        UnknownTarget: There is no such role.
        UnknownMethod: The role has no `ask` handler.
        ModelFailed: No model answered, or the model refused.
        ConfigError: The role's options, or the model asked for, are not valid.
        RunFailed: The run failed in another way.
        RunCancelled: The run was cancelled.
        InvalidPayload: A plain worker was given attachments.
        RemoteError: A plain worker raised.
        CallTimeout: A plain worker did not answer in time.
    """
    ask, key = as_ask(ask), idempotency_key or os.urandom(16).hex()
    if await keeps_threads(fleet, role):
        async with asking(fleet, ask, key) as fields:
            run = await Runs(fleet).start(role, **fields)
        async with contextlib.aclosing(follow(fleet, role, run)) as events:
            async for event in events:
                yield event
        return
    if ask.attachments and not ask.chain:
        raise InvalidPayload(f"{role} takes text alone. Send attachments to a model agent.")
    answer = await fleet.call(
        role, ASK, ask.text, returns=str | Reply, timeout=timeout, idempotency_key=key
    )
    reply, parent = Reply(answer) if isinstance(answer, str) else answer, "".join(ask.chain[-1:])
    if reply.text:
        yield TextWritten(key, 0, reply.text, agent=role, parent=parent)
    for number, block in enumerate(reply.blocks):
        yield BlockShown(f"{key}-{number}", block, agent=role, parent=parent)
    yield Replied(reply, agent=role, parent=parent)
