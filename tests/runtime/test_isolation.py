"""Users' code fails only its own work, and a client works only where it was opened."""

import asyncio
import contextvars
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest

from covey.protocol import ConfigError, RemoteError
from covey.runtime import Agent, Context, FleetConfig, RoleConfig, connect
from covey.runtime.durable.clock import ServerClock
from tests.runtime.unruly import ALL_FAULTS
from tests.support import eventually, is_running, member, replaced

UNRULY = FleetConfig(agents={"unruly": RoleConfig(run="tests.runtime.unruly:unruly", replicas=2)})


def counting():
    agent, seen = Agent("counter"), []

    @agent.handler
    async def count(n: int) -> int:
        seen.append(n)
        return n + 1

    return agent, seen


async def test_no_error_of_a_handler_or_its_tasks_ends_the_process(start_fleet):
    async with start_fleet(UNRULY) as fleet:
        before = member(fleet, "unruly-0")
        for method in ("fail", "fail_in_thread", "fail_in_subtask"):
            for kind in ALL_FAULTS:
                with pytest.raises(RemoteError) as raised:
                    await fleet.call(before.id, method, kind, timeout=10)
                assert raised.value.type_name == kind
        assert await fleet.call(before.id, "pid") == before.pid
        os.kill(before.pid, signal.SIGTERM)
        await replaced(fleet, before)


async def test_subprocesses_end_with_their_worker_and_no_other(start_fleet):
    async with start_fleet(UNRULY) as fleet:
        doomed, spared = [await fleet.call(f"unruly-{n}", "start_children") for n in range(2)]
        assert all(map(is_running, doomed))
        os.kill(member(fleet, "unruly-0").pid, signal.SIGKILL)
        await eventually(lambda: not any(map(is_running, doomed)))
        assert all(map(is_running, spared))
    await eventually(lambda: not any(map(is_running, spared)))


LAUNCHER = r"""
import asyncio, os, time
from covey.runtime.launcher.children import ProcessGroup

async def main():
    leave = "import os, time; os.fork() or os.setsid(); "
    leave += r"os.write(1, b'%d\n' % os.getpid()); time.sleep(60)"
    pids = asyncio.Queue()
    heard = lambda line: loop.call_soon_threadsafe(pids.put_nowait, line)
    loop, group = asyncio.get_running_loop(), ProcessGroup()
    group.spawn([os.sys.executable, "-c", leave], heard)
    children = [await pids.get(), await pids.get()]
    if fork := os.fork():
        print(fork, *children, flush=True)
    time.sleep(60)

asyncio.run(main())
"""


async def test_children_end_with_a_killed_launcher_whose_fork_lives_on():
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], stdout=subprocess.PIPE) as launcher:
        fork, *children = map(int, launcher.stdout.readline().split())
        try:
            launcher.kill()
            await eventually(lambda: not any(map(is_running, children)))
            assert len(children) == 2 and is_running(fork)
        finally:
            os.kill(fork, signal.SIGKILL)


async def test_a_plain_generator_keeps_one_thread_and_one_context(start_fleet):
    agent, tenant, closed = Agent("rows"), contextvars.ContextVar("tenant", default=""), []

    @agent.handler
    def rows(name: str):
        before, thread = tenant.get(), threading.get_ident()
        token = tenant.set(name)
        try:
            for _ in range(20):
                yield before, tenant.get(), threading.get_ident() == thread
        finally:
            tenant.reset(token)
            closed.append(threading.get_ident() == thread)

    async def read(name):
        return [row async for row in fleet.stream("rows", "rows", name)]

    async with start_fleet(agent) as fleet:
        for names in ("abcd", "efgh"):
            got = await asyncio.gather(*map(read, names))
            assert got == [[["", name, True]] * 20 for name in names]
    assert closed == [True] * 8


async def test_a_failed_handler_frees_its_locals_without_a_collection(start_fleet):
    agent, held = Agent("hoarder"), []

    @agent.handler
    def fail():
        data = set()
        held.append(weakref.ref(data))
        raise ValueError

    async with start_fleet(agent) as fleet:
        gc.disable()
        try:
            with pytest.raises(RemoteError):
                await fleet.call("hoarder", "fail")
            await eventually(lambda: held[0]() is None, within=5)
        finally:
            gc.enable()


async def test_a_stop_hook_that_exits_skips_no_other(start_fleet):
    agent, ran = Agent("tidy"), []
    agent.handler(lambda: None, name="nothing")
    agent.on_stop(lambda: ran.append("last"))
    agent.on_stop(lambda: sys.exit(3))
    with pytest.raises(Exception, match=r"The hook .* raised SystemExit\(3\)"):
        async with start_fleet(agent):
            pass
    assert ran == ["last"]


def test_a_client_on_another_loop_is_refused_and_sends_nothing(start_fleet):
    agent, seen = counting()
    with start_fleet(agent) as blocking:
        fleet = blocking.fleet
        for use in (
            lambda: fleet.call("counter", "count", 1),
            lambda: fleet.gather("counter", "count", 1),
            lambda: fleet.submit("counter", "count", 1),
            lambda: fleet.submit_many("counter", "count", [1]),
            lambda: fleet.describe("counter"),
            lambda: fleet.store("notes"),
            lambda: fleet.scale("counter", 2),
            fleet.changed,
        ):
            with pytest.raises(ConfigError, match="another event loop"):
                asyncio.run(use())
        assert blocking.submit("counter", "count", 2).result() == 3
    assert seen == [2]


def test_a_plain_handler_may_emit_from_its_thread(start_fleet):
    agent = Agent("teller")

    @agent.handler
    def tell(ctx: Context):
        ctx.fleet.emit("told")

    with start_fleet(agent) as fleet:
        fleet.call("teller", "tell")
        assert any(event.kind == "told" for event in fleet.events(follow=True))


def test_a_fork_must_open_its_own_client_and_leaves_its_parents_alone(start_fleet):
    agent, seen = counting()

    def in_fork():
        for use in (lambda: fleet.call("counter", "count", 1), fleet.members, task.result):
            with pytest.raises(ConfigError, match="after the fork"):
                use()
        fleet.close()
        with connect(fleet.url, fleet=fleet.name) as own:
            assert own.call("counter", "count", 2) == 3

    with start_fleet(agent) as fleet:
        task = fleet.submit("counter", "count", 0)
        task.result()
        fork = multiprocessing.get_context("fork").Process(target=in_fork, daemon=True)
        fork.start()
        fork.join(30)
        assert fork.exitcode == 0
        assert fleet.call("counter", "count", 3) == 4
    assert seen == [0, 2, 3]


@pytest.mark.parametrize("jump", [-86_400, 86_400])
async def test_a_jump_of_the_wall_clock_moves_no_delay(start_fleet, monkeypatch, jump):
    agent, _ = counting()
    async with start_fleet(agent) as fleet:
        await (await fleet.submit("counter", "count", 0)).result()
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + jump)
        began = time.monotonic()
        task = await fleet.submit("counter", "count", 1, delay=0.5)
        assert await task.result(timeout=20) == 2
        assert time.monotonic() - began > 0.4


def test_the_servers_clock_is_asked_for_after_a_jump_and_only_its_answer_moves_it():
    clock = ServerClock(monotonic=0, wall=1000)
    clock.correct(5000, asked=1, answered=2)
    assert clock.read(2) == 5000
    assert not clock.should_ask(monotonic=10, wall=1010)
    assert clock.should_ask(monotonic=11, wall=9000)
    assert not clock.should_ask(monotonic=12, wall=9001)
    assert clock.read(12) == 5010
    assert clock.should_ask(monotonic=100, wall=9089)
