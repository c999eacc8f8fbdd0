"""Talking to a role on someone's behalf, whichever protocol they came by."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from covey.agents.chat import Approval, Ask, ChatEvent, Replied, Reply, converse
from covey.agents.chat.client import asking, follow, keeps_threads
from covey.agents.chat.emitter import is_approval
from covey.gateway.access import prefix_of
from covey.runtime import Fleet
from covey.workflows import Interrupt, RunHandle, Runs

_YES = frozenset({"y", "yes", "ok", "okay", "true", "approve", "approved", "allow"})


async def start(fleet: Fleet, role: str, ask: Ask, owner: str, key: str = "") -> RunHandle:
    """Start a run that answers `ask`, on a role that keeps threads."""
    async with asking(fleet, ask, key) as fields:
        return await Runs(fleet).start(role, **fields, owner=owner, tenant=prefix_of(owner) or None)


async def talk(
    fleet: Fleet, role: str, ask: Ask, owner: str, key: str = ""
) -> AsyncGenerator[ChatEvent, None]:
    """Do as `converse` does, and record `owner` as the owner of the thread."""
    if await keeps_threads(fleet, role):
        events = follow(fleet, role, await start(fleet, role, ask, owner, key))
    else:
        events = converse(fleet, role, ask, idempotency_key=key)
    async with contextlib.aclosing(events):
        async for event in events:
            yield event


async def ask(fleet: Fleet, role: str, ask: Ask, owner: str, key: str = "") -> Reply:
    return [e.reply async for e in talk(fleet, role, ask, owner, key) if isinstance(e, Replied)][-1]


def question_of(pause: Interrupt) -> str:
    """A pause in words, for protocols that carry text."""
    value = pause.value
    if is_approval(value):
        call = f"{value.get('tool')}({msgspec.json.encode(value.get('arguments')).decode()})"
        return f"May {value.get('agent')} call {call}? Answer yes or no."
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def answer_to(pause: Interrupt, text: str) -> Any:
    """Turn text into a pause's answer. Only a plain yes approves; other text becomes a note."""
    if not is_approval(pause.value):
        return text
    return True if text.strip(" .!\r\n").lower() in _YES else Approval(False, text)
