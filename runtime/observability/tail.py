"""Shows envelopes as they pass, for `covey tail`.

A watcher never subscribes to the subjects that carry them: that would hide from a sender that its
receiver is gone, and a slow watcher would make the server stall the senders. Members send it short
copies instead, at a bounded rate, for as long as it renews its lease.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from covey.protocol import Envelope, LimitExceeded, check_name, decode, encode
from covey.runtime.bus.transport import BusMessage
from covey.runtime.membership.node import Node

MOST_A_SECOND, MOST_WATCHERS = 500, 8  # Each member applies these limits.
_RENEW_EVERY, _LEASE = 1.0, 4.0
_PREVIEW = 120
_MOST_WAITING = 64


class TappedEnvelope(Struct):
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
    request: _TapRequest
    until: float = 0.0
    second: int = 0
    shown: int = 0
    missed: int = 0


async def tail(
    node: Node, *, target: str = "", correlation_id: str = ""
) -> AsyncGenerator[TappedEnvelope, None]:
    """`target` is a role or a member. `correlation_id` may be a task's id, or a prefix and *."""
    missed = 0
    if target:
        node.registry.view.named(target)
    request = _TapRequest(secrets.token_hex(8), target, correlation_id)
    arrivals: asyncio.Queue[list[TappedEnvelope]] = asyncio.Queue(_MOST_WAITING)

    def arrived(message: BusMessage) -> None:
        nonlocal missed
        copies: list[TappedEnvelope] = decode(message.data, list[TappedEnvelope])
        copies[0].missed += missed
        try:
            arrivals.put_nowait(copies)
            missed = 0
        except asyncio.QueueFull:
            missed = sum(1 + copy.missed for copy in copies)

    async def renew_leases() -> None:
        while True:
            view = node.registry.view
            asked = (node.command(member.id, "tap", request) for member in view.alive)
            await asyncio.gather(*asked, return_exceptions=True)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RENEW_EVERY):
                    await node.registry.until(lambda now: now is not view)  # noqa: B023

    subscription = await node.connection.subscribe(_subject(node, request), arrived)
    stop_renewing = node.services.start(renew_leases)
    try:
        while True:
            for copy in await arrivals.get():
                yield copy
    finally:
        stop_renewing()
        await node.connection.unsubscribe(subscription)


def _subject(node: Node, request: _TapRequest) -> str:
    return node.subjects.control(check_name(request.watcher, "watcher"), "seen")


class Taps:
    """A member's side. It sees what the member sends, and what clients and queues give it."""

    def __init__(self, node: Node) -> None:
        self._node, self._clock = node, node.services.clock
        self._taps: dict[str, _Tap] = {}
        self._stop_listening: Callable[[], None] | None = None

    def open(self, argument: Any) -> None:
        request, now = msgspec.convert(argument, _TapRequest), self._clock.monotonic()
        subject = _subject(self._node, request)
        self._expire(now)
        if subject not in self._taps and len(self._taps) >= MOST_WATCHERS:
            raise LimitExceeded(
                "The number of tails",
                size=MOST_WATCHERS + 1,
                limit=MOST_WATCHERS,
                remedy="End one.",
            )
        self._taps.setdefault(subject, _Tap(request)).until = now + _LEASE
        self._stop_listening = self._stop_listening or self._node.links.on_traffic(self._copy)

    def _expire(self, now: float) -> None:
        self._taps = {subject: tap for subject, tap in self._taps.items() if tap.until > now}
        if not self._taps and self._stop_listening:
            self._stop_listening()
            self._stop_listening = None

    def _copy(self, source: str, target: str, envelopes: list[Envelope]) -> None:
        now = self._clock.monotonic()
        self._expire(now)
        for subject, tap in self._taps.items():
            if tap.second != int(now):
                tap.second, tap.shown = int(now), 0
            wanted = self._matching(tap.request, source, target, envelopes)
            shown = [
                _summarise(source, target, e, self._clock.wall())
                for e in wanted[: MOST_A_SECOND - tap.shown]
            ]
            if shown:
                shown[0].missed, tap.missed = tap.missed, 0
                self._node.connection.publish(subject, encode(shown))
            tap.shown += len(shown)
            tap.missed += len(wanted) - len(shown)

    def _matching(
        self, request: _TapRequest, source: str, target: str, envelopes: list[Envelope]
    ) -> list[Envelope]:
        if (id := request.correlation_id).endswith("*"):
            envelopes = [e for e in envelopes if any(i.startswith(id[:-1]) for i in _ids(e))]
        elif id:
            envelopes = [e for e in envelopes if id in _ids(e)]
        if request.target:
            ids = {m.id for m in self._node.registry.view.roles.get(request.target, ())}
            ids.add(request.target)
            if source not in ids and target not in ids:
                envelopes = [e for e in envelopes if e.sender in ids or e.receiver in ids]
        return envelopes


def _ids(envelope: Envelope) -> tuple[str, str]:
    """Each attempt at a task has a correlation id of its own, and the task's id as its key."""
    return envelope.correlation_id, envelope.idempotency_key


def _summarise(source: str, target: str, envelope: Envelope, now: float) -> TappedEnvelope:
    return TappedEnvelope(
        now,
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
