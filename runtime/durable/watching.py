"""Waits for records to change. The server says when a page is written; a slow poll backs it up."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from covey.protocol import BusError, CoveyError
from covey.runtime.durable.pages import Records, closed
from covey.runtime.durable.records import WorkRecord
from covey.runtime.durable.storage import WorkStorage, within
from covey.runtime.durable.table import page_key

_POLL_EVERY, _MOST_POLLS_A_SECOND = 2.0, 100


@dataclass(slots=True)
class _Waiter:
    ids: list[str]
    satisfied: Callable[[WorkRecord], object]
    future: asyncio.Future[Records]


@dataclass(slots=True)
class _Watch:
    waiters: list[_Waiter] = field(default_factory=list)
    stale: asyncio.Event = field(default_factory=asyncio.Event)


class RecordWatcher:
    def __init__(self, storage: WorkStorage) -> None:
        self._storage, self._node = storage, storage.node
        self._watches: dict[str, _Watch] = {}
        self._node.connection.on_reconnect(self._reconnected)

    def until(
        self, ids: list[str], satisfied: Callable[[WorkRecord], object]
    ) -> asyncio.Future[Records]:
        """The records of keys on one page, once the first of them is `satisfied` or absent."""
        services, key = self._node.services, page_key(ids[0])
        services.check_loop()
        waiter = _Waiter(ids, satisfied, services.loop.create_future())
        if not (watch := self._watches.get(key)):
            watch = self._watches[key] = _Watch()
            watching = services.spawn(self._watch(key, watch))
            watching.add_done_callback(lambda _: self._end(key, watch, closed()))
        watch.waiters.append(waiter)
        watch.stale.set()
        return waiter.future

    async def _watch(self, key: str, watch: _Watch) -> None:
        connection = self._node.connection
        subject = self._node.subjects.changed("tasks", f"value.{key}")
        subscription = None
        try:
            while True:
                watch.stale.clear()
                with contextlib.suppress(BusError):  # a result outlasts any outage
                    await self._look(watch.waiters.copy())
                watch.waiters = [waiter for waiter in watch.waiters if not waiter.future.done()]
                if not watch.waiters:
                    break
                if subscription:
                    pause = max(_POLL_EVERY, len(self._watches) / _MOST_POLLS_A_SECOND)
                    await within(pause, watch.stale)
                else:
                    subscription = await connection.subscribe(subject, lambda _: watch.stale.set())
            del self._watches[key]
        except CoveyError as error:
            self._end(key, watch, error)
        if subscription:
            await connection.unsubscribe(subscription)

    async def _look(self, waiters: list[_Waiter]) -> None:
        await self._storage.open()
        records = await self._storage.table.read(id for waiter in waiters for id in waiter.ids)
        for waiter in waiters:
            first = records.get(waiter.ids[0])
            if not waiter.future.done() and (first is None or waiter.satisfied(first)):
                waiter.future.set_result(records)

    def _end(self, key: str, watch: _Watch, error: CoveyError) -> None:
        if self._watches.get(key) is watch:
            del self._watches[key]
        for waiter in watch.waiters:
            if not waiter.future.done():
                waiter.future.set_exception(error)

    def _reconnected(self) -> None:
        for watch in self._watches.values():
            watch.stale.set()
