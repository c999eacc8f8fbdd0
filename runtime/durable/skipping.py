"""Moves a test fleet's clock forward, so that whatever was due in that time fires."""

import asyncio
import contextlib
import math
from datetime import timedelta

from msgspec.structs import replace

from covey.protocol import ConfigError, CoveyError
from covey.runtime.durable.client import Tasks
from covey.runtime.membership.view import TaskSettings

# Work that is under way gets this many seconds to set its timers before the clock moves.
_SETTLE_WITHIN, _LOOK_EVERY = 2.0, 0.01


async def skip(tasks: Tasks, duration: float | timedelta) -> None:
    storage, node = tasks.storage, tasks.storage.node
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not storage.may_skip:
        raise ConfigError("Only a test can skip time. Use the fleet that `start_fleet` gives.")
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise ConfigError(f"Cannot skip {duration!r:.40}. Give seconds or a timedelta, 0 or more.")
    await storage.open()
    await node.registry.refresh()
    give_up = node.services.clock.monotonic() + _SETTLE_WITHIN
    while await _is_busy(tasks) and node.services.clock.monotonic() < give_up:
        await asyncio.sleep(_LOOK_EVERY)
    entry = (storage.unskipped(), float(seconds))

    def add(old: TaskSettings) -> TaskSettings:
        return old if entry in old.skips else replace(old, skips=(*old.skips, entry))

    async def tell(member: str) -> None:
        with contextlib.suppress(CoveyError):  # It also learns of the change from the view.
            await node.command(member, "see_view", node.registry.view.sequence)

    await node.registry.update_tasks(add)
    # A timer that is set after this returns must count from the new time.
    await asyncio.gather(*(tell(member.id) for member in node.registry.view.alive))


async def _is_busy(tasks: Tasks) -> bool:
    served = (queue for queue in await tasks.queues() if queue.workers and not queue.paused)
    return any(queue.queued or queue.running for queue in served)
