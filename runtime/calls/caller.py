"""Places calls on replicas and sees each through to one answer or one error.

This is the I/O shell around the state machine in lifecycle.py.

The bus may lose any message, so the caller polls about calls that stay open. A replica answers
"unknown" if the request never reached it, and "sent" if its answer or chunks have already left.
That reply travels behind them, so the caller asks again only for what is lost, not what is slow.
"""

import asyncio
import math
from collections import Counter, OrderedDict, defaultdict
from copy import copy
from itertools import islice
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from covey.protocol import (
    ActorMismatch,
    BusError,
    CoveyError,
    Envelope,
    Failure,
    InvalidPayload,
    Member,
    Method,
    decode,
    encode,
)
from covey.protocol.envelope import Action
from covey.protocol.limits import DEFAULT_TIMEOUT
from covey.protocol.members import DELETE_ACTOR
from covey.protocol.payloads import NULL, encode_for_bus
from covey.runtime.calls import balance
from covey.runtime.calls.balance import Peer
from covey.runtime.calls.call import CallQueue, OpenCall, StreamCall, inherit, seconds
from covey.runtime.calls.ordering import CallOrder, check_key, needs_key
from covey.runtime.core.job import MOST_PASSIVE, current_job
from covey.runtime.core.timers import Alarm
from covey.runtime.membership.demand import REPORT_EVERY, report_waiting
from covey.runtime.membership.node import Node

# After a change, polls start at once and slow down from the first interval to the second.
POLL_SOON, POLL_EVERY = 0.04, 1.0
_REPORT_AFTER = 0.5

_WRITES = Method(actor=True)

C = TypeVar("C", bound=OpenCall)


class Caller:
    def __init__(self, node: Node) -> None:
        self._node, self._send = node, node.links.send
        self._me, self._tracer = node.me, node.tracer
        self._now, self._wall = node.services.clock.monotonic, node.services.clock.wall
        self._check_loop = node.services.check_loop
        self._create_future = node.services.loop.create_future
        self.calls: dict[str, OpenCall] = {}
        self._peers: dict[str, Peer] = {}
        self._queues: dict[tuple[str, str], CallQueue] = {}
        self._pinned: dict[Peer, CallQueue] = {}
        self._backlog: OrderedDict[CallQueue, None] = OrderedDict()
        self._order = CallOrder(node.services.system.token(8))
        self._dispatch_due = False
        self._closed: CoveyError | None = None
        self._deadlines = Alarm(node.services, self._expire)
        self._polls = Alarm(node.services, self._poll)
        self._unpause = Alarm(node.services, lambda now: self._dispatch())
        self._reports = Alarm(node.services, self._report_backlog)
        self._poll_pause = POLL_EVERY
        # This runs one turn of the loop later, so that answers already received are read first.
        node.registry.on_change(lambda view: node.services.soon(self._view_changed))
        node.connection.on_reconnect(self._poll_soon)
        node.commands.register("awaiting", self._awaiting)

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
        self._check_loop()
        if self._closed:
            raise self._closed.with_traceback(None)  # or each refusal would lengthen it
        try:
            queue = self._queues[target, method]
        except (KeyError, TypeError):
            queue = self._open_queue(target, method)
        id, now = next(self._node.ids), self._now()
        request = Envelope(self._me, target, "request", Raw(payload), 0, id, method)
        if idempotency_key:
            request.idempotency_key = check_key(idempotency_key)
        if key is not None:
            request.key = check_key(key)
        elif queue.to_actors:
            raise needs_key(target, method)
        if kind is StreamCall:
            request.action = "stream"
        call = kind(id, target, request, self._create_future(), now + DEFAULT_TIMEOUT, key)
        if timeout is not None or current_job.get():
            call.deadline, call.parent = inherit(request, timeout, call, now)
        if self._tracer:
            self._tracer.begin(request)
        if not self.calls:
            self._polls.set(now + POLL_EVERY)
        self.calls[id] = call
        if call.deadline < self._deadlines.at:
            self._deadlines.set(call.deadline)
        if key is not None or queue.waiting or not self._try_send(call, queue, now):
            self._place(call, queue)
        return call

    def open_mapped(
        self, target: str, method: str, payload: Any, timeout: float | None
    ) -> OpenCall:
        """Start one call of a map. A map reads ahead, so the timeout starts when it is sent."""
        try:
            data = encode_for_bus(payload)
        except CoveyError as error:
            request = Envelope(self._me, target, "request", NULL, 0, "", method)
            refused = OpenCall("", target, request, self._create_future(), 0, None)
            refused.future.set_exception(error)
            return refused
        call = self.open(OpenCall, target, method, data, None, timeout)
        if call.state == "queued" and not call.parent:
            call.allowance = seconds(timeout)
        return call

    def take(self, call: StreamCall) -> Raw:
        """A stream's next chunk. Taking chunks is what lets the producer go on."""
        chunk, owed = call.take()
        if owed and call.peer:
            self._send_control(call.peer.member, "credit", call.id, seq=call.taken)
        return chunk

    def drop(self, call: OpenCall) -> None:
        """Give up on a call, and cancel its handler."""
        if call.id in self.calls:
            if peer := call.peer:
                self._send_control(peer.member, "cancel", call.id)
                peer.dropped_bytes += len(call.request.payload)
                if peer.dropped_bytes >= balance.MOST_BYTES:
                    peer.dropped_bytes, peer.paused_until = 0, math.inf
                    self._node.services.spawn(self._resume_once_reading(peer))
            self._close_call(call)

    def capacity(self, target: str, method: str) -> int:
        queue = self._queues.get((target, method)) or self._open_queue(target, method)
        return sum(peer.member.concurrency + peer.ahead for peer in queue.peers)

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
            self._close_call(call)
            peer.answered(response.load, call.sent_at, self._now(), self._dispatch_due)
            if not call.future.done():
                call.future.set_result(response.payload)
        elif status == "chunk":
            if response.seq == call.received + 1 and isinstance(call, StreamCall):
                call.arrived(response.payload)
        elif status == "error" and response.seq == call.received:
            self._on_error(call, peer, response)
        elif status == "started":
            call.advance("start")
        elif status == "busy":
            self._on_busy(call, peer, response.load)
        elif status == "unknown":
            self._resend(call, peer)
        elif status == "sent" and response.seq > call.received:
            self._send_poll(peer, [call], repeat=True)

    def _awaiting(self, member: str) -> int:
        names = (member, f"{member} actors")
        return sum(self._peers[name].mine for name in names if name in self._peers)

    async def _resume_once_reading(self, peer: Peer) -> None:
        """Pause a replica until it answers, so that retries do not pile up while it is blocked."""
        node = self._node
        while (view := node.registry.view).holds(peer.member):
            try:
                for member in view.routes.path(node.me, peer.member.id)[1:]:
                    await node.command(member, "ping")
                break
            except BusError:
                await asyncio.sleep(balance.FULL_PAUSE)
        peer.paused_until = 0.0
        self._dispatch()

    def _open_queue(self, target: str, method: str) -> CallQueue:
        peers = [self._peer(m, method) for m in self._node.registry.view.workers(target, method)]
        queue = self._queues[target, method] = CallQueue(peers)
        queue.to_actors = bool(peers) and all(peer.actors for peer in peers)
        return queue

    def _peer(self, member: Member, method: str) -> Peer:
        """Calls that hold no slot are counted apart, so that they keep no others waiting.

        So are calls to actors, which hold none while they wait for their keys.
        """
        name, offered = member.id, member.methods.get(method)
        actors = offered.actor if offered else method == DELETE_ACTOR
        if actors or (offered and offered.passive):
            name += " actors" if actors else " passive"
            member = replace(member, concurrency=MOST_PASSIVE)
        peer = self._peers.get(name)
        if peer is None or peer.member.incarnation != member.incarnation:
            peer = self._peers[name] = Peer(member, actors=actors)
        return peer

    def _place(self, call: OpenCall, queue: CallQueue, *, first: bool = False) -> None:
        if call.parent and not queue.peers:
            leavers = self._node.registry.view.leavers(call.target, call.request.method)
            queue = (
                CallQueue([self._peer(m, call.request.method) for m in leavers])
                if leavers
                else queue
            )
        if call.key is not None and queue.peers:
            # One queue for all of a replica's keyed calls keeps them in order across methods.
            peers = (call.unfit and _fit_for(call, queue.peers)) or queue.peers
            peer = peers[0] if len(peers) == 1 else balance.pinned_peer(peers, call.key)
            queue = self._pinned.get(peer) or self._pinned.setdefault(peer, CallQueue([peer]))
        first = first or (call.parent is not None and call.key is None)
        if (queue.waiting and not first) or not self._try_send(call, queue, self._now()):
            call.advance("enqueue")
            call.queue = queue
            queue.waiting[call.id] = call
            if first:
                queue.waiting.move_to_end(call.id, last=False)
            if queue not in self._backlog:
                self._backlog[queue] = None
                # A role with no replica is asked for at once. A busy one may have room soon.
                self._reports.set(self._now() + (_REPORT_AFTER if queue.peers else 0))

    def _report_backlog(self, now: float) -> None:
        waiting: Counter[str] = Counter()
        for queue in self._backlog:
            for call in islice(queue.waiting.values(), 1):
                waiting[call.target] += len(queue.waiting)
        report_waiting(self._node, self._me, waiting)
        if waiting:
            self._reports.set(now + REPORT_EVERY)

    def _try_send(self, call: OpenCall, queue: CallQueue, now: float) -> bool:
        peers, request = queue.peers, call.request
        size = len(request.payload)
        if len(peers) == 1 and peers[0].has_room(now):
            peer = peers[0]
        elif found := balance.least_loaded(
            peers, turn=queue.turn, nested=bool(call.parent), now=now
        ):
            peer = found
            queue.turn += 1
            if len(peers) > 1 and call.offers < balance.MOST_OFFERS and size < balance.CHEAP:
                request.max_load = peer.tolerated_load(now=now)
        else:
            return False
        member = peer.member
        request.receiver, request.incarnation = member.id, member.incarnation
        request.timestamp = self._wall()
        if peer.actors and call.key is not None:
            if request.place:
                request.place = self._order.again((call.target, call.key), request.place)
            elif not member.methods.get(request.method, _WRITES).read_only:
                request.place = self._order.first((call.target, call.key))
        if call.deadline != now + DEFAULT_TIMEOUT:
            if call.allowance:
                call.deadline, call.allowance = now + call.allowance, 0.0
            request.time_left = call.deadline - now
        call.state, call.peer, call.sent_at = "sent", peer, now
        peer.mine += 1
        peer.my_bytes += size
        self._send(request)
        return True

    def _detach(self, call: OpenCall) -> None:
        """Take a call off its replica, or out of its queue."""
        if peer := call.peer:
            peer.mine -= 1
            peer.my_bytes -= len(call.request.payload)
            call.peer = None
            if self._backlog and not self._dispatch_due:
                self._dispatch_due = True
                self._node.services.soon(self._dispatch)
        elif call.queue:
            del call.queue.waiting[call.id]
            call.queue = None

    def _close_call(self, call: OpenCall) -> None:
        del self.calls[call.id]
        call.state = "closed"
        if place := call.request.place:
            self._order.close((call.target, call.key or ""), place)
        if self._tracer:
            self._tracer.end(call.request, call.future)
        self._detach(call)
        if call.parent and call.parent.nested:
            call.parent.nested.discard(call)

    def _fail(self, call: OpenCall, error: BaseException) -> None:
        self.drop(call)
        if not call.future.done():
            call.future.set_exception(error)

    def _dispatch(self) -> None:
        self._dispatch_due, now = False, self._now()
        for queue in list(self._backlog):
            while queue.waiting and self._try_send(
                call := next(iter(queue.waiting.values())), queue, now
            ):
                del queue.waiting[call.id]
                call.queue = None
                self._backlog.move_to_end(queue)
            if not queue.waiting:
                del self._backlog[queue]
            for peer in queue.peers:
                if peer.paused_until > now:
                    self._unpause.set(peer.paused_until)

    def _place_again(self, call: OpenCall, *, first: bool) -> None:
        # The request may still be in an outbox, which must not see it change.
        call.request = replace(call.request, max_load=None)
        try:
            route = call.target, call.request.method
            self._place(call, self._queues.get(route) or self._open_queue(*route), first=first)
        except CoveyError as error:
            self._fail(call, error)

    def _on_error(self, call: OpenCall, peer: Peer, response: Envelope) -> None:
        try:
            error = decode(response.payload, Failure).error(response.sender)
        except InvalidPayload as unreadable:
            error = unreadable
        if peer.actors and isinstance(error, ActorMismatch) and self._try_other_code(call, peer):
            return
        self._close_call(call)
        self._fail(call, call.timed_out() if self._now() >= call.deadline else error)

    def _try_other_code(self, call: OpenCall, peer: Peer) -> bool:
        """In a roll, the old code cannot load an actor that the new code has given a field."""
        call.unfit += (peer.member.code_version,)
        replicas = self._node.registry.view.roles.get(call.target, ())
        if not any(
            replica.state == "ready"
            and replica.code_version not in call.unfit
            and replica.offers(call.request.method)
            for replica in replicas
        ):
            return False
        if call.advance("busy") != "unplaced":
            return False
        self._detach(call)
        self._place_again(call, first=False)
        return True

    def _on_busy(self, call: OpenCall, peer: Peer, load: int) -> None:
        if call.request.resent and call.at_most_once(peer):
            return  # The replica may yet accept another copy, so the call stays there.
        if call.advance("busy") != "unplaced":
            return
        now = self._now()
        self._detach(call)
        peer.reported(load, now=now)
        call.offers += 1
        if call.request.max_load is None:
            peer.paused_until = now + balance.FULL_PAUSE
            self._unpause.set(peer.paused_until)
        self._place_again(call, first=True)

    def _resend(self, call: OpenCall, peer: Peer) -> None:
        if call.advance("unknown") == "interrupted":
            self._fail(call, call.failure(peer))
            return
        request = call.request = copy(call.request)
        request.resent, request.max_load = True, None
        if request.place:
            request.place = self._order.again((call.target, call.key or ""), request.place)
        request.time_left = call.deadline - self._now()
        self._send(request)

    def _view_changed(self) -> None:
        view, queues = self._node.registry.view, list(self._backlog)
        waiting = [call for queue in queues for call in queue.waiting.values() if call.key is None]
        # A key's calls may wait in the queues of several methods, and must keep their order.
        waiting += [call for call in self.calls.values() if call.queue and call.key is not None]
        self._peers = {id: peer for id, peer in self._peers.items() if view.holds(peer.member)}
        self._queues, self._pinned = {}, {}
        self._backlog.clear()
        moved: Counter[str] = Counter()
        for call in list(self.calls.values()):
            if (peer := call.peer) and not view.holds(peer.member):
                record = view.members.get(peer.member.id)
                crashed = record is not None and record.state != "stopped"
                moved[peer.member.id] += self._reassign(call, peer, crashed=crashed)
        for call in waiting:
            call.advance("dequeue")
            self._detach(call)
            self._place_again(call, first=False)
        for member, count in (+moved).items():
            self._node.events.emit("reassigned", member=member, calls=count)
        self._poll_soon()

    def _reassign(self, call: OpenCall, lost: Peer, *, crashed: bool) -> bool:
        self._detach(call)
        if error := call.lose(lost, crashed=crashed):
            self._fail(call, error)
        else:
            self._place_again(call, first=False)
        return error is None

    def _expire(self, now: float) -> None:
        for call in [call for call in self.calls.values() if call.deadline <= now]:
            if call.allowance and call.queue and call.queue.peers:
                call.deadline = now + call.allowance
            else:
                self._fail(call, call.timed_out())
        if self.calls:
            self._deadlines.set(min(call.deadline for call in self.calls.values()))

    def _poll_soon(self) -> None:
        self._poll_pause = 0.0
        self._polls.set(0)

    def _poll(self, now: float) -> None:
        overdue: defaultdict[Peer, list[OpenCall]] = defaultdict(list)
        for call in self.calls.values():
            if call.peer and now - call.sent_at >= self._poll_pause:
                overdue[call.peer].append(call)
        for peer, calls in overdue.items():
            self._send_poll(peer, calls)
        self._poll_pause = min(max(2 * self._poll_pause, POLL_SOON), POLL_EVERY)
        if self.calls:
            self._polls.set(now + self._poll_pause)

    def _send_poll(self, peer: Peer, calls: list[OpenCall], *, repeat: bool = False) -> None:
        progress = {call.id: (call.request.attempt, call.received, call.taken) for call in calls}
        action: Action = "repeat" if repeat else "poll"
        self._send_control(peer.member, action, next(self._node.ids), Raw(encode(progress)))

    def _send_control(
        self, member: Member, action: Action, id: str, payload: Raw = NULL, *, seq: int = 0
    ) -> None:
        notice = Envelope(self._me, member.id, "request", payload, self._wall(), id)
        notice.action, notice.incarnation, notice.seq = action, member.incarnation, seq
        self._send(notice)


def _fit_for(call: OpenCall, peers: list[Peer]) -> list[Peer]:
    return [peer for peer in peers if peer.member.code_version not in call.unfit]
