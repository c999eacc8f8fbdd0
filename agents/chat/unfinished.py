"""Tells a model of the thread's questions that got no answer, and of what they did."""

from collections.abc import Sequence

from covey.agents.chat.emitter import is_approval, thread_here
from covey.agents.chat.protocol import (
    Asked,
    CutShort,
    HandedOff,
    PauseOpened,
    Reply,
    Reported,
    ToolCalled,
    ToolReturned,
    TranscriptEntry,
    Turn,
    Withdrawn,
)
from covey.agents.chat.transcripts import transcript
from covey.protocol import encode
from covey.runtime.core.bridge import on
from covey.workflows import get_runtime

_LONGEST_VALUE = 1000  # characters


async def unfinished_turns(count: int) -> list[Turn]:
    """The `count` questions before this one, each of which failed, paused or was cancelled."""
    if count < 1:
        return []
    fleet, thread = get_runtime().fleet, thread_here()
    groups: list[tuple[Asked, list[TranscriptEntry]]] = []
    for entry in await on(fleet.loop, transcript(fleet, thread)):
        if isinstance(entry, Asked):
            groups.append((entry, []))
        elif groups:
            groups[-1][1].append(entry)
    return [
        Turn(q.text, Reply(status="stopped", reason=_summary(rest), thread=thread), q.attachments)
        for q, rest in groups[-count - 1 : -1]
    ]


def _summary(entries: Sequence[TranscriptEntry]) -> str:
    acts: dict[str, str] = {}
    ends: dict[str, str] = {}
    pauses: dict[str, str] = {}
    ending = "It was cut short."
    for entry in entries:
        match entry:
            case HandedOff():
                acts[entry.id] = f"{entry.agent} chose {entry.to} for {_brief(entry.task)}"
                ends[entry.id] = "may have begun"
            case Reported(report=report):
                ends[entry.id] = f"gave {_brief(report.text or report.problem)}"
            case ToolCalled():
                acts[entry.id] = f"{entry.agent} called {entry.name} {_brief(entry.arguments)}"
                ends.setdefault(entry.id, "may or may not have taken effect")
            case ToolReturned():
                ends[entry.id] = f"{'failed:' if entry.failed else 'gave'} {_brief(entry.result)}"
            case PauseOpened(value=value) if is_approval(value):
                call = f"{value.get('tool')} {_brief(value.get('arguments'))}"
                pauses[entry.id] = f"{value.get('agent')} asked for approval of {call}"
            case PauseOpened():
                pauses[entry.id] = f"The user was asked {_brief(entry.value)}"
            case Withdrawn():
                for id in entry.ids:
                    acts[id] = pauses.get(id, "The user was asked something")
                    ends[id] = "the user's next message withdrew, so it was not done"
            case CutShort():
                ending = "It failed." if entry.status == "failed" else "The user stopped it."
    done = "".join(f"\n- {act}, which {ends[id]}" for id, act in acts.items())
    return f"{ending} Until then:{done}" if done else ending


def _brief(value: object) -> str:
    return encode(value).decode()[:_LONGEST_VALUE]
