"""Carries envelopes along the topology, one edge at a time."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Protocol, Self

from msgspec.structs import replace

from covey.protocol import Envelope, InvalidEnvelope, Subjects, decode_envelopes, encode_envelopes
from covey.protocol.envelope import VERSION, encode_head
from covey.protocol.limits import LARGE, MIB
from covey.protocol.names import is_name
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.framing import PART, Assembler, frames, large_frames
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.counters import Stats, Traffic
from covey.topologies import Routes

# NATS disconnects a subscriber that falls far behind. For backpressure, a link asks for a receipt
# after each half mebibyte, and stops sending while too many receipts are outstanding.
_RECEIPT_EVERY, _MOST_OWED, _RECEIPT_WITHIN = MIB // 2, 4, 15.0
_MOST_REMEMBERED = 4096
# A batch this long is sent at once, so the receiver can start on it. So is a large payload.
_BATCH = 128
# The header of a message whose envelopes all go one way: their receiver, type and number, and the
# relays that have passed it on unread. For a few envelopes, it costs more than it saves.
THROUGH, _WORTH_PASSING = "Covey-Through", 8
_THROUGH = re.compile(r"([\w-]{1,64}) (request|response|broadcast) (\d{1,6}) (\d{1,6})").fullmatch
_WAY = attrgetter("receiver", "type")
# A shared envelope names all its receivers to each, so its cost grows with their square.
_MOST_SHARING = 64


# These take an envelope and the neighbour it came from; a neighbour and what is bound for it;
# and a message's source, target and envelopes.
Receiver = Callable[[Envelope, str], None]
Transmitter = Callable[[str, list[Envelope]], None]
TrafficListener = Callable[[str, str, list[Envelope]], None]


class Routing(Protocol):
    """What links need to know about a fleet's membership."""

    @property
    def members(self) -> Collection[str]: ...

    @property
    def dead(self) -> Collection[str]: ...

    @property
    def routes(self) -> Routes: ...

    def lost_since(self, earlier: Self, /) -> Iterable[str]: ...


@dataclass(slots=True)
class _Link:
    subject: str
    unreceipted: int = 0
    owed: int = 0
    held: deque[tuple[bytes, dict[str, str] | None]] = field(default_factory=deque)


class Links:
    """Sends what is bound for one neighbour in one turn of the loop together."""

    def __init__(
        self, connection: Connection, subjects: Subjects, me: str, view: Routing, stats: Stats
    ) -> None:
        self.me = me
        self._deliver: Receiver = lambda envelope, via: None
        self._outgoing: Transmitter = self.transmit
        self._taps: list[TrafficListener] = []
        self._connection, self._subjects, self._stats = connection, subjects, stats
        self._view = view
        self._hops: dict[str, str] = {}
        self._outbox: dict[str, list[Envelope]] = {}
        self._flush_due = self._shared = self._intercepted = False
        self._links: dict[str, _Link] = {}
        self._assembler = Assembler()

    async def start(self) -> None:
        await self._connection.subscribe(self._subjects.hop(self.me, "*"), self._receive)

    async def join(self, role: str) -> None:
        """Also receive what is shared among the members of `role`."""
        await self._connection.subscribe(self._subjects.role(role, "*"), self._receive_shared)

    def deliver_to(self, receiver: Receiver) -> Callable[[], None]:
        """Hand arriving envelopes to `receiver`. Returns what restores the previous receiver."""
        previous, self._deliver = self._deliver, receiver

        def restore() -> None:
            self._deliver = previous

        return restore

    def intercept(self, interceptor: Transmitter) -> None:
        """Hand outgoing envelopes to `interceptor`, which must pass them on to `transmit`."""
        self._outgoing, self._intercepted = interceptor, True

    def on_traffic(self, listener: TrafficListener) -> Callable[[], None]:
        """Report what this node sends, and what clients send it. Returns what stops that."""
        self._taps.append(listener)
        return partial(self._taps.remove, listener)

    @property
    def tap(self) -> TrafficListener | None:
        """While anyone listens, the function that reports traffic that came by another way."""
        return self._tell_taps if self._taps else None

    def reroute(self, view: Routing) -> None:
        for member in view.lost_since(self._view):
            if link := self._links.pop(member, None):
                link.held.clear()
        self._view, self._hops = view, {}

    def send(self, envelope: Envelope) -> None:
        hop = self._hops.get(envelope.receiver) or self._find_hop(envelope.receiver)
        if (queued := self._outbox.get(hop)) is None:
            queued = self._outbox[hop] = []
            self._flush_soon()
        queued.append(envelope)
        if (len(queued) >= _BATCH or len(envelope.payload) > LARGE) and hop != self.me:
            self._outgoing(hop, self._outbox.pop(hop))
            self._connection.flush()

    def share(self, envelope: Envelope, role: str, neighbours: list[str]) -> bool:
        """Send to `neighbours` in one publish, or return False if a message each is better.

        It is when there are others to batch with or to stay behind, or a receipt is due.
        """
        if self._shared or self._outbox or self._taps or self._intercepted:
            return False
        if not 1 < len(neighbours) <= _MOST_SHARING or len(envelope.payload) > LARGE:
            return False
        line = encode_envelopes([replace(envelope, receiver="*", targets=tuple(neighbours))])
        links, size = [], len(line)
        for hop in neighbours:
            link = self._links.get(hop) or self._open(hop)
            if not link or link.held or link.unreceipted + size >= _RECEIPT_EVERY:
                return False
            links.append(link)
        if size > self._connection.max_message:
            return False
        self._connection.publish(self._subjects.role(role, self.me), line)
        self._connection.flush()
        for hop, link in zip(neighbours, links, strict=True):
            link.unreceipted += size
            self._stats.sent[hop].add(envelope.type, 1, size)
        self._shared = True
        self._flush_soon()
        return True

    def may_pass(self, envelope: Envelope) -> bool:
        """Count a hop. While views differ, routes can form a loop; this is what ends it."""
        envelope.hops += 1
        if envelope.hops > len(self._view.members) + 2:
            self._stats.refused["looped"] += 1
            return False
        return True

    @property
    def holding(self) -> bool:
        return bool(self._outbox) or any(link.held for link in self._links.values())

    def flush(self) -> None:
        outbox, self._outbox, self._flush_due = self._outbox, {}, False
        self._shared = False
        mine = outbox.pop(self.me, ())
        for hop, envelopes in outbox.items():
            self._outgoing(hop, envelopes)
        self._connection.flush()
        # Local envelopes go last, because replies to them must not overtake the others.
        for envelope in mine:
            self._deliver(envelope, self.me)

    def _tell_taps(self, source: str, target: str, envelopes: list[Envelope]) -> None:
        for listener in self._taps.copy():
            listener(source, target, envelopes)

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._connection.services.soon(self.flush)

    def _find_hop(self, receiver: str) -> str:
        if len(self._hops) > _MOST_REMEMBERED:
            self._hops.clear()
        hop = self._hops[receiver] = self._view.routes.next_hop(self.me, receiver)
        return hop

    def _open(self, hop: str) -> _Link | None:
        if not is_name(hop):
            self._stats.refused["misaddressed"] += 1
            return None
        if len(self._links) > _MOST_REMEMBERED:
            self._links = {peer: link for peer, link in self._links.items() if link.owed}
        link = self._links[hop] = _Link(self._subjects.hop(hop, self.me))
        return link

    def transmit(self, hop: str, envelopes: list[Envelope]) -> None:
        """Put envelopes on the bus now, past the outbox and any interceptor."""
        if not (link := self._links.get(hop) or self._open(hop)):
            return
        if self._taps:
            self._tell_taps(self.me, hop, envelopes)
        traffic, limit = self._traffic_to(hop), self._connection.max_message
        # `send` ends a batch at a large payload, so only the last can be one.
        last = envelopes[-1]
        if is_large := len(last.payload) > LARGE:
            envelopes = envelopes[:-1]
        if envelopes:
            traffic.count(envelopes, lines := encode_envelopes(envelopes))
            if len(lines) > limit:
                link.held.extend(_labelled(frames(lines, limit)))
            elif last.receiver != hop and len(envelopes) >= _WORTH_PASSING:
                link.held.append((lines, _through(envelopes)))
            else:
                link.held.append((lines, None))
        if is_large:
            head = encode_head(last)
            traffic.add(last.type, 1, len(head) + len(last.payload))
            link.held.extend(_labelled(large_frames(head, last.payload, limit)))
        self._release(link)

    def _traffic_to(self, hop: str) -> Traffic:
        return self._stats.sent[hop if hop in self._view.members else "client"]

    def _release(self, link: _Link) -> None:
        while link.held and link.owed < _MOST_OWED:
            data, headers = link.held.popleft()
            link.unreceipted += len(data)
            if link.unreceipted < _RECEIPT_EVERY:
                self._connection.publish(link.subject, data, "", headers)
                continue
            link.unreceipted = 0
            link.owed += 1
            self._connection.request(
                link.subject, data, headers=headers, timeout=_RECEIPT_WITHIN
            ).add_done_callback(partial(self._receipted, link))

    def _receipted(self, link: _Link, receipt: asyncio.Future[BusMessage]) -> None:
        receipt.exception()  # If the message was lost, its caller resends it.
        link.owed -= 1
        self._release(link)

    def _receive(self, message: BusMessage) -> None:
        if message.reply:
            self._connection.publish(message.reply)
        via = message.subject.rpartition(".")[2]
        if via in self._view.dead:
            self._stats.refused["late"] += 1
            return
        through = _THROUGH(message.headers.get(THROUGH, "")) if message.headers else None
        if through and self._pass_unread(message.data, via, through):
            return
        envelopes = self._read(message, via)
        if through and through[1] != self.me:
            for envelope in envelopes:
                envelope.hops += int(through[4])
        for envelope in envelopes:
            if envelope.version > VERSION:
                self._stats.refused["malformed"] += 1
            elif envelope.receiver == self.me:
                self._deliver(envelope, via)
            elif self.may_pass(envelope):
                self._stats.relayed += 1
                self.send(envelope)
        # This runs after the tasks just woken, so what they send leaves a turn sooner.
        self._flush_soon()

    def _receive_shared(self, message: BusMessage) -> None:
        via = message.subject.rpartition(".")[2]
        if via in self._view.dead:
            self._stats.refused["late"] += 1
            return
        for envelope in decode_envelopes(message.data)[0]:
            if self.me in envelope.targets and envelope.version <= VERSION:
                envelope.receiver, envelope.targets = self.me, (self.me,)
                self._note_arrival(via, [envelope], message.data)
                self._deliver(envelope, via)
        self._flush_soon()

    def _pass_unread(self, data: bytes, via: str, through: re.Match[str]) -> bool:
        """Relay a message as it is. False if it must be read after all."""
        receiver, type, count, hops = through[1], through[2], int(through[3]), int(through[4]) + 1
        if receiver == self.me or self._taps or self._intercepted:
            return False
        if hops > len(self._view.members) or len(data) > self._connection.max_message:
            return False
        hop = self._hops.get(receiver) or self._find_hop(receiver)
        if hop == self.me or not (link := self._links.get(hop) or self._open(hop)):
            return False
        if earlier := self._outbox.pop(hop, None):
            self.transmit(hop, earlier)
        if via not in self._view.members:
            self._stats.from_clients.add(type, count, len(data))
        self._traffic_to(hop).add(type, count, len(data))
        self._stats.relayed += count
        onward = None if hop == receiver else {THROUGH: f"{receiver} {type} {count} {hops}"}
        link.held.append((data, onward))
        self._release(link)
        self._connection.flush()
        return True

    def _read(self, message: BusMessage, via: str) -> list[Envelope]:
        data: bytes | None = message.data
        if message.headers and (label := message.headers.get(PART)):
            try:
                data = self._assembler.add(
                    via, label, message.data, now=self._connection.services.clock.monotonic()
                )
            except InvalidEnvelope:
                self._stats.refused["malformed"] += 1
                return []
        envelopes, refused = decode_envelopes(data or b"")
        if refused:
            self._stats.refused["malformed"] += len(refused)
        if data:
            self._note_arrival(via, envelopes, data)
        return envelopes

    def _note_arrival(self, via: str, envelopes: list[Envelope], data: bytes) -> None:
        if via not in self._view.members:
            self._stats.from_clients.count(envelopes, data)
            if self._taps:
                self._tell_taps(via, self.me, envelopes)


def _labelled(parts: Iterable[tuple[bytes, str]]) -> list[tuple[bytes, dict[str, str] | None]]:
    return [(part, {PART: label} if label else None) for part, label in parts]


def _through(envelopes: list[Envelope]) -> dict[str, str] | None:
    (receiver, type), *others = set(map(_WAY, envelopes))
    if others or not is_name(receiver):
        return None
    return {THROUGH: f"{receiver} {type} {len(envelopes)} 0"}
