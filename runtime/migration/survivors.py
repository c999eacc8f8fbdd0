"""Finds the processes of an earlier release that are still at work in a fleet."""

import asyncio
from collections.abc import Sequence

from covey.protocol import Member, encode
from covey.runtime.bus.connection import NoResponders, Unanswered
from covey.runtime.membership.detector import GRACE_AFTER_OUTAGE
from covey.runtime.membership.node import Node
from covey.runtime.membership.scaling import LAUNCHERS

_ASK_EVERY = 0.25
# Clients are in no list. But a process of format 1 listens to all of the view's notices, and a
# later one only to those of its values. This notice has a past revision, so it changes nothing.
_PAST_NOTICE = encode(Member(id="", role="", state="stopped", incarnation=""))
_PAST = {"Nats-Sequence": "0"}


async def survivors(node: Node, members: Sequence[Member]) -> list[str]:
    """Name those of `members` that are connected, or else any launcher or client that is.

    A server is often restarted just before an upgrade, so its members get time to come back.
    """
    subjects, now = node.subjects, node.services.clock.monotonic
    asked = {
        f"{m.id} (process {m.pid} on {m.host})": subjects.control(m.id, "ping") for m in members
    }
    give_up = now() + (GRACE_AFTER_OUTAGE if members else 0)
    while True:
        heard = await asyncio.gather(*(_is_heard(node, subject) for subject in asked.values()))
        if any(heard):
            return [name for name, is_heard in zip(asked, heard, strict=True) if is_heard]
        if await _is_heard(node, subjects.control(LAUNCHERS, "roster")):
            return ["a launcher with no replicas"]
        if await _is_heard(node, subjects.changed("view", "past"), _PAST_NOTICE, _PAST):
            return ["a client or gateway (the server's /connz lists each as client_...)"]
        if now() >= give_up:
            return []
        await asyncio.sleep(_ASK_EVERY)


async def _is_heard(
    node: Node, subject: str, data: bytes = b"null", headers: dict[str, str] | None = None
) -> bool:
    """A process that listens but does not answer is frozen or busy, and could write again."""
    try:
        await node.connection.request(subject, data, timeout=1, headers=headers)
    except Unanswered as silence:
        return not isinstance(silence, NoResponders)
    return True
