"""Real processes, real signals. How quickly tasks move is measured by `covey bench tasks`."""

import asyncio
import os
import signal
from urllib.parse import urlsplit

import psutil
import pytest
from msgspec.structs import replace

from covey.bench.proxy import Proxy
from covey.protocol import CrashLimit, OutcomeUnknown, StorageFull
from covey.protocol.limits import MIB
from covey.runtime import launch
from covey.runtime.durable import expiry, tickets
from covey.runtime.durable.keyed_storage import KeyedStorage
from covey.runtime.launcher.server import private_server
from covey.runtime.testing import FleetStarter
from covey.workflows import START, Runs, StateGraph
from tests.probe import Work, probe, work
from tests.support import FAULTS, eventually, incarnations, member, probes, replaced

# Sooner than a parked ticket comes back by itself, so the death itself must have recalled it.
PROMPTLY = tickets.PARK_FOR - 3


@FAULTS
async def test_a_task_moves_off_a_lost_agent_whose_late_result_is_refused(
    start_fleet, journal, held, release, fault
):
    async with start_fleet(probes(2)) as fleet:
        task = await fleet.submit("probe", "work", held, retries=0)
        victim = member(fleet, (await journal.wait("start"))[0]["member"])
        os.kill(victim.pid, fault)
        first, second = await asyncio.wait_for(journal.wait("start", 2), PROMPTLY)
        assert first["key"] == second["key"] == task.id
        release()
        result = await task.result()
        if fault == signal.SIGSTOP:
            os.kill(victim.pid, signal.SIGCONT)
        await replaced(fleet, victim)
        assert result == await task.result() == {"member": second["member"], "attempt": 2}
        assert [attempt.crashed for attempt in (await task.status()).history] == [True, False]


async def test_a_slow_search_for_lost_runs_holds_up_no_lost_task(
    start_fleet, journal, held, release, monkeypatch
):
    async def search_for_ever(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(KeyedStorage, "recover", search_for_ever)
    graph = StateGraph(dict).add_node("idle", lambda state: {}).add_edge(START, "idle")
    heir = graph.compile().as_agent("probe")
    heir.handler(work)
    async with start_fleet(probes(1)) as fleet:
        task = await fleet.submit("probe", "work", held)
        [first] = await journal.wait("start")
        async with start_fleet(heir, name=fleet.name):
            runs = Runs(fleet)
            await runs.wait(await runs.start("probe", {}))
            os.kill(first["pid"], signal.SIGSTOP)
            _, second = await asyncio.wait_for(journal.wait("start", 2), PROMPTLY)
            assert second["pid"] == os.getpid()
            os.kill(first["pid"], signal.SIGCONT)
            release()
            assert (await task.result())["attempt"] == 2


async def test_a_task_delivered_to_a_frozen_agent_runs_elsewhere_uncounted(start_fleet):
    async with start_fleet(probes(2)) as fleet:
        await (await fleet.submit("probe", "who")).result()
        frozen = member(fleet, "probe-0")
        os.kill(frozen.pid, signal.SIGSTOP)
        tasks = [await fleet.submit("probe", "who") for _ in range(4)]
        assert [await task.result(PROMPTLY) for task in tasks] == ["probe-1"] * 4
        assert [(await task.status()).attempts for task in tasks] == [1] * 4
        os.kill(frozen.pid, signal.SIGCONT)


async def test_an_agent_that_is_cut_off_has_its_handler_cancelled(
    start_fleet, covey_server, journal, held, release
):
    async with start_fleet(probes(0)) as fleet, Proxy(urlsplit(covey_server.url).port) as proxy:
        async with launch(probes(1, name=fleet.name), url=replace(covey_server, url=proxy.url)):
            task = await fleet.submit("probe", "work", held)
            await journal.wait("start")
            async with start_fleet(probes(1), name=fleet.name):
                proxy.cut()
                await journal.wait("start", 2)
                proxy.heal()
                assert (await journal.wait("cancelled"))[0]["member"] == "probe-0"
                release()
                assert await task.result() == {"member": "probe-1", "attempt": 2}


async def test_a_stopping_agent_hands_back_at_no_cost(start_fleet, journal, held, release):
    async with start_fleet(probes(1, drain_timeout=0.1)) as fleet:
        task = await fleet.submit("probe", "work", held, retries=0)
        once = await fleet.submit("probe", "work_once", held)
        os.kill((await journal.wait("start", 2))[0]["pid"], signal.SIGTERM)
        with pytest.raises(OutcomeUnknown):
            await once.result()
        await journal.wait("start", 3)
        release()
        assert (await task.result())["attempt"] == (await task.status()).attempts == 1


async def test_an_at_most_once_task_fails_rather_than_repeat(start_fleet, journal, held):
    async with start_fleet(probes(1)) as fleet:
        task = await fleet.submit("probe", "work_once", held)
        os.kill((await journal.wait("start"))[0]["pid"], signal.SIGKILL)
        with pytest.raises(OutcomeUnknown, match="probe-0"):
            await task.result(PROMPTLY)
        assert len(journal.read("start")) == 1


async def test_a_poison_task_fails_alone(start_fleet, journal):
    async with start_fleet(probes(1, concurrency=16)) as fleet:
        work = Work(journal.path, 0.15)
        innocent = await fleet.submit_many("probe", "work", [work] * 6, retries=0)
        poison = await fleet.submit("probe", "poison", Work(journal.path, 0.02), retries=0)
        with pytest.raises(CrashLimit, match="probe-0"):
            await poison.result()
        assert len([result async for result in innocent.results()]) == 6
        assert len(journal.read("poison")) == (await poison.status()).attempts == 3


async def test_slow_is_not_dead(start_fleet, journal):
    methods = ["block_loop", "hold_gil_idle", "sleep_in_thread"]
    async with start_fleet(probes(len(methods) + 1, concurrency=1)) as fleet:
        before = incarnations(fleet)
        tasks = [await fleet.submit("probe", name, Work(journal.path, 3)) for name in methods]
        await journal.wait("start", len(methods))
        for name in methods:  # as another agent's death would
            await fleet.tasks.storage.queue.recall("probe", name)
        for task in tasks:
            await task.result()
        assert incarnations(fleet) == before and len(journal.read("start")) == len(methods)


async def test_a_killed_server_loses_nothing_and_reruns_nothing(tmp_path, journal, held, release):
    async with launch(probes(2, concurrency=8), folder=tmp_path) as fleet:
        finished = await fleet.submit_many("probe", "work", [Work(journal.path)] * 50)
        assert len([result async for result in finished.results()]) == 50
        open = await fleet.submit_many("probe", "work", [held] * 50)
        delayed = await fleet.submit("probe", "work", held, delay=0.5)
        await journal.wait("start", 66)
        (server,) = [
            p for p in psutil.Process().children() if str(tmp_path) in " ".join(p.cmdline())
        ]
        server.kill()
        release()
        during = await fleet.submit("probe", "work", held)
        for task in (*finished, *open, delayed, during):
            assert (await task.result())["attempt"] == 1
        assert len(journal.read("start")) == 102


async def test_a_small_server_is_never_filled_so_its_fleet_still_fails_over(
    tmp_path, journal, held, release
):
    small = {"jetstream": {"store_dir": str(tmp_path), "max_file_store": 48 * MIB}}
    async with (
        private_server(tmp_path, sync=False, settings=small) as server,
        launch(probes(1, concurrency=1), url=server.access) as fleet,
    ):
        task = await fleet.submit("probe", "work", held)
        await journal.wait("start")
        with pytest.raises(StorageFull, match="covey tasks configure"):
            await fleet.submit_many("probe", "who", ["x" * 200_000] * 300, prefix="big")
        os.kill(member(fleet, "probe-0").pid, signal.SIGKILL)
        release()
        assert (await task.result())["attempt"] == 2

        async def is_drained():
            return not any(queue.queued + queue.running for queue in await fleet.tasks.queues())

        await eventually(is_drained)
        await (await fleet.submit("probe", "who", "x" * 200_000)).result()


async def test_a_killed_server_brings_back_no_expired_task(tmp_path, monkeypatch):
    monkeypatch.setattr(expiry, "_SETTLED_AFTER", 0)
    async with (
        private_server(tmp_path) as server,
        FleetStarter(server.access)(probe) as fleet,
    ):
        unfinished = await fleet.submit("probe", "echo", "x" * 5000, delay=600)
        await (await fleet.submit("probe", "echo")).result()
        await fleet.tasks.configure(keep=1)

        async def pages():
            return [page.key async for page, _ in fleet.tasks.storage.table.scan()]

        async def one_is_left():
            return len(await pages()) == 1

        await eventually(one_is_left)
        server.child.signal(signal.SIGKILL)
        await server.child.wait()
        await server.restart()
        assert await unfinished.payload() == "x" * 5000
        assert [task.id async for task in fleet.tasks.list()] == [unfinished.id]
