"""Moves a test fleet's clock forward, so that whatever was due in that time fires."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from datetime import timedelta

from msgspec.structs import replace

from covey.protocol import ConfigError, CoveyError
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.schedule_storage import ScheduleStorage
from covey.runtime.membership.view import TaskSettings

# Work that is under way gets this many seconds to set its timers before the clock moves.
_SETTLE_WITHIN, _LOOK_EVERY = 2.0, 0.01
_MOST_STOPS = 100


async def skip(tasks: Tasks, duration: float | timedelta) -> None:
    storage, node = tasks.storage, tasks.storage.node
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not storage.may_skip:
        raise ConfigError("Only a test can skip time. Use the fleet that `start_fleet` gives.")
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise ConfigError(f"Cannot skip {duration!r:.40}. Give seconds or a timedelta, 0 or more.")
    await storage.open()
    await node.registry.refresh()
    settles = await _settle(tasks, _is_busy)
    # The clock stops at each tick, which would otherwise count as missed in an outage.
    for _ in range(_MOST_STOPS):
        records = (await ScheduleStorage(tasks).all()).values()
        ticks = (record.next / 1000 for record in records if not record.paused)
        if (leg := max(min(ticks, default=math.inf) - storage.now(), 0)) > seconds:
            break
        seconds -= leg
        await _jump(tasks, leg)
        if not await _settle(tasks, _is_ticking):
            break
        settles = settles and await _settle(tasks, _is_busy)
    await _jump(tasks, seconds)
    await _settle(tasks, _is_ticking)


async def _settle(tasks: Tasks, is_active: Callable[[Tasks], Awaitable[bool]]) -> bool:
    """False if the time ran out first."""
    monotonic = tasks.storage.node.services.clock.monotonic
    give_up = monotonic() + _SETTLE_WITHIN
    while await is_active(tasks):
        if monotonic() > give_up:
            return False
        await asyncio.sleep(_LOOK_EVERY)
    return True


async def _jump(tasks: Tasks, seconds: float) -> None:
    storage, node = tasks.storage, tasks.storage.node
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
    """One look can miss work that passes from a place not yet read to one that has been."""
    for _ in range(2):
        if await _has_sends(tasks) or await _has_work(tasks):
            return True
    return False


async def _has_sends(tasks: Tasks) -> bool:
    """An actor's call is answered before its sends have become tasks."""
    node = tasks.storage.node

    async def ask(member: str) -> bool:
        with contextlib.suppress(CoveyError):
            return bool(await node.command(member, "is_sending"))
        return False

    alive = node.registry.view.alive
    hosts = (each.id for each in alive if any(method.actor for method in each.methods.values()))
    return any(await asyncio.gather(*map(ask, hosts)))


async def _has_work(tasks: Tasks) -> bool:
    served = (queue for queue in await tasks.queues() if queue.workers and not queue.paused)
    return any(queue.queued or queue.running for queue in served)


async def _is_ticking(tasks: Tasks) -> bool:
    schedules = ScheduleStorage(tasks)
    records = (await schedules.all()).values()
    return any(r.is_due(now=schedules.now()) or (r.pending and not r.error) for r in records)
