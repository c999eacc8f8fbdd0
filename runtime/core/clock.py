"""Time as a value that is passed in, so that protocol code can run in a simulation."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Clock:
    """Sleeps and timeouts follow the event loop, so a virtual clock comes with a virtual loop."""

    monotonic: Callable[[], float]
    """Seconds that only move forward. Every deadline and delay is measured by it."""
    wall: Callable[[], float]
    """Unix time, which may jump. It stamps things for people to read, and decides nothing."""


SYSTEM_CLOCK = Clock(time.monotonic, time.time)
