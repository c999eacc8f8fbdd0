"""One timer shared by many deadlines, which is far cheaper than a timer for each."""

import asyncio
import math
from collections.abc import Callable

from covey.runtime.core.services import Services


class Alarm:
    """One timer for many deadlines. It rings at the earliest; `ring` sets the next."""

    def __init__(self, services: Services, ring: Callable[[float], None]) -> None:
        self._services, self._ring = services, ring
        self._timer: asyncio.TimerHandle | None = None
        self._now = services.clock.monotonic
        self._rested_at = -math.inf
        self.at = math.inf

    def set(self, at: float) -> None:
        if at < self.at:
            if self._timer:
                self._timer.cancel()
            self.at = at
            delay = max(at, self._rested_at) - self._now()
            self._timer = self._services.later(max(delay, 0) + 0.001, self._fire)

    def _fire(self) -> None:
        self.at, self._timer = math.inf, None
        began = self._now()
        self._ring(began)
        # A ring looks at every deadline, so rings are spaced to take a tenth of the time at most.
        self._rested_at = began + min(10 * (self._now() - began), 0.5)
        if self._timer:
            at, self.at = self.at, math.inf
            self.set(at)
