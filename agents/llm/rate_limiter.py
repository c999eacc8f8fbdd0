"""A provider's limits and pauses, which hold over every process of a fleet."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator

from covey.agents.llm.options import Limits
from covey.protocol import CoveyError, key_token
from covey.runtime import Fleet
from covey.runtime.core.bridge import on
from covey.runtime.durable.limiter import Limiter, Shared

FORMAT = 1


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
    async def admission(self, model: str, patience: float) -> AsyncIterator[None]:
        """Wait for a turn. Raise ProviderPaused if a pause would outlast `patience` seconds."""
        id = self._limiter.new_id()
        try:
            while paused := await on(self._loop, self._limiter.acquire(id, model)):
                if paused > patience:
                    raise ProviderPaused(paused)
                await asyncio.sleep(paused * random.uniform(1, 1.1))
            yield
        finally:
            if self._limiter.is_limited:
                # A separate task gives the turn back even if the request is cancelled.
                ending = asyncio.create_task(on(self._loop, self._limiter.release(id)))
                self._releases.add(ending)
                ending.add_done_callback(self._releases.discard)
                await asyncio.shield(ending)

    async def pause(self, model: str, seconds: float) -> None:
        await on(self._loop, self._limiter.pause(model, seconds))
