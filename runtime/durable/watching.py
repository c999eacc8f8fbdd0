"""Waits for records to change. The store says when a page may have been written."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from covey.protocol import BusError, CoveyError
from covey.runtime.bus.jetstream import closed
from covey.runtime.durable.pages import Records
from covey.runtime.durable.records import WorkRecord
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.table import page_key

_RETRY_AFTER = 0.5


@dataclass(slots=True)
class _Waiter:
    ids: list[str]
    satisfied: Callable[[WorkRecord], object]
    future: asyncio.Future[Records]


@dataclass(slots=True)
class _PageWatch:
    waiters: list[_Waiter] = field(default_factory=list)
    stale: asyncio.Event = field(default_factory=asyncio.Event)


class RecordWatcher:
    def __init__(self, storage: WorkStorage) -> None:
        self._storage, self._node = storage, storage.node
        self._watches: dict[str, _PageWatch] = {}

    def until(
        self, ids: list[str], satisfied: Callable[[WorkRecord], object]
    ) -> asyncio.Future[Records]:
        """The records of keys on one page, once the first of them is `satisfied` or absent."""
        services, key = self._node.services, page_key(ids[0])
        services.check_loop()
        waiter = _Waiter(ids, satisfied, services.loop.create_future())
        if not (watch := self._watches.get(key)):
            watch = self._watches[key] = _PageWatch()
            watching = services.spawn(self._watch(key, watch))
            watching.add_done_callback(lambda _: self._end(key, watch, closed()))
        watch.waiters.append(waiter)
        watch.stale.set()
        waiter.future.add_done_callback(
            lambda done: watch.stale.set() if done.cancelled() else None
        )
        return waiter.future

    async def _watch(self, key: str, watch: _PageWatch) -> None:
        unwatch = self._storage.table.store.watch(key, watch.stale.set)
        try:
            while watch.waiters:
                await watch.stale.wait()
                watch.stale.clear()
                try:
                    await self._look(watch.waiters.copy())
                except BusError:  # A result outlasts any outage.
                    await asyncio.sleep(_RETRY_AFTER)
                    watch.stale.set()
                watch.waiters = [waiter for waiter in watch.waiters if not waiter.future.done()]
            del self._watches[key]
        except CoveyError as error:
            self._end(key, watch, error)
        finally:
            unwatch()

    async def _look(self, waiters: list[_Waiter]) -> None:
        await self._storage.open()
        records = await self._storage.table.read(id for waiter in waiters for id in waiter.ids)
        for waiter in waiters:
            first = records.get(waiter.ids[0])
            if not waiter.future.done() and (first is None or waiter.satisfied(first)):
                waiter.future.set_result(records)

    def _end(self, key: str, watch: _PageWatch, error: CoveyError) -> None:
        if self._watches.get(key) is watch:
            del self._watches[key]
        for waiter in watch.waiters:
            if not waiter.future.done():
                waiter.future.set_exception(error)
