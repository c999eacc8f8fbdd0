"""Summarises what a thread's unfinished questions did, so that the model does not repeat it."""

from collections.abc import Iterable, Sequence

from covey.agents.chat.client import chat_events
from covey.agents.chat.emitter import once, thread_here
from covey.agents.chat.protocol import (
    ChatEvent,
    HandedOff,
    Replied,
    Reply,
    ToolCalled,
    ToolReturned,
    Turn,
)
from covey.protocol import encode
from covey.runtime import Fleet
from covey.runtime.core.bridge import on
from covey.workflows import Runs, get_runtime

_LONGEST_VALUE = 1000  # characters


async def unfinished_turns(questions: Sequence[str]) -> list[Turn]:
    """One turn for the questions that failed, paused or were cancelled, if they did anything."""
    if not questions:
        return []
    fleet, thread = get_runtime().fleet, thread_here()
    # Stored, because on a later attempt the events would include this question's own.
    done = await once("unfinished", str, lambda: on(fleet.loop, _done(fleet, thread)))
    reply = Reply(status="stopped", reason=f"It was cut short. Until then:\n{done}", thread=thread)
    return [Turn("\n".join(questions), reply)] if done else []


async def _done(fleet: Fleet, thread: str) -> str:
    since_reply: list[ChatEvent] = []
    async for stored in Runs(fleet).events(thread, kinds=("custom", "updates")):
        for event in chat_events(stored):
            if isinstance(event, Replied):
                since_reply.clear()
            else:
                since_reply.append(event)
    return _summary(since_reply)


def _summary(events: Iterable[ChatEvent]) -> str:
    acts: dict[str, str] = {}
    ends: dict[str, str] = {}
    for event in events:
        match event:
            case HandedOff():
                acts[event.id] = f"{event.agent} chose {event.to} for {_brief(event.task)}"
                ends[event.id] = "may have begun"
            case ToolCalled():
                acts[event.id] = f"{event.agent} called {event.name} {_brief(event.arguments)}"
                ends.setdefault(event.id, "may or may not have taken effect")
            case ToolReturned():
                ends[event.id] = f"{'failed:' if event.failed else 'gave'} {_brief(event.result)}"
    return "\n".join(f"- {act}, which {ends[id]}" for id, act in acts.items())


def _brief(value: object) -> str:
    return encode(value).decode()[:_LONGEST_VALUE]
