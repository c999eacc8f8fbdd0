"""Places calls on replicas and sees each through to one answer or one error.

The bus may lose any message. So a caller polls about calls that stay open: a replica says "unknown"
of a request that never reached it, and "sent" of an answer or chunks that have left. That word
travels behind them, so the caller asks again only for what is lost, never for what is merely slow.
"""

import asyncio
import math
import time
from collections import Counter, OrderedDict, defaultdict
from copy import copy
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from covey.protocol import (
    BusError,
    CallTimeout,
    CoveyError,
    CrashLimit,
    Envelope,
    Failure,
    InvalidName,
    InvalidPayload,
    Member,
    OutcomeUnknown,
    StreamInterrupted,
    decode,
    encode,
)
from covey.protocol.envelope import Action
from covey.protocol.limits import DEFAULT_TIMEOUT, MAX_KEY
from covey.protocol.payloads import NULL
from covey.runtime.calls import balance
from covey.runtime.calls.balance import Peer
from covey.runtime.calls.call import OpenCall, StreamCall, inherit, seconds
from covey.runtime.core.job import MOST_CRASHES, SUSPECT_CRASHES, current_job
from covey.runtime.core.timers import Alarm
from covey.runtime.membership.node import Node

# After a change, polls start at once and slow down from the first interval to the second.
POLL_SOON, POLL_EVERY = 0.04, 1.0

C = TypeVar("C", bound=OpenCall)


@dataclass(slots=True, eq=False)
class Lane:
    """The replicas that may serve some calls, and those of the calls that must wait."""

    peers: list[Peer]
    turn: int = 0
    waiting: OrderedDict[str, OpenCall] = field(default_factory=OrderedDict)


class Caller:
    def __init__(self, node: Node) -> None:
        self._node, self._send = node, node.links.send
        self._create_future = asyncio.get_running_loop().create_future
        self.calls: dict[str, OpenCall] = {}
        self._peers: dict[str, Peer] = {}
        self._lanes: dict[tuple[str, str], Lane] = {}
        self._pinned: dict[str, Lane] = {}
        self._backlog: OrderedDict[Lane, None] = OrderedDict()
        self._pumping = False
        self._closed: CoveyError | None = None
        self._deadlines = Alarm(node.services, self._expire)
        self._polls = Alarm(node.services, self._poll)
        self._unpause = Alarm(node.services, lambda now: self._pump())
        self._poll_pause = POLL_EVERY
        # A turn later, so that answers which came before the news are read first.
        node.registry.on_change(lambda view: node.services.soon(self._view_changed))
        node.connection.on_reconnect(self._poll_soon)
        node.commands.register(
            "awaiting", lambda id: self._peers[id].mine if id in self._peers else 0
        )

    def open(
        self,
        kind: type[C],
        target: str,
        method: str,
        payload: bytes,
        key: str | None,
        timeout: float | None,
        idempotency_key: str = "",
    ) -> C:
        """Start a call. Whoever awaits its future must `drop` it if that wait is cancelled."""
        node = self._node
        node.services.check_loop()
        if self._closed:
            raise self._closed
        try:
            lane = self._lanes[target, method]
        except (KeyError, TypeError):
            lane = self._open_lane(target, method)
        id, now = next(node.ids), monotonic()
        request = Envelope(node.me, target, "request", Raw(payload), 0, id, method)
        if idempotency_key:
            request.idempotency_key = _checked_key(idempotency_key)
        if key is not None:
            _checked_key(key)
        if kind is StreamCall:
            request.action = "stream"
        call = kind(id, target, request, self._create_future(), now + DEFAULT_TIMEOUT, key)
        if timeout is not None or current_job.get():
            call.deadline, call.parent = inherit(request, timeout, call)
        if node.tracer:
            node.tracer.begin(request)
        if not self.calls:
            self._polls.set(now + POLL_EVERY)
        self.calls[id] = call
        if call.deadline < self._deadlines.at:
            self._deadlines.set(call.deadline)
        if key is not None or lane.waiting or not self._try(call, lane, now):
            self._place(call, lane)
        return call

    def open_mapped(
        self, target: str, method: str, payload: Any, timeout: float | None
    ) -> OpenCall:
        """One call of a map. It is read ahead of its turn, so its time runs once it has a slot."""
        try:
            data = encode(payload)
        except CoveyError as error:
            request = Envelope(self._node.me, target, "request", NULL, 0, "", method)
            refused = OpenCall("", target, request, self._create_future(), 0, None)
            refused.future.set_exception(error)
            return refused
        call = self.open(OpenCall, target, method, data, None, timeout)
        if call.lane and not call.parent:
            call.allowance = seconds(timeout)
        return call

    def take(self, call: StreamCall) -> Raw:
        """A stream's next chunk. Taking chunks is what lets the producer go on."""
        chunk, owed = call.take()
        if owed and call.peer:
            self._tell(call.peer.member, "credit", call.id, seq=call.taken)
        return chunk

    def drop(self, call: OpenCall) -> None:
        """Give up on a call, and cancel its handler."""
        if call.id in self.calls:
            if peer := call.peer:
                self._tell(peer.member, "cancel", call.id)
                peer.dropped_bytes += len(call.request.payload)
                if peer.dropped_bytes >= balance.MOST_BYTES:
                    peer.dropped_bytes, peer.paused_until = 0, math.inf
                    self._node.services.spawn(self._resume_once_reading(peer))
            self._forget(call)

    def capacity(self, target: str, method: str) -> int:
        lane = self._lanes.get((target, method)) or self._open_lane(target, method)
        return sum(peer.member.concurrency + peer.ahead for peer in lane.peers)

    def close(self, reason: CoveyError) -> None:
        self._closed = reason
        for call in list(self.calls.values()):
            self._fail(call, reason)

    def on_response(self, call: OpenCall, response: Envelope) -> None:
        peer = call.peer
        if (
            not peer
            or response.attempt != call.request.attempt
            or response.sender != peer.member.id
        ):
            self._node.stats.refused["late"] += 1
            return
        status = response.status
        if status == "ok" or (status == "end" and response.seq == call.received):
            self._forget(call)
            peer.answered(response.load, call.sent_at, monotonic(), self._pumping)
            if not call.future.done():
                call.future.set_result(response.payload)
        elif status == "chunk":
            if response.seq == call.received + 1 and isinstance(call, StreamCall):
                call.arrived(response.payload)
        elif status == "error" and response.seq == call.received:
            self._failed(call, response)
        elif status == "started":
            call.started = True
        elif status == "busy":
            self._given_back(call, peer, response.load)
        elif status == "unknown":
            self._resend(call, peer)
        elif status == "sent" and response.seq > call.received:
            self._ask_about(peer, [call], repeat=True)

    async def _resume_once_reading(self, peer: Peer) -> None:
        """Calls that time out and are made again would pile up before a blocked event loop."""
        node = self._node
        while (view := node.registry.view).holds(peer.member):
            try:
                for member in view.routes.path(node.me, peer.member.id)[1:]:
                    await node.command(member, "ping")
                break
            except BusError:
                await asyncio.sleep(balance.FULL_PAUSE)
        peer.paused_until = 0.0
        self._pump()

    def _open_lane(self, target: str, method: str) -> Lane:
        peers = [self._peer(m) for m in self._node.registry.view.workers(target, method)]
        lane = self._lanes[target, method] = Lane(peers)
        return lane

    def _peer(self, member: Member) -> Peer:
        peer = self._peers.get(member.id)
        if peer is None or peer.member.incarnation != member.incarnation:
            peer = self._peers[member.id] = Peer(member)
        return peer

    def _place(self, call: OpenCall, lane: Lane, *, first: bool = False) -> None:
        if call.parent and not lane.peers:
            leavers = self._node.registry.view.leavers(call.target, call.request.method)
            lane = Lane([self._peer(member) for member in leavers]) if leavers else lane
        if call.key is not None and lane.peers:
            # One lane for all of a replica's keyed calls keeps them in order across methods.
            member = balance.pinned([peer.member for peer in lane.peers], call.key)
            lane = self._pinned.get(member.id) or Lane([self._peer(member)])
            self._pinned[member.id] = lane
        first = first or (call.parent is not None and call.key is None)
        if (lane.waiting and not first) or not self._try(call, lane, monotonic()):
            call.lane = lane
            lane.waiting[call.id] = call
            if first:
                lane.waiting.move_to_end(call.id, last=False)
            self._backlog[lane] = None

    def _try(self, call: OpenCall, lane: Lane, now: float) -> bool:
        peers, request = lane.peers, call.request
        size = len(request.payload)
        if len(peers) == 1 and peers[0].has_room(now):
            peer = peers[0]
        elif found := balance.least_loaded(
            peers, turn=lane.turn, nested=bool(call.parent), now=now
        ):
            peer = found
            lane.turn += 1
            if len(peers) > 1 and call.offers < balance.MOST_OFFERS and size < balance.CHEAP:
                request.max_load = peer.tolerated_load(now=now)
        else:
            return False
        member = peer.member
        request.receiver, request.incarnation = member.id, member.incarnation
        request.timestamp = time.time()
        if call.deadline != now + DEFAULT_TIMEOUT:
            if call.allowance:
                call.deadline, call.allowance = now + call.allowance, 0.0
            request.time_left = call.deadline - now
        call.peer, call.sent_at = peer, now
        peer.mine += 1
        peer.my_bytes += size
        self._send(request)
        return True

    def _lift(self, call: OpenCall) -> None:
        """Take a call off its replica, or out of its lane."""
        if peer := call.peer:
            peer.mine -= 1
            peer.my_bytes -= len(call.request.payload)
            call.peer = None
            if self._backlog and not self._pumping:
                self._pumping = True
                self._node.services.soon(self._pump)
        elif call.lane:
            del call.lane.waiting[call.id]
            call.lane = None

    def _forget(self, call: OpenCall) -> None:
        del self.calls[call.id]
        if self._node.tracer:
            self._node.tracer.end(call.request, call.future)
        self._lift(call)
        if call.parent and call.parent.nested:
            call.parent.nested.discard(call)

    def _fail(self, call: OpenCall, error: BaseException) -> None:
        self.drop(call)
        if not call.future.done():
            call.future.set_exception(error)

    def _pump(self) -> None:
        self._pumping, now = False, monotonic()
        for lane in list(self._backlog):
            while lane.waiting and self._try(call := next(iter(lane.waiting.values())), lane, now):
                del lane.waiting[call.id]
                call.lane = None
                self._backlog.move_to_end(lane)
            if not lane.waiting:
                del self._backlog[lane]
            for peer in lane.peers:
                if peer.paused_until > now:
                    self._unpause.set(peer.paused_until)

    def _place_again(self, call: OpenCall, *, first: bool) -> None:
        # The request may still be in an outbox, which must not see it change.
        call.request = replace(call.request, max_load=None)
        try:
            route = call.target, call.request.method
            self._place(call, self._lanes.get(route) or self._open_lane(*route), first=first)
        except CoveyError as error:
            self._fail(call, error)

    def _failed(self, call: OpenCall, response: Envelope) -> None:
        self._forget(call)
        try:
            error = decode(response.payload, Failure).error(response.sender)
        except InvalidPayload as unreadable:
            error = unreadable
        self._fail(call, self._timed_out(call) if monotonic() >= call.deadline else error)

    def _given_back(self, call: OpenCall, peer: Peer, load: int) -> None:
        if call.request.resent and _at_most_once(call, peer):
            return  # another copy may yet be accepted there, so it stays, and polls go on
        now = monotonic()
        self._lift(call)
        peer.reported(load, now=now)
        call.offers += 1
        if call.request.max_load is None:
            peer.paused_until = now + balance.FULL_PAUSE
            self._unpause.set(peer.paused_until)
        self._place_again(call, first=True)

    def _resend(self, call: OpenCall, peer: Peer) -> None:
        if call.received:
            self._fail(call, _interrupted(call, peer))
            return
        request = call.request = copy(call.request)
        request.resent, request.max_load = True, None
        request.time_left = call.deadline - monotonic()
        self._send(request)

    def _view_changed(self) -> None:
        view, lanes = self._node.registry.view, list(self._backlog)
        waiting = [call for lane in lanes for call in lane.waiting.values()]
        self._peers = {id: peer for id, peer in self._peers.items() if view.holds(peer.member)}
        self._lanes, self._pinned = {}, {}
        self._backlog.clear()
        moved: Counter[str] = Counter()
        for call in list(self.calls.values()):
            if (peer := call.peer) and not view.holds(peer.member):
                record = view.members.get(peer.member.id)
                crashed = record is not None and record.state != "stopped"
                moved[peer.member.id] += self._reassign(call, peer, crashed=crashed)
        for call in waiting:
            self._lift(call)
            self._place_again(call, first=False)
        for member, count in (+moved).items():
            self._node.events.emit("reassigned", member=member, calls=count)
        self._poll_soon()

    def _reassign(self, call: OpenCall, lost: Peer, *, crashed: bool) -> bool:
        self._lift(call)
        # Suspect work says when it starts, so a death while it only queued is not held against it.
        if crashed and (call.started or len(call.lost_on) < SUSPECT_CRASHES):
            call.lost_on += (lost.member.id,)
        if call.received:
            self._fail(call, _interrupted(call, lost))
        elif _at_most_once(call, lost):
            message = (
                f"{call} was bound to {lost.member.id}, which was lost, so it may or may not have "
                "run. Check its effect before you call again."
            )
            self._fail(call, OutcomeUnknown(message))
        elif len(call.lost_on) >= MOST_CRASHES:
            self._fail(call, CrashLimit(str(call), call.lost_on))
        else:
            request = call.request = copy(call.request)
            request.attempt += 1
            request.crashes, request.resent = len(call.lost_on), False
            call.started, call.offers = False, 0
            self._place_again(call, first=False)
            return True
        return False

    def _expire(self, now: float) -> None:
        for call in [call for call in self.calls.values() if call.deadline <= now]:
            if call.allowance and call.lane and call.lane.peers:
                call.deadline = now + call.allowance
            else:
                self._fail(call, self._timed_out(call))
        if self.calls:
            self._deadlines.set(min(call.deadline for call in self.calls.values()))

    def _timed_out(self, call: OpenCall) -> CallTimeout:
        if call.lane and not call.lane.peers:
            return CallTimeout(f"{call} timed out with no replica ready. Start one.")
        if call.lane:
            return CallTimeout(f"{call} timed out waiting for a free slot. Add replicas.")
        return CallTimeout(f"{call} timed out on {call.request.receiver}. Raise `timeout`.")

    def _poll_soon(self) -> None:
        self._poll_pause = 0.0
        self._polls.set(0)

    def _poll(self, now: float) -> None:
        overdue: defaultdict[Peer, list[OpenCall]] = defaultdict(list)
        for call in self.calls.values():
            if call.peer and now - call.sent_at >= self._poll_pause:
                overdue[call.peer].append(call)
        for peer, calls in overdue.items():
            self._ask_about(peer, calls)
        self._poll_pause = min(max(2 * self._poll_pause, POLL_SOON), POLL_EVERY)
        if self.calls:
            self._polls.set(now + self._poll_pause)

    def _ask_about(self, peer: Peer, calls: list[OpenCall], *, repeat: bool = False) -> None:
        progress = {call.id: (call.request.attempt, call.received, call.taken) for call in calls}
        action: Action = "repeat" if repeat else "poll"
        self._tell(peer.member, action, next(self._node.ids), Raw(encode(progress)))

    def _tell(
        self, member: Member, action: Action, id: str, payload: Raw = NULL, *, seq: int = 0
    ) -> None:
        notice = Envelope(self._node.me, member.id, "request", payload, time.time(), id)
        notice.action, notice.incarnation, notice.seq = action, member.incarnation, seq
        self._send(notice)


def _checked_key(key: str) -> str:
    if not isinstance(key, str) or len(key) > MAX_KEY:
        raise InvalidName(f"{key!r:.80} is not a key. Give text of up to {MAX_KEY} characters.")
    encode(key)
    return key


def _at_most_once(call: OpenCall, peer: Peer) -> bool:
    method = peer.member.methods.get(call.request.method)
    return method is not None and method.at_most_once


def _interrupted(call: OpenCall, peer: Peer) -> StreamInterrupted:
    return StreamInterrupted(
        f"{call} lost {peer.member.id} after {call.received} chunks. "
        "Start the stream again; it will begin from its first chunk."
    )
