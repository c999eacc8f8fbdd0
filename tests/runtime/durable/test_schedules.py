"""Schedules on a real server."""

import asyncio
import contextlib
from datetime import timedelta

import pytest

from covey.protocol import UnknownMethod
from covey.runtime import Agent, ScheduleConfig, UnknownSchedule, connect
from covey.runtime.backup import backup, restore
from covey.runtime.durable.scheduler import Scheduler
from covey.runtime.durable.schedules import declare_file
from covey.runtime.launcher.server import private_server
from covey.runtime.testing import FleetStarter
from tests.support import eventually


def reports(seen, hold=None):
    agent = Agent("reports")

    @agent.handler
    async def build(payload, ctx):
        seen.append(ctx.idempotency_key)
        if hold:
            await hold.wait()
        return payload

    return agent


async def test_skipping_three_days_fires_each_night_once_however_many_launchers(start_fleet):
    seen = []
    async with start_fleet(reports(seen)) as fleet, contextlib.AsyncExitStack() as exits:
        for _ in range(2):
            other = await exits.enter_async_context(connect(fleet.url, fleet=fleet.name))
            other.services.start(Scheduler(other.tasks, other.submit).run)
        await fleet.schedules.set("nightly", "reports.build", [1], cron="0 3 * * *")
        await fleet.skip(timedelta(days=3))
        status = await fleet.schedules.get("nightly")
        assert (status.started, status.skipped, status.missed) == (3, 0, 0)
        assert await (await fleet.task(status.last_task)).result() == [1]
        assert len(set(seen)) == len(seen) == 3 and seen[-1].endswith("T03:00:00Z")
        assert [queue.role for queue in await fleet.tasks.queues()] == ["reports"]


async def test_a_schedule_is_paused_triggered_resumed_and_deleted(start_fleet):
    seen, hold = [], asyncio.Event()
    async with start_fleet(reports(seen, hold)) as fleet:
        schedules = fleet.schedules
        assert await schedules.list() == []
        with pytest.raises(UnknownMethod):
            await schedules.set("often", "reports.biuld", every=1)
        await schedules.set("often", "reports.build", every="1h")
        await schedules.pause("often")
        assert (await schedules.set("often", "reports.build", "new", every=0.1)).paused
        await fleet.skip(3600)
        task = await schedules.trigger("often")
        await schedules.resume("often")
        async for event in fleet.events(follow=True):
            if event.kind == "tick_skipped":
                break
        assert (await schedules.get("often")).started == 0
        hold.set()
        assert await task.result() == "new"
        await eventually(lambda: len(seen) >= 3)
        assert (await schedules.get("often")).missed < 1000  # The pause held 36,000 ticks.
        await schedules.delete("often")
        with pytest.raises(UnknownSchedule):
            await schedules.trigger("often")


async def test_a_file_erases_only_the_schedules_that_it_declared(start_fleet):
    hourly = ScheduleConfig(call="reports.build", every="1h")
    async with start_fleet(reports([])) as fleet:
        await fleet.schedules.set("by-hand", "reports.build", every="1h")
        await declare_file(fleet.tasks, {"theirs": hourly}, ["reports", "mail"], alone=False)
        await declare_file(fleet.tasks, {"old": hourly, "kept": hourly}, ["reports"], alone=False)
        before = await fleet.schedules.get("kept")
        await declare_file(fleet.tasks, {"kept": hourly}, ["reports"], alone=False)
        assert [s.name for s in await fleet.schedules.list()] == ["by-hand", "kept", "theirs"]
        assert await fleet.schedules.get("kept") == before


async def test_a_tick_that_finds_no_room_waits_for_it(start_fleet):
    seen = []
    async with start_fleet(reports(seen)) as fleet:
        await fleet.schedules.set("hourly", "reports.build", every="1h")
        await fleet.tasks.configure(max_bytes=1)
        await fleet.skip(3600)
        assert "budget" in (await fleet.schedules.get("hourly")).error and not seen
        await fleet.tasks.configure(max_bytes=10**9)
        await fleet.skip(10)
        await eventually(lambda: len(seen) == 1)


async def test_a_restored_schedule_goes_on_and_repeats_no_tick(start_fleet, tmp_path):
    seen = []
    async with start_fleet(reports(seen)) as fleet:
        await fleet.schedules.set("hourly", "reports.build", every="1h")
        await fleet.skip(3600)
        await (await fleet.task((await fleet.schedules.get("hourly")).last_task)).result()
        await backup(tmp_path / "backup", fleet.url, fleet=fleet.name)
    async with private_server(tmp_path) as server:
        await restore(tmp_path / "backup", server.access)
        async with FleetStarter(server.access)(reports(seen), name=fleet.name) as fleet:
            await fleet.skip(3600)
            await eventually(lambda: len(seen) == 2)
            assert (await fleet.schedules.get("hourly")).started == len(set(seen)) == 2
