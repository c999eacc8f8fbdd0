"""Real processes, real signals. How quickly work moves is measured by `covey bench failover`."""

import asyncio
import os
import signal
from urllib.parse import urlsplit

import psutil
import pytest
from msgspec.structs import replace

from covey.bench.proxy import Proxy
from covey.protocol import CallTimeout, CrashLimit, OutcomeUnknown, StreamInterrupted
from covey.runtime import MemberLost, connect, launch
from covey.runtime.core.job import MOST_CRASHES
from covey.topologies import Hierarchical
from tests.probe import Work, probe
from tests.support import FAULTS, eventually, incarnations, member, node_behind, probes, replaced


def start(work):
    return asyncio.ensure_future(work)


@FAULTS
async def test_work_moves_off_a_lost_agent_which_then_returns(
    start_fleet, journal, held, release, fault
):
    async with start_fleet(probes(2)) as fleet:
        call = start(fleet.call("probe", "work", held))
        victim = member(fleet, (await journal.wait("start"))[0]["member"])
        os.kill(victim.pid, fault)
        first, second = await journal.wait("start", 2)
        assert second["member"] != victim.id and second["key"] == first["key"]
        release()
        if fault == signal.SIGSTOP:
            os.kill(victim.pid, signal.SIGCONT)
        assert await call == {"member": second["member"], "attempt": 2}
        returned = await replaced(fleet, victim)
        assert (returned.pid == victim.pid) == (fault == signal.SIGSTOP)
        assert await fleet.call(victim.id, "who") == victim.id


async def test_a_restart_leaves_alone_the_id_of_another_launchers_frozen_agent(start_fleet):
    async with start_fleet(probes(1)) as fleet, start_fleet(probes(2), name=fleet.name):
        await fleet.until(lambda view: len(view.routes.members) == 3)
        frozen, killed = member(fleet, "probe-0"), member(fleet, "probe-2")
        os.kill(frozen.pid, signal.SIGSTOP)
        await fleet.until(lambda view: not view.holds(frozen))
        os.kill(killed.pid, signal.SIGKILL)
        await replaced(fleet, killed)
        os.kill(frozen.pid, signal.SIGCONT)
        assert (await replaced(fleet, frozen)).pid == frozen.pid


@FAULTS
async def test_losing_the_hub_reruns_nothing_that_ran_elsewhere(
    start_fleet, journal, held, release, fault
):
    async with start_fleet(probes(3), topology="star") as fleet:
        calls = [start(fleet.call("probe-2", method, held)) for method in ("work", "work_once")]
        stream = fleet.stream("probe-2", "count", held)
        chunks = [await anext(stream)]
        await journal.wait("start", 3)
        hub = member(fleet, "probe-0")
        os.kill(hub.pid, fault)
        release()  # the answers now go to a hub that is gone
        sent_meanwhile = await fleet.call("probe-2", "echo", "meanwhile")
        chunks += [chunk async for chunk in stream]
        assert [(await call)["attempt"] for call in calls] == [1, 1]
        assert (sent_meanwhile, chunks) == ("meanwhile", list(range(2000)))
        assert len(journal.read("start")) == 3


@FAULTS
async def test_losing_a_relay_counts_nobody_twice(start_fleet, journal, held, release, fault):
    async with start_fleet(probes(5), topology=Hierarchical(fan_out=2)) as fleet:
        gathering = start(fleet.gather("probe", "tally", held, reduce="concatenate"))
        await journal.wait("start", 5)
        assert "probe-1" in fleet.routes.relays
        os.kill(member(fleet, "probe-1").pid, fault)
        release()
        heard = await fleet.broadcast("news", held)
        gathered = await gathering
        survivors = ["probe-0", "probe-2", "probe-3", "probe-4"]
        assert sorted(gathered.value) == survivors == heard
        assert isinstance(gathered.missing["probe-1"], MemberLost)
        assert len(journal.read("start")) == 5
        assert sorted(entry["member"] for entry in await journal.wait("heard", 4)) == survivors


async def test_work_moves_off_an_agent_that_is_cut_off(
    start_fleet, covey_server, journal, held, release
):
    async with start_fleet(probes(0)) as fleet, Proxy(urlsplit(covey_server.url).port) as proxy:
        async with launch(probes(1, name=fleet.name), url=replace(covey_server, url=proxy.url)):
            call = start(fleet.call("probe", "work", held))
            await journal.wait("start")
            distant = member(fleet, "probe-0")
            async with start_fleet(probes(1), name=fleet.name):
                proxy.cut()
                await journal.wait("start", 2)
                proxy.heal()
                await journal.wait("cancelled")
                release()
                assert await call == {"member": "probe-1", "attempt": 2}
                assert (await replaced(fleet, distant)).pid == distant.pid


async def test_answers_lost_with_a_connection_are_repeated_not_rerun(
    start_fleet, covey_server, journal, held, release
):
    async with start_fleet(probes(1)) as fleet, Proxy(urlsplit(covey_server.url).port) as proxy:
        async with connect(replace(covey_server, url=proxy.url), fleet=fleet.name) as client:
            answer_lost = start(client.call("probe", "work_once", held))
            await journal.wait("start")
            proxy.cut()
            request_lost = start(client.call("probe", "work_once", held))
            release()
            await journal.wait("finish")
            proxy.drop()
            proxy.heal()
            await asyncio.gather(answer_lost, request_lost)
        assert len(journal.read("start")) == 2


@pytest.mark.parametrize("topology", ["mesh", "star"])
@pytest.mark.parametrize("lost", [False, True])
async def test_answers_are_sent_again_if_lost_and_not_if_slow(
    start_fleet, journal, topology, lost, monkeypatch
):
    monkeypatch.setattr("covey.runtime.calls.caller.POLL_EVERY", 0.02)
    monkeypatch.setattr("covey.runtime.calls.scatter._POLL_EVERY", 0.02)
    async with start_fleet(probe, replicas=2, topology=topology) as fleet:
        links, delayed, work = node_behind(fleet).links, [], Work(journal.path)
        restore = links.deliver_to(lambda *arrival: delayed.append(arrival))
        stream = fleet.stream("probe-1", "who")
        calls = [fleet.call("probe-1", "work", work), fleet.gather("probe", "tally", work)]
        answers = asyncio.gather(*calls, anext(stream))
        await eventually(lambda: sum(e.status == "sent" for e, _ in delayed) >= 10)
        await eventually(lambda: sum(e.status == "unknown" for e, _ in delayed) >= 5)
        statuses = [e.status for e, _ in delayed if e.status in ("ok", "chunk", "end")]
        assert sorted(statuses) == ["chunk", "end", "ok", "ok", "ok"]
        restore()
        for arrival in [] if lost else delayed:
            fleet.deliver(*arrival)
        called, gathered, chunk = await answers
        assert called["attempt"] == 1 and gathered.complete and chunk == "probe-1"
        assert len(journal.read("start")) == 3


async def test_at_most_once_work_and_cut_streams_fail_rather_than_repeat(
    start_fleet, journal, held
):
    async with start_fleet(probes(2)) as fleet:
        call = start(fleet.call("probe", "work_once", held, key="same"))
        stream = fleet.stream("probe", "count", held, key="same")
        assert [await anext(stream) for _ in range(3)] == [0, 1, 2]
        os.kill((await journal.wait("start", 2))[0]["pid"], signal.SIGKILL)
        with pytest.raises(OutcomeUnknown):
            await call
        with pytest.raises(StreamInterrupted, match="after 3 chunks"):
            await anext(stream)
        assert len(journal.read("start")) == 2


async def test_a_poison_request_fails_alone(start_fleet, journal):
    async with start_fleet(probes(1, concurrency=16)) as fleet:
        poison = start(fleet.call("probe", "poison", Work(journal.path, 0.05)))
        innocent = [start(fleet.call("probe", "work", Work(journal.path, 0.15))) for _ in range(6)]
        with pytest.raises(CrashLimit, match="probe-0"):
            await poison
        assert len(await asyncio.gather(*innocent)) == 6
        assert len(journal.read("poison")) == MOST_CRASHES


SLOW = [
    "block_loop",
    "hold_gil_idle",
    "hold_gil_computing",
    "hold_gil_repeatedly",
    "sleep_in_thread",
]


@pytest.mark.parametrize("seconds", [3, pytest.param(10, marks=pytest.mark.long)])
async def test_slow_is_not_dead(start_fleet, journal, seconds):
    async with start_fleet(probes(len(SLOW) + 1)) as fleet:
        before, work = incarnations(fleet), Work(journal.path, seconds)
        await asyncio.gather(*(fleet.call(f"probe-{n}", m, work) for n, m in enumerate(SLOW)))
        assert incarnations(fleet) == before
        assert len(journal.read("start")) == len(SLOW)


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_minutes_of_saturation_kill_nobody(start_fleet, journal):
    async with start_fleet(probes(4 * os.cpu_count() + 1)) as fleet:
        before = incarnations(fleet)
        minute = start(fleet.call("probe-0", "work", Work(journal.path, 65)))
        burners = [member.id for member in fleet.members()[1:]]
        await asyncio.gather(*(fleet.call(id, "burn", Work(journal.path, 120)) for id in burners))
        assert (await minute)["attempt"] == 1 and incarnations(fleet) == before


async def test_a_process_whose_handler_ignores_cancellation_is_replaced(start_fleet, journal):
    methods = ["ignore_cancellation", "sleep_in_thread", "block_loop", "block_loop_in_subtask"]
    async with start_fleet(probes(4)) as fleet:
        stuck = fleet.members()
        bystander = start(fleet.call("probe-0", "work", Work(journal.path, 6.5)))
        forever = Work(journal.path, 600)
        calls = (
            fleet.call(m.id, name, forever, timeout=0.5)
            for m, name in zip(stuck, methods, strict=True)
        )
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, CallTimeout)
        for old in stuck:
            assert (await replaced(fleet, old)).pid != old.pid
        assert (await bystander)["attempt"] == 1


async def test_a_process_whose_loop_is_blocked_outside_any_handler_is_replaced(start_fleet):
    async with start_fleet(probes(1)) as fleet:
        old = member(fleet, "probe-0")
        await fleet.call("probe", "block_loop_later", 1)
        assert (await replaced(fleet, old)).pid != old.pid


async def test_a_signal_to_a_handlers_fork_ends_the_fork_and_not_the_agent(start_fleet):
    async with start_fleet(probes(1)) as fleet:
        before = incarnations(fleet)
        assert await fleet.call("probe", "fork_and_terminate", timeout=15) == -signal.SIGTERM
        assert await fleet.call("probe", "who") == "probe-0" and incarnations(fleet) == before


async def test_an_agent_whose_internal_task_dies_exits_with_an_error(start_fleet):
    async with start_fleet(probes(1)) as fleet:
        old = member(fleet, "probe-0")
        await fleet.broadcast("break")
        await replaced(fleet, old)
        causes = [event.details["cause"] async for event in fleet.events() if event.kind == "dead"]
        assert causes[0] == "it exited with status 1"


@FAULTS
async def test_everything_carries_on_after_a_server_outage(tmp_path, journal, held, release, fault):
    async with launch(probes(3), folder=tmp_path, topology="star") as fleet:
        before = incarnations(fleet)
        calls = [start(fleet.call("probe", "work", held)) for _ in range(6)]
        await journal.wait("start", 6)
        (server,) = [
            p for p in psutil.Process().children() if str(tmp_path) in " ".join(p.cmdline())
        ]
        server.send_signal(fault)
        release()
        during = start(fleet.call("probe", "echo", "during"))
        await asyncio.sleep(2)
        if fault == signal.SIGSTOP:
            server.resume()
        assert await during == "during" and len(await asyncio.gather(*calls)) == 6
        await asyncio.sleep(2.5)
        assert incarnations(fleet) == before and len(journal.read("start")) == 6
