"""Listens to a few members' heartbeats, probes the silent, and records their deaths."""

import asyncio
import contextlib
import math
from collections.abc import Callable

import msgspec

from covey.protocol import BusError, Conflict, Member, Subjects, decode_envelopes
from covey.runtime.bus.connection import Connection, NoResponders
from covey.runtime.bus.transport import BusMessage, Subscription
from covey.runtime.membership import lifecycle
from covey.runtime.membership.detector import BEAT_EVERY, PROBE_EVERY, PROBES, STOPPED_FOR, Detector
from covey.runtime.membership.registry import Registry, member_key, view_store
from covey.runtime.membership.view import View
from covey.runtime.storage.events import EventLog

# A probe with this body is part of a check of every member, and not of one suspect.
SWEEP = b"sweep"
# A launcher's answer for a child that is stopped, or that ticks and so could answer for itself.
NO_EXCUSE = b"no excuse"
# A probe that a launcher answers, with the same words, only for a child that is stopped.
STOPPED = b"stopped"
_SWEEP_EVERY = 2.0


class Watcher:
    """It only reads the registry's view, which is immutable, so it may run on another thread."""

    def __init__(
        self,
        connection: Connection,
        subjects: Subjects,
        me: str,
        registry: Registry,
        behind: Callable[[int], object],
    ) -> None:
        self._connection, self._subjects, self._me = connection, subjects, me
        self._registry, self._behind = registry, behind
        self._store = view_store(connection, subjects)
        self._events = EventLog(connection, subjects, me)
        self._now = connection.services.clock.monotonic
        self._detector = Detector()
        self._view = View()
        self._subscriptions: dict[str, Subscription] = {}
        self._probing: set[str] = set()
        self._swept_at = -math.inf
        connection.on_reconnect(lambda: self._detector.outage_seen(now=self._now()))

    async def run(self) -> None:
        while True:
            await self.rest_until(self._now() + BEAT_EVERY)

    async def rest_until(self, end: float) -> None:
        """Keep watch until `end`, waking earlier only for a suspicion."""
        if self._registry.view is not self._view:
            await self._follow(self._registry.view)
        while (now := self._now()) < end:
            late = self._detector.newly_late(now=now)
            if self._connection.connected:
                for id in sorted(late):
                    self._connection.services.spawn(self._check_stopped(self._view.members[id]))
                for suspect in sorted(set(self._detector.suspects(now=now)) - self._probing):
                    self._investigate(self._view.members[suspect], b"")
            wake = max(self._detector.next_change(now=now), now + 0.02)
            await asyncio.sleep(min(wake, end) - now)
            if wake >= end:
                return

    async def _follow(self, view: View) -> None:
        watched = {member.id for member in view.watched_by(self._me)}
        for member in view.lost_since(self._view):
            self._detector.heard(member, now=self._now())  # A new incarnation starts afresh.
        self._view = view
        self._detector.watch(sorted(watched), now=self._now())
        for member in sorted(self._subscriptions.keys() - watched):
            await self._connection.unsubscribe(self._subscriptions.pop(member))
        for member in sorted(watched - self._subscriptions.keys()):
            subject = self._subjects.beat(member)
            self._subscriptions[member] = await self._connection.subscribe(subject, self._heard)

    def _heard(self, message: BusMessage) -> None:
        for beat in decode_envelopes(message.data)[0]:
            self._detector.heard(beat.sender, now=self._now())
            if beat.seq > self._registry.view.sequence:
                self._behind(beat.seq)

    async def _check_stopped(self, member: Member) -> None:
        """Silence proves nothing this early. Only its launcher's word, given twice, does."""
        subject = self._subjects.probe(member.id)
        for pause in (0, STOPPED_FOR):
            await asyncio.sleep(pause)
            try:
                answer = await self._connection.request(subject, STOPPED, timeout=PROBE_EVERY)
            except BusError:
                return
            if answer.data != STOPPED or not self._detector.still_late(member.id, now=self._now()):
                return
            if not pause:
                self._events.emit("suspect", member=member.id)
        await self._declare_dead(member)

    def _investigate(self, member: Member, question: bytes) -> None:
        self._probing.add(member.id)
        task = self._connection.services.spawn(self._probe(member, question))
        task.add_done_callback(lambda _: self._probing.discard(member.id))

    async def _probe(self, member: Member, question: bytes) -> None:
        began = self._now()
        answers: set[bytes] = set()
        unheard = False  # Whether both it and its launcher lack a connection.

        def note(reply: asyncio.Future[BusMessage]) -> None:
            nonlocal unheard
            if error := reply.exception():
                unheard = isinstance(error, NoResponders)
            else:
                answers.add(reply.result().data)
                if reply.result().data != NO_EXCUSE:
                    self._detector.heard(member.id, now=self._now())

        def silent() -> bool:
            suspected = question == SWEEP or member.id in self._detector.suspects(now=self._now())
            return suspected and answers <= {NO_EXCUSE}

        def excused() -> bool:
            return (
                question != SWEEP and not answers and not unheard and self._may_be_starved(member)
            )

        for probe in range(PROBES):
            subject = self._subjects.probe(member.id)
            self._connection.request(subject, question, timeout=1).add_done_callback(note)
            await asyncio.sleep(PROBE_EVERY)
            if not silent():
                return
            if probe == 0 and question != SWEEP:
                self._events.emit("suspect", member=member.id)
                if not answers and not excused():
                    self._sweep()
        if not await self._connection.round_trip(timeout=1):
            # The server is stalled. If every watcher went on probing, it might never catch up.
            self._detector.outage_seen(now=self._now())
        on_time = self._detector.may_blame(probing_since=began, now=self._now())
        if on_time and silent() and not excused():
            await self._declare_dead(member)

    def _may_be_starved(self, member: Member) -> bool:
        """Whether it and its launcher, both silent, may only be short of CPU.

        An outsider cannot tell, and can wait: any member that could take the work will act.
        """
        if self._detector.long_silent(member.id, now=self._now()):
            return False
        if self._is_sibling(member):
            return self._connection.services.system.can_run(member.pid)
        return self._me not in self._view.members

    def _is_sibling(self, member: Member) -> bool:
        """Whether we have one launcher. No child outlives it, so its silence is not its death."""
        me = self._registry.view.members.get(self._me)
        return member.launcher == (me.launcher if me else self._me)

    def _sweep(self) -> None:
        """A launcher is silent too. Its members may have died with their watchers, so ask all."""
        if self._now() - self._swept_at < _SWEEP_EVERY:
            return
        self._swept_at = self._now()
        for member in self._registry.view.alive:
            if member.id not in self._probing and not self._is_sibling(member):
                self._investigate(member, SWEEP)

    async def _declare_dead(self, member: Member) -> None:
        view = self._registry.view
        record = lifecycle.apply(view.members.get(member.id), "die", cause="its heartbeats stopped")
        if not record or not view.holds(member):
            return
        # One try only: after an outage this verdict would be stale.
        with contextlib.suppress(Conflict, BusError):
            await self._store.put(
                member_key(member.id),
                msgspec.json.encode(record),
                expect=view.revisions[member.id],
                patience=0,
            )
            self._events.emit("dead", member=member.id, cause=record.cause)
