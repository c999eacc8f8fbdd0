"""A schedule through the events that befall what ticks it. Its work is a task like any other."""

import asyncio
import signal
import sys

import pytest

from covey.bench.harness import scratch_server
from covey.runtime import Agent, connect
from covey.runtime.durable.schedule_records import task_id
from covey.runtime.testing import FleetStarter
from tests.support import eventually

FILE = """
name = "{name}"
metrics = false
[agents.clock]
run = "clock:agent"
[schedules.often]
call = "clock.tick"
every = 0.25
catch_up = "all"
"""
CODE = """
from covey.runtime import Agent
agent = Agent("clock")
agent.handler(lambda: None, name="tick")
"""


async def goes_on(fleet):
    async def started():
        return sum(schedule.started for schedule in await fleet.schedules.list())

    async def has_grown():
        return await started() > before + 1

    before = await started()
    await eventually(has_grown, within=60)


async def check_each_tick_is_one_task(fleet):
    status = await fleet.schedules.get("often")
    last = round(status.last * 1000)
    ticks = [task_id("often", last - 250 * back) for back in reversed(range(status.started))]
    ids = sorted([task.id async for task in fleet.tasks.list()], key=lambda id: id[:-1])
    assert ids[: len(ticks)] == ticks
    assert status.missed == status.skipped == 0
    for id in ticks:
        await (await fleet.task(id)).result(30)


@pytest.mark.long
async def test_ticks_go_on_once_each_after_the_server_is_killed():
    agent = Agent("clock")
    agent.handler(lambda: None, name="tick")
    async with scratch_server() as server, FleetStarter(server.access)(agent) as fleet:
        await fleet.schedules.set("often", "clock.tick", every=0.25, catch_up="all")
        await goes_on(fleet)
        server.child.signal(signal.SIGKILL)
        await server.child.wait()
        await server.restart()
        await goes_on(fleet)
        await check_each_tick_is_one_task(fleet)


@pytest.mark.long
async def test_ticks_go_on_once_each_while_launchers_freeze_die_and_come_back(stage, tmp_path):
    (tmp_path / "fleet.toml").write_text(FILE.format(name=stage.name))
    (tmp_path / "clock.py").write_text(CODE)
    launchers = []

    async def launcher():
        command = "-c", "from covey.cli.main import main; main()", "up", "--url"
        process = await asyncio.create_subprocess_exec(
            sys.executable, *command, stage.access.secret_url, cwd=tmp_path, stdout=-1, stderr=-2
        )
        launchers.append(process)
        while b"ready" not in (line := await process.stdout.readline()):
            assert line, "The launcher exited."
        return process

    try:
        first, second = await launcher(), await launcher()
        async with connect(stage.access, fleet=stage.name) as fleet:
            await goes_on(fleet)
            first.send_signal(signal.SIGSTOP)
            await goes_on(fleet)
            first.send_signal(signal.SIGCONT)
            second.kill()
            await goes_on(fleet)
            first.kill()
            await launcher()
            await goes_on(fleet)
            await check_each_tick_is_one_task(fleet)
    finally:
        for process in launchers:
            if process.returncode is None:
                process.kill()
            await process.wait()
