"""Gathers and broadcasts: one request down each edge, and the answers back up it.

While answers are missing, polls go down the same edges. A node that is not working on the request
replies "unknown". That reply travels behind any answer that the node has sent, so the request is
resent only if the answer was lost.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from copy import copy
from functools import partial
from typing import Protocol

from msgspec import Raw
from msgspec.structs import replace

from covey.protocol import CoveyError, Envelope, Member
from covey.protocol.limits import DEFAULT_TIMEOUT
from covey.protocol.payloads import NULL
from covey.runtime.calls.call import inherit
from covey.runtime.calls.partial_results import PartialResults, Piece
from covey.runtime.core.timers import Alarm
from covey.runtime.membership.node import Node

_POLL_SOON, _POLL_EVERY = 0.05, 1.0
# Each level stops this much sooner than the one above, so that partial answers arrive in time.
_MARGIN, _MARGIN_SHARE = 0.1, 0.1


class LocalResponder(Protocol):
    """An agent's own part in a scatter."""

    def serve(self, request: Envelope, reply: Callable[[Envelope], None]) -> None: ...

    def redirect(self, id: str, reply: Callable[[Envelope], None]) -> bool:
        """Whether this request is still being served. If so, its answer will go to `reply`."""

    def cancel(self, id: str) -> None: ...

    def merge(self, request: Envelope, values: list[Raw]) -> Awaitable[Raw | None]: ...


class _Collector:
    """Collects the answers of the members that are reached through one node."""

    def __init__(self, request: Envelope, deadline: float) -> None:
        self.id, self.request, self.deadline = request.correlation_id, request, deadline
        self.results = PartialResults()

    def awaited(self) -> set[str]:
        return self.results.missing


class _RelayCollector(_Collector):
    upstream = ""
    merging = False


class Origin(_Collector):
    """The collector of the node that asked. Only this one starts polls."""

    def __init__(
        self, request: Envelope, members: list[Member], timeout: float | None, now: float
    ) -> None:
        deadline, self.parent = inherit(request, timeout, self, now)
        super().__init__(request, deadline)
        self.members = members
        self.results.want(member.id for member in members)
        self.lost: set[str] = set()
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.pause = _POLL_EVERY
        self.poll_at = now + _POLL_EVERY

    def due(self) -> float:
        return min(self.deadline, self.poll_at)

    def awaited(self) -> set[str]:
        return self.results.missing - self.lost

    def abandon(self) -> None:
        self.finished.cancel()


class Scatter:
    def __init__(self, node: Node, local: LocalResponder | None = None) -> None:
        self._node, self._local = node, local
        self._now, self._wall = node.services.clock.monotonic, node.services.clock.wall
        self._origins: dict[str, Origin] = {}
        self._relays: dict[str, _RelayCollector] = {}
        self._alarm = Alarm(node.services, self._on_alarm)
        self._closed: CoveyError | None = None
        node.registry.on_change(lambda view: node.services.soon(self._poll_soon))
        node.connection.on_reconnect(self._poll_soon)

    async def run(self, request: Envelope, members: list[Member], timeout: float | None) -> Origin:
        """Return once each member has answered or is lost, or the time is up."""
        self._node.services.check_loop()
        if self._closed:
            raise self._closed.with_traceback(None)  # or each refusal would lengthen it
        origin = self._origins[request.correlation_id] = Origin(
            request, members, timeout, self._now()
        )
        if tracer := self._node.tracer:
            tracer.begin(request)
        try:
            self._send_request(origin, origin.awaited(), _one_role(members))
            self._alarm.set(origin.due())
            self._finish_if_complete(origin)
            await origin.finished
        finally:
            if tracer:
                tracer.end(request, origin.finished)
            del self._origins[origin.id]
            if origin.parent and origin.parent.nested:
                origin.parent.nested.discard(origin)
            if request.type == "request" and (awaited := origin.awaited()):
                self._pass_cancel(replace(request, action="cancel", payload=NULL), awaited)
        return origin

    def close(self, reason: CoveyError) -> None:
        self._closed = reason
        for origin in self._origins.values():
            if not origin.finished.done():
                origin.finished.set_exception(reason)

    def on_request(self, request: Envelope, via: str) -> None:
        if request.correlation_id in self._origins or not self._node.links.may_pass(request):
            return
        if request.action == "cancel":
            self._relays.pop(request.correlation_id, None)
            self._pass_cancel(request, request.targets)
            return
        if request.action == "poll":
            self._polled(request, via)
            return
        if self._local and request.targets == (self._node.me,):
            self._local.serve(request, partial(self._send_up, via))  # A leaf collects nothing.
            return
        time_left = DEFAULT_TIMEOUT if request.time_left is None else request.time_left
        relay = self._relays.get(request.correlation_id) or _RelayCollector(
            request, self._now() + time_left
        )
        relay.request, relay.upstream = request, via
        if not relay.merging:
            self._relays[relay.id] = relay
            relay.results.want(request.targets)
            self._alarm.set(relay.deadline)
            self._send_request(relay, relay.results.missing)
            self._finish_if_complete(relay)

    def on_response(self, response: Envelope) -> None:
        id = response.correlation_id
        if not (collector := self._origins.get(id) or self._relays.get(id)):
            return
        members, status = response.targets or (response.sender,), response.status
        if status == "unknown":
            self._send_request(collector, collector.awaited().intersection(members))
        elif status in ("ok", "error"):
            collector.results.add(Piece(members, response.payload, status == "error"))
            self._finish_if_complete(collector)

    def _send_up(self, upstream: str, response: Envelope) -> None:
        self._node.links.send(replace(response, receiver=upstream))

    def _polled(self, poll: Envelope, via: str) -> None:
        id, me, reply = poll.correlation_id, self._node.me, partial(self._send_up, via)
        if relay := self._relays.get(id):
            relay.upstream = via
            if not relay.merging:
                relay.results.want(poll.targets)
                self._pass_poll(relay, poll)
        elif not (self._local and poll.targets == (me,) and self._local.redirect(id, reply)):
            unknown = Envelope(me, via, "response", NULL, self._wall(), id)
            unknown.status, unknown.targets = "unknown", poll.targets
            reply(unknown)

    def _pass_poll(self, collector: _Collector, poll: Envelope) -> None:
        if self._forward(poll, collector.awaited()):
            self._send_request(collector, [self._node.me])
        self._finish_if_complete(collector)

    def _send_request(self, collector: _Collector, targets: Iterable[str], role: str = "") -> None:
        time_left = collector.deadline - self._now()
        request = copy(collector.request)
        collector.request.resent = True
        request.time_left = round(time_left - min(_MARGIN, time_left * _MARGIN_SHARE), 3)
        if self._forward(request, targets, role) and self._local:
            self._local.serve(request, self.on_response)

    def _pass_cancel(self, cancel: Envelope, targets: Iterable[str]) -> None:
        if self._forward(cancel, targets) and self._local:
            self._local.cancel(cancel.correlation_id)

    def _forward(self, request: Envelope, targets: Iterable[str], role: str = "") -> bool:
        """Send one copy down each edge that leads to a target. True if this node is a target.

        In a mesh, one publish crosses the edges to all the members of a `role`.
        """
        node, ordered = self._node, sorted(targets)
        routes = node.registry.view.routes
        if role and routes.entry is None:
            others = [target for target in ordered if target != node.me]
            if node.links.share(request, role, others):
                return len(others) < len(ordered)
        branches = routes.branches(node.me, ordered)
        mine = branches.pop(node.me, None)
        for hop, beyond in branches.items():
            branch = copy(request)
            branch.receiver, branch.targets = hop, tuple(beyond)
            node.links.send(branch)
        return mine is not None

    def _finish_if_complete(self, collector: _Collector) -> None:
        if isinstance(collector, Origin):
            if collector.results.missing <= collector.lost and not collector.finished.done():
                collector.finished.set_result(None)
        elif isinstance(collector, _RelayCollector) and not collector.results.missing:
            self._finish(collector)

    def _finish(self, relay: _RelayCollector) -> None:
        if relay.merging or relay.id not in self._relays:
            return
        pieces = relay.results.pieces
        if relay.request.type == "broadcast" and len(pieces) > 1:
            self._answer(relay, _merged(pieces, NULL))
        elif self._local and relay.request.reduce and sum(not p.failed for p in pieces) > 1:
            relay.merging = True
            self._node.services.spawn(self._merge(relay, self._local, list(pieces)))
        else:
            self._answer(relay, pieces)

    async def _merge(
        self, relay: _RelayCollector, local: LocalResponder, pieces: list[Piece]
    ) -> None:
        value = await local.merge(relay.request, [p.value for p in pieces if not p.failed])
        self._answer(relay, pieces if value is None else _merged(pieces, value))

    def _answer(self, relay: _RelayCollector, pieces: list[Piece]) -> None:
        self._relays.pop(relay.id, None)
        for piece in pieces:
            response = Envelope(
                self._node.me, relay.upstream, "response", piece.value, self._wall(), relay.id
            )
            response.targets, response.status = piece.members, "error" if piece.failed else "ok"
            self._node.links.send(response)

    def _poll(self, origin: Origin, now: float) -> None:
        origin.poll_at, origin.pause = now + origin.pause, min(2 * origin.pause, _POLL_EVERY)
        self._alarm.set(origin.due())
        poll = replace(origin.request, type="request", action="poll", payload=NULL)
        self._pass_poll(origin, poll)

    def _poll_soon(self) -> None:
        view = self._node.registry.view
        for origin in self._origins.values():
            origin.lost.update(member.id for member in origin.members if not view.holds(member))
            origin.pause, origin.poll_at = _POLL_SOON, 0.0
            self._alarm.set(0)

    def _on_alarm(self, now: float) -> None:
        for origin in self._origins.values():
            if origin.finished.done():
                continue
            if origin.deadline <= now:
                origin.finished.set_result(None)
            elif origin.poll_at <= now:
                self._poll(origin, now)
            else:
                self._alarm.set(origin.due())
        for relay in list(self._relays.values()):
            if relay.deadline <= now:
                self._finish(relay)
            else:
                self._alarm.set(relay.deadline)


def _one_role(members: list[Member]) -> str:
    roles = {member.role for member in members}
    return roles.pop() if len(roles) == 1 else ""


def _merged(pieces: list[Piece], value: Raw) -> list[Piece]:
    members = tuple(member for piece in pieces if not piece.failed for member in piece.members)
    return [*([Piece(members, value)] if members else []), *(p for p in pieces if p.failed)]
