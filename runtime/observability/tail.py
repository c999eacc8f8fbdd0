"""Envelopes as they pass.

A watcher never subscribes to the subjects that carry them: that would hide from a sender that its
receiver is gone, and a slow watcher would make the server stall the senders. Members send it short
copies instead, at a bounded rate, for as long as it keeps asking.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from covey.protocol import Envelope, LimitExceeded, check_name, decode, encode
from covey.runtime.bus.transport import BusMessage
from covey.runtime.membership.node import Node

if TYPE_CHECKING:
    from covey.runtime.client.fleet import Fleet

MOST_A_SECOND, MOST_WATCHERS = 500, 8  # for each member
_RENEW_EVERY, _LEASE = 1.0, 4.0
_PREVIEW = 120
_MOST_WAITING = 64


class Sighting(Struct):
    """One envelope on the edge from `source` to `target`. `hops` counts the relays behind it."""

    time: float
    source: str
    target: str
    sender: str
    receiver: str
    type: str
    kind: str  # a request's action, or a response's status
    method: str
    correlation_id: str
    attempt: int
    hops: int
    payload_bytes: int
    preview: str
    missed: int = 0  # how many matching envelopes went unshown before this one


class _TapRequest(Struct):
    watcher: str
    target: str
    correlation_id: str


@dataclass(slots=True)
class _Tap:
    order: _TapRequest
    until: float = 0.0
    second: int = 0
    shown: int = 0
    missed: int = 0


async def tail(
    fleet: "Fleet", *, target: str = "", correlation_id: str = ""
) -> AsyncGenerator[Sighting, None]:
    """`target` is a role or a member. `correlation_id` may be a task's id, or a prefix and *."""
    node, missed = fleet.node, 0
    if target:
        fleet.view.named(target)
    order = _TapRequest(secrets.token_hex(8), target, correlation_id)
    arrivals: asyncio.Queue[list[Sighting]] = asyncio.Queue(_MOST_WAITING)

    def arrived(message: BusMessage) -> None:
        nonlocal missed
        sightings: list[Sighting] = decode(message.data, list[Sighting])
        sightings[0].missed += missed
        try:
            arrivals.put_nowait(sightings)
            missed = 0
        except asyncio.QueueFull:
            missed = sum(1 + sighting.missed for sighting in sightings)

    async def keep_tapping() -> None:
        while True:
            view = fleet.view
            asked = (node.command(member.id, "tap", order) for member in view.alive)
            await asyncio.gather(*asked, return_exceptions=True)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RENEW_EVERY):
                    await node.registry.until(lambda now: now is not view)  # noqa: B023

    subscription = await node.connection.subscribe(_subject(node, order), arrived)
    tapping = node.services.spawn(keep_tapping())
    try:
        while True:
            for sighting in await arrivals.get():
                yield sighting
    finally:
        tapping.cancel()
        await node.connection.unsubscribe(subscription)


def _subject(node: Node, order: _TapRequest) -> str:
    return node.subjects.control(check_name(order.watcher, "watcher"), "seen")


class Taps:
    """A member's side. It sees what the member sends, and what clients and queues give it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._taps: dict[str, _Tap] = {}

    def open(self, argument: Any) -> None:
        order, now = msgspec.convert(argument, _TapRequest), monotonic()
        subject = _subject(self._node, order)
        self._expire(now)
        if subject not in self._taps and len(self._taps) >= MOST_WATCHERS:
            raise LimitExceeded(
                "The number of tails",
                size=MOST_WATCHERS + 1,
                limit=MOST_WATCHERS,
                remedy="End one.",
            )
        self._taps.setdefault(subject, _Tap(order)).until = now + _LEASE
        self._node.links.tap = self._copy

    def _expire(self, now: float) -> None:
        self._taps = {subject: tap for subject, tap in self._taps.items() if tap.until > now}
        if not self._taps:
            self._node.links.tap = None

    def _copy(self, source: str, target: str, envelopes: list[Envelope]) -> None:
        now = monotonic()
        self._expire(now)
        for subject, tap in self._taps.items():
            if tap.second != int(now):
                tap.second, tap.shown = int(now), 0
            wanted = self._matching(tap.order, source, target, envelopes)
            shown = [_sighting(source, target, e) for e in wanted[: MOST_A_SECOND - tap.shown]]
            if shown:
                shown[0].missed, tap.missed = tap.missed, 0
                self._node.connection.publish(subject, encode(shown))
            tap.shown += len(shown)
            tap.missed += len(wanted) - len(shown)

    def _matching(
        self, order: _TapRequest, source: str, target: str, envelopes: list[Envelope]
    ) -> list[Envelope]:
        if (id := order.correlation_id).endswith("*"):
            envelopes = [e for e in envelopes if any(i.startswith(id[:-1]) for i in _ids(e))]
        elif id:
            envelopes = [e for e in envelopes if id in _ids(e)]
        if order.target:
            ids = {m.id for m in self._node.registry.view.roles.get(order.target, ())}
            ids.add(order.target)
            if source not in ids and target not in ids:
                envelopes = [e for e in envelopes if e.sender in ids or e.receiver in ids]
        return envelopes


def _ids(envelope: Envelope) -> tuple[str, str]:
    """Each attempt at a task has a correlation id of its own, and the task's id as its key."""
    return envelope.correlation_id, envelope.idempotency_key


def _sighting(source: str, target: str, envelope: Envelope) -> Sighting:
    return Sighting(
        time.time(),
        source[:_PREVIEW],
        target[:_PREVIEW],
        envelope.sender[:_PREVIEW],
        envelope.receiver[:_PREVIEW],
        envelope.type,
        envelope.status if envelope.type == "response" else envelope.action,
        envelope.method[:_PREVIEW],
        envelope.correlation_id[:_PREVIEW],
        envelope.attempt,
        envelope.hops,
        len(envelope.payload),
        str(memoryview(envelope.payload)[:_PREVIEW], errors="ignore"),
    )
