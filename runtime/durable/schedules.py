"""`fleet.schedules`: where schedules are set, listed, paused and triggered."""

import builtins
from collections.abc import Awaitable, Callable, Collection, Mapping
from datetime import timedelta
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from covey.protocol import LimitExceeded, UnknownTarget, check_name
from covey.runtime.durable import schedule_records as changes
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.handles import Task
from covey.runtime.durable.schedule_records import ScheduleRecord, ScheduleStatus
from covey.runtime.durable.schedule_storage import ScheduleStorage
from covey.runtime.durable.submitting import check_keyed
from covey.runtime.durable.timetable import ScheduleConfig, ScheduleSpec

MOST_SCHEDULES = 1000

# This is `Fleet.submit`.
Submit = Callable[..., Awaitable[Task]]


class Schedules:
    """A fleet's schedules. Each submits a task at every tick, while any launcher is up.

    Args:
        tasks: The fleet's tasks.
        submit: What stores a task.
    """

    def __init__(self, tasks: Tasks, submit: Submit) -> None:
        self._node, self._submit = tasks.storage.node, submit
        self._tasks, self._storage = tasks, ScheduleStorage(tasks)

    async def set(
        self,
        name: str,
        call: str,
        payload: Any = None,
        *,
        cron: str = "",
        zone: str = "",
        every: float | str | timedelta | None = None,
        key: str | None = None,
        overlap: str = "",
        catch_up: str = "latest",
    ) -> ScheduleStatus:
        """Create or replace a schedule. It is safe to repeat, and a paused one stays paused.

        Args:
            name: The schedule's name.
            call: The handler, as "ROLE.METHOD".
            payload: The handler's argument.
            cron: Five fields: minute, hour, day of the month, month and day of the week.
            zone: The time zone of `cron`, such as "Europe/Berlin". The default is UTC.
            every: In place of `cron`, an interval: seconds, a timedelta, or text such as "10m".
            key: The actor that its tasks go to.
            overlap: While the last task is unfinished, "skip" a tick (the default) or "allow" it.
            catch_up: Which ticks to start after an outage: the "latest", "all" or "none".

        Raises:
            ConfigError: A setting is wrong.
            UnknownTarget: The fleet has no such role.
            UnknownMethod: The role has no such handler.
            LimitExceeded: The fleet has 1,000 schedules.
        """
        config = ScheduleConfig(
            call=call,
            cron=cron,
            zone=zone,
            every=every.total_seconds() if isinstance(every, timedelta) else every,
            payload=payload,
            key=key,
            overlap=overlap,
            catch_up=catch_up,
        )
        spec = ScheduleSpec.of(config)
        self._node.registry.view.workers(spec.role, spec.method)
        check_keyed(self._node.registry.view, spec.role, spec.method, key)
        await _declare(self._tasks, name, spec, ())
        return await self.get(name)

    async def get(self, name: str) -> ScheduleStatus:
        """Where the schedule with this `name` stands. Raises UnknownSchedule if there is none."""
        return changes.shown(name, await self._storage.existing(name))

    async def list(self) -> builtins.list[ScheduleStatus]:
        """Every schedule, in order of name."""
        return [changes.shown(*each) for each in (await self._storage.all()).items()]

    async def pause(self, name: str) -> ScheduleStatus:
        """Stop the schedule with this `name` from ticking. Tasks that it has submitted go on."""
        return await self._change(name, lambda old: replace(old, paused=True))

    async def resume(self, name: str) -> ScheduleStatus:
        """Let the schedule with this `name` tick again. Ticks in the pause are not caught up."""
        return await self._change(name, lambda old: changes.resumed(old, now=self._storage.now()))

    async def trigger(self, name: str) -> Task:
        """Submit the task of the schedule with this `name` now, even if it is paused or busy."""
        spec = (await self._storage.existing(name)).spec
        id = f"schedule:{name}:triggered-{self._node.services.system.token(8)}"
        task = await submit_for(spec, id, self._submit)
        await self._storage.update(name, lambda old: old and replace(old, triggered=id))
        return task

    async def delete(self, name: str) -> None:
        """Erase the schedule with this `name`. One in a fleet file comes back when that starts."""
        await self._storage.existing(name)
        await self._storage.erase(name)

    async def _change(
        self, name: str, change: Callable[[ScheduleRecord], ScheduleRecord]
    ) -> ScheduleStatus:
        await self._storage.existing(name)
        await self._storage.update(name, lambda old: old and change(old))
        return await self.get(name)


async def declare_file(
    tasks: Tasks, schedules: Mapping[str, ScheduleConfig], roles: Collection[str], *, alone: bool
) -> None:
    """Set a fleet file's schedules, and erase those that it no longer has.

    Unless it is the fleet's only file, it is told from the others by its `roles`.
    """
    storage, file = ScheduleStorage(tasks), tuple(sorted(roles))
    for name, record in (await storage.all()).items():
        ours = record.declared_with and (alone or record.declared_with == file)
        if ours and name not in schedules:
            await storage.erase(name)
    for name, config in schedules.items():
        await _declare(tasks, name, ScheduleSpec.of(config), file)


async def _declare(tasks: Tasks, name: str, spec: ScheduleSpec, roles: tuple[str, ...]) -> None:
    check_name(name, "schedule")
    node, storage = tasks.storage.node, ScheduleStorage(tasks)
    if spec.role not in node.registry.view.roles:
        raise UnknownTarget(spec.role, node.registry.view.roles)
    await storage.open()
    if (await storage.read(name))[0] is None:
        if (count := await storage.count()) >= MOST_SCHEDULES:
            raise LimitExceeded(
                "The number of schedules",
                size=count + 1,
                limit=MOST_SCHEDULES,
                remedy="Delete some, or use timers on actors.",
            )
        if not roles:  # A fleet that is full must still start, so that its work can drain.
            await node.budgets.admit("tasks", len(spec.payload))
    await storage.update(name, lambda old: changes.declared(old, spec, roles, now=storage.now()))


async def submit_for(spec: ScheduleSpec, id: str, submit: Submit) -> Task:
    return await submit(spec.role, spec.method, Raw(spec.payload), id=id, key=spec.key)
