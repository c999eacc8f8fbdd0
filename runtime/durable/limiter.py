"""A limit on rate and concurrency. A fleet's processes share its window by compare-and-set."""

import asyncio
import contextlib
import math
import random
import secrets
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from covey.protocol import BusError, decode, encode
from covey.runtime.bus.jetstream import server_time
from covey.runtime.core.durations import backoff
from covey.runtime.core.services import Services, log
from covey.runtime.durable.leases import Holder, Leases
from covey.runtime.durable.rate_window import RateLimit, RateWindow, Reservation
from covey.runtime.storage.store import Entry, Store

_COMPARE_CLOCKS_EVERY, _CHECK_HOLDER_EVERY = 30.0, 0.25


class Shared(NamedTuple):
    """Where a window is kept, and who can tell whether the holder of a reservation is lost."""

    store: Store
    key: str
    leases: Leases
    services: Services


class Limiter:
    """Unless it is `shared`, the window is this process's own."""

    def __init__(self, limits: RateLimit, shared: Shared | None = None) -> None:
        self._limits, self._shared = limits, shared
        self.is_limited = bool(limits.requests or limits.concurrency)
        self._monotonic = shared.services.clock.monotonic if shared else monotonic
        self._own = RateWindow()
        self._queue = asyncio.Lock()
        self._checking: set[Holder] = set()
        self._lost: set[str] = set()  # The reservations of holders that were found to be lost.
        # The server's clock is ahead of this one by an amount between these two. Waits are judged
        # by the first and stamps made by the second, so any error only makes a wait longer.
        self._least_ahead = self._most_ahead = 0.0
        self._compared_at = -math.inf

    def new_id(self) -> str:
        return self._shared.services.system.token(8) if self._shared else secrets.token_hex(8)

    async def acquire(self, id: str, scope: str = "") -> float:
        """Wait for a reservation and return 0, or return for how many seconds `scope` is paused.

        Call `release` afterwards, even if this is cancelled, since its write may have been stored.
        """
        paused = wait = 0.0

        def take(window: RateWindow) -> None:
            nonlocal paused, wait
            if self.is_limited:
                self._lost.intersection_update(window.leases)
                for lost in {*self._lost, *window.overdue(now=self._earliest)}:
                    window.end(lost, self._limits, now=self._latest)
            window.leases.pop(id, None)  # An earlier try may have been stored.
            paused = window.paused_for(scope, now=self._earliest)
            if wait := window.wait(self._limits, now=self._earliest):
                self._check_holders(window)
            elif self.is_limited and not paused:
                holder = self._shared.leases.holder if self._shared else Holder("")
                window.leases[id] = Reservation.of(holder, began=self._latest)

        # Within a process, requests poll for a reservation one at a time, in order of arrival.
        async with self._queue if self.is_limited else contextlib.nullcontext():
            polls = 0
            await self._change(take)
            while wait and not paused:
                polls += 1
                soon = backoff(polls, first=0.005, longest=0.1) * random.uniform(0.5, 1)
                await asyncio.sleep(soon if wait == math.inf else wait)
                await self._change(take)
        return paused

    async def release(self, id: str) -> None:
        try:
            await self._change(lambda window: window.end(id, self._limits, now=self._latest))
        except BusError as error:
            self._lost.add(id)
            log.warning("A request's turn could not be given back, and will lapse: %s", error)

    async def try_acquire(
        self, key: str, ids: list[str], is_lost: Callable[[Reservation], bool]
    ) -> tuple[list[str], float]:
        """Reserve as many of `ids` as the window under `key` allows now. It is safe to repeat.

        Returns those, and how long the next must wait. They last until they are given back or lost.
        """
        assert self._shared
        holder, taken, wait = self._shared.leases.holder, list[str](), 0.0

        def take(window: RateWindow) -> None:
            nonlocal taken, wait
            for lost in [id for id, held in window.leases.items() if is_lost(held)]:
                window.end(lost, self._limits, now=self._latest)
            wait = 0.0
            for id in ids:
                if id not in window.leases:
                    if wait := window.wait(self._limits, now=self._earliest):
                        break
                    window.leases[id] = Reservation.of(holder, began=self._latest)
            taken = [id for id in ids if id in window.leases]

        await self._change(take, key)
        return taken, wait

    async def give_back(self, key: str, ids: list[str], used: bool) -> None:
        """End reservations from `try_acquire`. Only those that were `used` count toward a rate."""

        def end(window: RateWindow) -> None:
            for id in ids:
                if used:
                    window.end(id, self._limits, now=self._latest)
                window.leases.pop(id, None)

        await self._change(end, key)

    async def pause(self, scope: str, seconds: float) -> None:
        await self._change(lambda window: window.pause(scope, seconds, now=self._latest))

    def _check_holders(self, window: RateWindow) -> None:
        """Giving a client up takes seconds, so nobody waits for the verdict."""
        if shared := self._shared:
            for holder, ids in window.holders().items():
                if holder not in self._checking:
                    self._checking.add(holder)
                    shared.services.spawn(self._check(shared.leases, holder, ids))

    async def _check(self, leases: Leases, holder: Holder, ids: list[str]) -> None:
        try:
            with contextlib.suppress(BusError):
                if not await leases.is_held(holder):
                    self._lost.update(ids)
            await asyncio.sleep(_CHECK_HOLDER_EVERY)
        finally:
            self._checking.discard(holder)

    @property
    def _earliest(self) -> float:
        return self._monotonic() + self._least_ahead

    @property
    def _latest(self) -> float:
        return self._monotonic() + self._most_ahead

    async def _change(self, change: Callable[[RateWindow], None], key: str = "") -> None:
        if not self._shared:
            self._own.forget(now=self._earliest)
            change(self._own)
            return
        store = self._shared.store
        if (before := self._monotonic()) > self._compared_at + _COMPARE_CLOCKS_EVERY:
            stamp = server_time(await store.ensure())
            self._compared_at = self._monotonic()
            self._least_ahead, self._most_ahead = stamp - self._compared_at, stamp - before

        def changed(entry: Entry | None) -> bytes | None:
            window = decode(entry.value, RateWindow) if entry else RateWindow()
            window.forget(now=self._earliest)
            found = encode(window)
            change(window)
            return None if (data := encode(window)) == found else data

        await store.update(key or self._shared.key, changed, idempotent=True)
