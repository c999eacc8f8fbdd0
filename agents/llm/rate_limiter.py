"""A provider's limits and pauses, which hold over every process of a fleet."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable

from covey.agents.llm.options import Limits
from covey.protocol import CoveyError, key_token
from covey.runtime import Fleet
from covey.runtime.core.bridge import on
from covey.runtime.durable.limiter import Limiter, Shared

FORMAT = 1
# Seconds. A turn that takes longer than this to come is reported as a wait.
_NOTICEABLE = 0.25


class ProviderPaused(CoveyError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"The provider asked for no requests for another {seconds:.0f} s.")


class RateLimiter:
    """Without a fleet, the limits are local. Only a digest of the provider's address is stored."""

    def __init__(self, provider: str, limits: Limits, fleet: Fleet | None) -> None:
        shared = None
        if fleet:
            store = fleet.stores.get("providers", format=FORMAT)
            shared = Shared(store, key_token(provider), fleet.leases, fleet.services)
        self._limiter, self._loop = Limiter(limits, shared), fleet.loop if fleet else None
        self._releases: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def admission(
        self, model: str, patience: float, on_wait: Callable[[float | None], None]
    ) -> AsyncIterator[None]:
        """Wait for a turn. Raise ProviderPaused if a pause would outlast `patience` seconds."""
        id = self._limiter.new_id()
        try:
            while paused := await self._acquire(id, model, on_wait):
                if paused > patience:
                    raise ProviderPaused(paused)
                on_wait(paused)
                await asyncio.sleep(paused * random.uniform(1, 1.1))
            yield
        finally:
            if self._limiter.is_limited:
                # A separate task gives the turn back even if the request is cancelled.
                ending = asyncio.create_task(on(self._loop, self._limiter.release(id)))
                self._releases.add(ending)
                ending.add_done_callback(self._releases.discard)
                await asyncio.shield(ending)

    async def _acquire(self, id: str, model: str, on_wait: Callable[[None], None]) -> float:
        loop, is_limited = asyncio.get_running_loop(), self._limiter.is_limited
        notice = loop.call_later(_NOTICEABLE, on_wait, None) if is_limited else None
        try:
            return await on(self._loop, self._limiter.acquire(id, model))
        finally:
            if notice:
                notice.cancel()

    async def pause(self, model: str, seconds: float) -> None:
        await on(self._loop, self._limiter.pause(model, seconds))
