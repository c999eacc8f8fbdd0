"""A rate limiter for one provider. A fleet's processes share its window by compare-and-set."""

import asyncio
import contextlib
import math
import os
import random
from collections.abc import AsyncIterator, Callable
from time import monotonic

from covey.agents.llm.options import Limits
from covey.agents.llm.rate_window import RateWindow, Reservation
from covey.protocol import BusError, CoveyError, decode, encode, key_token
from covey.runtime import Entry, Fleet
from covey.runtime.core.bridge import on
from covey.runtime.core.services import backoff, log
from covey.workflows import JetStreamSaver

FORMAT = 1
_CLOCK_SYNC_INTERVAL = 30.0  # seconds


class ProviderPaused(CoveyError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"The provider asked for no requests for another {seconds:.0f} s.")


class RateLimiter:
    """Without a fleet, the window is local. Only a digest of the provider's address is stored."""

    def __init__(self, provider: str, limits: Limits, fleet: Fleet | None) -> None:
        self._key, self._limits, self._fleet = key_token(provider), limits, fleet
        self._loop = fleet.loop if fleet else None
        self._is_limited = bool(limits.requests or limits.concurrency)
        self._own = RateWindow()
        self._queue = asyncio.Lock()
        self._releases: set[asyncio.Task[None]] = set()
        # The server's clock is ahead of this one by an amount between these two. Waits are judged
        # by the first and stamps made by the second, so any error only makes a wait longer.
        self._least_ahead = self._most_ahead = 0.0
        self._compared_at = -math.inf

    @contextlib.asynccontextmanager
    async def admission(self, model: str, patience: float) -> AsyncIterator[None]:
        """Wait for a lease. Raise ProviderPaused if a pause would outlast `patience` seconds."""
        id = os.urandom(8).hex()
        try:
            await on(self._loop, self._enter(id, model, patience))
            yield
        finally:
            if self._is_limited:
                # A separate task releases the lease even if the request is cancelled.
                ending = asyncio.create_task(on(self._loop, self._end(id)))
                self._releases.add(ending)
                ending.add_done_callback(self._releases.discard)
                await asyncio.shield(ending)

    async def pause(self, model: str, seconds: float) -> None:
        def pause(window: RateWindow) -> None:
            window.pause(model, seconds, now=self._latest)

        await on(self._loop, self._change(pause))

    async def _enter(self, id: str, model: str, patience: float) -> None:
        paused = wait = 0.0

        def take(window: RateWindow) -> None:
            nonlocal paused, wait
            if self._is_limited:
                for lost in window.abandoned(self._is_gone, now=self._earliest):
                    window.end(lost, self._limits, now=self._latest)
            paused = window.paused_for(model, now=self._earliest)
            wait = window.wait(self._limits, now=self._earliest)
            if self._is_limited and not (paused or wait):
                window.leases[id] = self._lease()

        while True:
            # Within a process, requests poll for a lease one at a time, in order of arrival.
            async with self._queue if self._is_limited else contextlib.nullcontext():
                polls = 0
                await self._change(take)
                while wait and not paused:
                    polls += 1
                    soon = backoff(polls, first=0.005, longest=0.1) * random.uniform(0.5, 1)
                    await asyncio.sleep(soon if wait == math.inf else wait)
                    await self._change(take)
            if not paused:
                return
            if paused > patience:
                raise ProviderPaused(paused)
            await asyncio.sleep(paused * random.uniform(1, 1.1))

    async def _end(self, id: str) -> None:
        try:
            await self._change(lambda window: window.end(id, self._limits, now=self._latest))
        except BusError as error:
            log.warning("A request's turn could not be given back, and will lapse: %s", error)

    @property
    def _earliest(self) -> float:
        return monotonic() + self._least_ahead

    @property
    def _latest(self) -> float:
        return monotonic() + self._most_ahead

    async def _change(self, change: Callable[[RateWindow], None]) -> None:
        if not self._fleet:
            self._own.forget(now=self._earliest)
            change(self._own)
            return
        if (before := monotonic()) > self._compared_at + _CLOCK_SYNC_INTERVAL:
            stamp = await JetStreamSaver(self._fleet).now()
            self._compared_at = monotonic()
            self._least_ahead, self._most_ahead = stamp - self._compared_at, stamp - before

        def changed(entry: Entry | None) -> bytes | None:
            window = decode(entry.value, RateWindow) if entry else RateWindow()
            window.forget(now=self._earliest)
            found = encode(window)
            change(window)
            return None if (data := encode(window)) == found else data

        await (await self._fleet.stores.open("providers", format=FORMAT)).update(self._key, changed)

    def _lease(self) -> Reservation:
        if not self._fleet:
            return Reservation("", "", 0, self._latest)
        view, me = self._fleet.view, self._fleet.id
        incarnation = view.members[me].incarnation if me in view.members else ""
        return Reservation(me, incarnation, view.sequence, self._latest)

    def _is_gone(self, lease: Reservation) -> bool:
        if not (self._fleet and lease.incarnation and self._fleet.view.sequence >= lease.sequence):
            return False
        member = self._fleet.view.members.get(lease.process)
        return not (member and member.alive and member.incarnation == lease.incarnation)
