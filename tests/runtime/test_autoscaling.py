"""Roles that scale with their work."""

import asyncio
import os
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from covey.protocol import LaunchError
from covey.runtime import Agent, FleetConfig, ReplicaRange, RoleConfig, ScheduleConfig, launch
from covey.runtime.durable.keyed import Address, Rest
from covey.runtime.launcher.scaling_policy import StabilizationWindow, shares
from covey.runtime.observing.snapshot import Snapshots
from tests.support import eventually


@pytest.mark.parametrize("seed", range(20))
def test_the_count_covers_every_need_of_the_cooldown_and_no_older_one(seed):
    chance, window, current, needs = random.Random(seed), StabilizationWindow(), 0, []
    for now in range(300):
        needs.append(chance.choice([0] * 12 + [1, 2, 8]))
        current = window.decide(current=current, needed=needs[-1], cooldown=10, now=now)
        assert current == max(needs[-11:])


def test_replicas_that_were_started_by_hand_last_for_a_cooldown():
    window = StabilizationWindow()
    counts = [window.decide(current=3, needed=0, cooldown=10, now=now) for now in (0, 10, 11)]
    assert counts == [3, 3, 0]


def test_launchers_share_replicas_within_their_ranges():
    ranges = {"b": ReplicaRange(max=8), "a": ReplicaRange(max=2), "c": ReplicaRange(min=1, max=1)}
    found = [tuple(shares(total, ranges).values()) for total in (0, 2, 3, 7, 99)]
    assert found == [(0, 0, 1), (1, 0, 1), (1, 1, 1), (2, 4, 1), (2, 8, 1)]


def sleeper():
    agent = Agent("sleeper")

    @agent.handler
    async def work(until_file: str | None = None):
        while until_file and not Path(until_file).exists():
            await asyncio.sleep(0.02)
        return os.getpid()

    async def ring(turn, ctx):
        Path(turn.address.key).touch()
        return Rest()

    agent.keyed("bell", ring)
    return agent


def elastic(most, **settings):
    bounds = ReplicaRange(max=most, cooldown=0.2)
    role = RoleConfig(run="tests.runtime.test_autoscaling:sleeper", replicas=bounds, concurrency=1)
    return FleetConfig(agents={"sleeper": role}, metrics=False, **settings)


async def asleep(fleet):
    await eventually(lambda: not fleet.members("sleeper"))


async def test_a_role_wakes_grows_with_its_waiting_calls_and_goes_back_to_zero(
    start_fleet, tmp_path
):
    async with start_fleet(elastic(2)) as fleet:
        await asleep(fleet)
        calls = asyncio.gather(
            *(fleet.call("sleeper", "work", str(tmp_path / "go")) for _ in "abcdef")
        )
        await eventually(lambda: [m.state for m in fleet.members()] == ["ready"] * 2)
        (shown,) = (await Snapshots(fleet).take()).scaling
        assert (shown.role, shown.min, shown.max) == ("sleeper", 0, 2) and shown.demand >= 2
        with pytest.raises(LaunchError, match="scales by itself, from 0 to 2"):
            await fleet.scale("sleeper", 3)
        (tmp_path / "go").touch()
        assert len(set(await calls)) <= 2
        await asleep(fleet)


@pytest.mark.long
async def test_a_role_at_zero_wakes_for_each_thing_that_falls_due(start_fleet, tmp_path):
    weekly = ScheduleConfig(call="sleeper.work", every="7d")
    async with start_fleet(elastic(1, schedules={"weekly": weekly})) as fleet:
        task = await fleet.submit("sleeper", "work", delay=3600, tenant="acme")
        rung = tmp_path / "rung"
        await fleet.work.note(
            Address("bell", str(rung), "sleeper"), "paused", fleet.work.now() + 9000
        )
        await asleep(fleet)
        stopped = fleet.view.members
        await fleet.skip(3500)
        await asyncio.sleep(1.5)
        assert fleet.view.members == stopped
        await fleet.skip(100)
        pids = {await task.result(30)}
        await asleep(fleet)
        await fleet.skip(5400)
        await eventually(rung.exists)
        await asleep(fleet)
        await fleet.skip(7 * 86_400)
        tick = await fleet.task((await fleet.schedules.get("weekly")).last_task)
        pids.add(await tick.result(30))
        await asleep(fleet)
        assert len(pids) == 2
        assert (await fleet.gather("sleeper", "work", timeout=30)).contributors == ("sleeper-0",)


@pytest.mark.long
async def test_two_launchers_start_one_replica_for_one_call_and_let_long_work_end(
    start_fleet, tmp_path
):
    config = elastic(4, drain_timeout=0)
    async with start_fleet(config) as fleet, start_fleet(config, name=fleet.name):
        await asleep(fleet)
        short, long = (str(tmp_path / name) for name in ("short", "long"))
        first = await fleet.submit("sleeper", "work", short)
        await eventually(lambda: [m.state for m in fleet.members()] == ["ready"])
        await asyncio.sleep(1.5)
        assert len(fleet.members()) == 1
        second = await fleet.submit("sleeper", "work", long)
        await eventually(lambda: [m.state for m in fleet.members()] == ["ready"] * 2)
        await asyncio.sleep(0.5)
        pids = {m.pid for m in fleet.members()}
        Path(short).touch()
        await eventually(lambda: any(m.state == "draining" for m in fleet.members()))
        await asyncio.sleep(1.5)
        Path(long).touch()
        assert {await first.result(), await second.result()} == pids
        await asleep(fleet)


@pytest.mark.long
async def test_a_restart_at_zero_makes_new_handlers_and_a_new_count_known(covey_server, tmp_path):
    def write(method, replicas):
        code = f"agent = Agent('a')\nagent.handler(lambda: 1, name={method!r})"
        (tmp_path / "changing.py").write_text(f"from covey.runtime import Agent\n{code}")
        settings = f"[agents.a]\nrun = 'changing:agent'\nreplicas = {replicas}"
        (tmp_path / "fleet.toml").write_text(f"name = 'changing'\nmetrics = false\n{settings}")

    write("old", "{ max = 1, cooldown = 0 }")
    async with launch(tmp_path, url=covey_server) as fleet:
        write("newer", "{ max = 1, cooldown = 0 }")
        await fleet.restart("a")
        assert await fleet.call("a", "newer", timeout=30) == 1
        await eventually(lambda: not fleet.members())
        write("newer", 2)
        await fleet.restart("a")
        assert [member.state for member in fleet.members()] == ["ready"] * 2


@dataclass
class Tally:
    count: int = 0


def counter():
    agent = Agent("counter", actor=Tally)

    @agent.handler
    async def add(ctx):
        ctx.actor.count += 1
        return ctx.actor.count

    @agent.handler
    async def remind(ctx):
        ctx.set_timer("add", after=3600)

    return agent


@pytest.mark.long
async def test_actors_sleep_at_zero_and_wake_for_calls_timers_and_ticks(start_fleet):
    bounds = ReplicaRange(max=2, cooldown=0.2)
    role = RoleConfig(run="tests.runtime.test_autoscaling:counter", replicas=bounds)
    daily = ScheduleConfig(call="counter.add", every="1d", key="k")
    config = FleetConfig(agents={"counter": role}, schedules={"daily": daily}, metrics=False)
    async with start_fleet(config) as fleet:
        await fleet.call("counter", "remind", key="k", timeout=30)
        for seconds in (3600, 86_400):
            await eventually(lambda: not fleet.members())
            await fleet.skip(seconds)
            await eventually(fleet.members)
        await eventually(lambda: not fleet.members())
        assert await fleet.call("counter", "add", key="k", timeout=30) == 3
