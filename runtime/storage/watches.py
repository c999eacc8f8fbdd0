"""Tells listeners when keys change, with a bounded number of subscriptions.

The server republishes a notice of each write. A process that watches few keys subscribes to each,
and one that watches many subscribes to the whole store. Notices can be lost, so once a second the
stream's last sequence is compared with what has been heard.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from covey.protocol import BusError, Subjects
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.transport import BusMessage, Subscription
from covey.runtime.storage.entries import is_wild, overlap
from covey.runtime.storage.reader import Reader

MOST_SUBSCRIPTIONS = 256
_CHECK_EVERY = 1.0


@dataclass(slots=True)
class _Watch:
    listeners: dict[object, Callable[[], object]] = field(default_factory=dict)
    heard: int = 0


class Watches:
    def __init__(
        self, connection: Connection, subjects: Subjects, name: str, reader: Reader
    ) -> None:
        self._connection, self._services, self._reader = connection, connection.services, reader
        self._values = subjects.stored(name, "value.")
        self._notices = subjects.changed(name, "value.")
        self._all_notices = subjects.changed(name, ">")
        # The server says nothing of a purge, so whoever erases announces it here.
        self._erasures = subjects.changed(f"{name}~erased", "keys")
        self._watches: dict[str, _Watch] = {}
        self._patterns: dict[str, None] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._whole_store: Subscription | None = None
        self._changed: dict[str, None] = {}
        self._beginning: list[tuple[_Watch, object]] = []
        self._wake = asyncio.Event()
        self._started = self._gap = False
        self._heard = self._checked = 0

    def add(self, pattern: str, listener: Callable[[], object]) -> Callable[[], None]:
        self._services.check_loop()
        if not self._started:
            self._started = True
            self._connection.on_reconnect(self._tell_all)
            self._services.spawn(self._keep_subscribed())
            self._services.spawn(self._keep_checking())
        if not (watch := self._watches.get(pattern)):
            watch = self._watches[pattern] = _Watch()
            self._changed[pattern] = None
            if is_wild(pattern):
                self._patterns[pattern] = None
        watch.listeners[token := object()] = listener
        self._beginning.append((watch, token))
        self._wake.set()
        return partial(self._remove, pattern, watch, token)

    def announce_erasure(self, pattern: str) -> None:
        self._connection.publish(self._erasures, pattern.encode())

    def _remove(self, pattern: str, watch: _Watch, token: object) -> None:
        if watch.listeners.pop(token, None) is not None and not watch.listeners:
            del self._watches[pattern]
            self._patterns.pop(pattern, None)
            self._changed[pattern] = None
            self._wake.set()

    async def _keep_subscribed(self) -> None:
        await self._connection.subscribe(self._erasures, self._erased)
        while True:
            await self._wake.wait()
            self._wake.clear()
            beginning, self._beginning = self._beginning, []
            await self._subscribe()
            # Something may have been written before the subscription began.
            for watch, token in beginning:
                if listener := watch.listeners.get(token):
                    self._services.guard(listener)

    async def _subscribe(self) -> None:
        """New subscriptions begin before those that they replace end."""
        connection, changed, self._changed = self._connection, self._changed, {}
        whole, count = self._whole_store, len(self._watches)
        if count > (MOST_SUBSCRIPTIONS // 4 if whole else MOST_SUBSCRIPTIONS):
            if not whole:
                self._whole_store = await connection.subscribe(self._all_notices, self._noticed_any)
                self._gap = True  # What the single subscriptions lost has not been checked.
                while self._subscriptions:
                    await connection.unsubscribe(self._subscriptions.popitem()[1])
            return
        for pattern in list(self._watches) if whole else changed:
            if pattern not in self._watches:
                if subscription := self._subscriptions.pop(pattern, None):
                    await connection.unsubscribe(subscription)
            elif pattern not in self._subscriptions:
                subject, noticed = self._notices + pattern, partial(self._noticed, pattern)
                self._subscriptions[pattern] = await connection.subscribe(subject, noticed)
        if whole:
            self._whole_store = None
            await connection.unsubscribe(whole)
            self._tell_all()

    def _noticed(self, pattern: str, notice: BusMessage) -> None:
        self._tell(pattern, _sequence(notice))

    def _noticed_any(self, notice: BusMessage) -> None:
        sequence = _sequence(notice)
        self._gap |= sequence != self._heard + 1
        self._heard = sequence
        if notice.subject.startswith(self._notices):
            self._tell_matching(notice.subject.removeprefix(self._notices), sequence)

    def _erased(self, notice: BusMessage) -> None:
        self._tell_matching(notice.data.decode(errors="replace"))

    def _tell_matching(self, keys: str, sequence: int = 0) -> None:
        if not (wild := is_wild(keys)):
            self._tell(keys, sequence)
        for pattern in [p for p in (self._watches if wild else self._patterns) if overlap(p, keys)]:
            self._tell(pattern, sequence)

    def _tell_all(self) -> None:
        for pattern in list(self._watches):
            self._tell(pattern)

    def _tell(self, pattern: str, sequence: int = 0) -> None:
        if watch := self._watches.get(pattern):
            watch.heard = sequence or watch.heard
            for token, listener in list(watch.listeners.items()):
                if token in watch.listeners:
                    self._services.guard(listener)

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            if self._watches:
                with contextlib.suppress(BusError):
                    await self._check()

    async def _check(self) -> None:
        last = (await self._reader.info())["state"]["last_seq"]
        if last < self._checked:  # The server has come back with less than it had.
            self._heard = last
            for watch in self._watches.values():
                watch.heard = 0
            self._tell_all()
        elif self._whole_store:
            # Notices may still be on their way, so only those due by the last check are missed.
            if self._gap or self._heard < self._checked:
                self._gap, self._heard = False, max(self._heard, self._checked)
                self._tell_all()
        elif last > self._checked and len(self._watches) <= MOST_SUBSCRIPTIONS:
            marks = {
                self._values + pattern: max(watch.heard, self._checked)
                for pattern, watch in self._watches.items()
            }
            for subject, sequence in (await self._reader.written_since(marks)).items():
                self._tell(subject.removeprefix(self._values), sequence)
        self._checked = last


def _sequence(notice: BusMessage) -> int:
    return int((notice.headers or {}).get("Nats-Sequence", 0))
