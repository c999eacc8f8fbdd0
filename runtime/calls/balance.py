"""Decides which replica gets a call, and when the call must wait its turn instead."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from covey.protocol import Member
from covey.protocol.limits import MIB

# What a replica said about its load is trusted for this long.
FRESH_FOR = 0.5
MOST_BYTES = 128 * MIB
# While answers come this quickly, calls are pipelined beyond the free slots to hide the round trip.
QUICK, MOST_AHEAD = 0.1, 1984
FULL_PAUSE = 0.05
# A call is offered to this many replicas at most, and only while it is cheap to send again.
MOST_OFFERS, CHEAP = 8, 64_000


@dataclass(slots=True, eq=False)
class Peer:
    """One caller's knowledge of one replica."""

    member: Member
    # This caller's calls there, and their size. `others` is the load from all other callers.
    mine: int = 0
    my_bytes: int = 0
    others: int = 0
    heard_at: float = -FRESH_FOR
    # How many calls may be pipelined beyond the replica's slots.
    ahead: int = 0
    paused_until: float = 0.0
    # The size of the calls that were given up, which may still be queued on their way there.
    dropped_bytes: int = 0
    # Whether these are calls to actors.
    actors: bool = False

    def reported(self, load: int, *, now: float) -> None:
        self.others = load - self.mine if load > self.mine else 0
        self.heard_at = now

    def answered(self, load: int, sent_at: float, now: float, calls_wait: bool) -> None:
        self.others = load - self.mine if load > self.mine else 0
        self.heard_at = now
        if now - sent_at > QUICK:
            self.ahead //= 2
        elif calls_wait and self.ahead < MOST_AHEAD:
            self.ahead += 1

    def has_room(self, now: float) -> bool:
        if not self.mine and now - self.heard_at > QUICK:
            self.ahead = 0  # The work that follows an idle period may be slower.
        return (
            self.mine < self.member.concurrency + self.ahead
            and self.my_bytes < MOST_BYTES
            and self.paused_until <= now
        )

    def tolerated_load(self, *, now: float) -> int | None:
        """Above this load the replica returns the call, since it was chosen on stale data."""
        if now - self.heard_at > FRESH_FOR:
            return self.mine
        slots = self.member.concurrency
        return slots - 1 if self.mine + self.others < slots else None


def least_loaded(peers: Sequence[Peer], *, turn: int, nested: bool, now: float) -> Peer | None:
    """The replica to send to, or None if the call must wait. Ties go round-robin.

    A nested call is never held here for want of a slot: it queues at the replica, where a
    deadlock can be seen.
    """
    best, lowest, count = None, 0.0, len(peers)
    for index in range(turn, turn + count):
        peer = peers[index % count]
        if not (peer.has_room(now) or (nested and peer.paused_until <= now)):
            continue
        others = peer.others if now - peer.heard_at <= FRESH_FOR else 0
        load = (peer.mine + others) / peer.member.concurrency
        if not load:
            return peer
        if best is None or load < lowest:
            best, lowest = peer, load
    return best


def pinned(members: Sequence[Member], key: str) -> Member:
    """The replica for a key, by rendezvous hashing: all callers agree, and few keys ever move."""
    seed = key.encode(errors="surrogatepass") + b"\0"
    return max(members, key=lambda m: hashlib.blake2b(seed + m.id.encode(), digest_size=8).digest())


def pinned_peer(peers: Sequence[Peer], key: str) -> Peer:
    member = pinned([peer.member for peer in peers], key)
    return next(peer for peer in peers if peer.member is member)
