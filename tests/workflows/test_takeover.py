"""Real processes, real signals."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from covey.bench.harness import scratch_server
from covey.runtime import Fleet, FleetConfig, RoleConfig
from covey.runtime.membership.joining import open_node, outsider_id
from covey.workflows import Command, JetStreamSaver, RunFailed, Runs, interrupt
from tests.support import eventually
from tests.workflows.graphs import chain, collect, note, thread


def served(role, replicas=2):
    run = f"tests.workflows.served:{role}"
    return FleetConfig(agents={role: RoleConfig(run=run, replicas=replicas)})


def settings(journal):
    return {"thread_id": "t", "config": {"configurable": {"journal": journal.path}}}


def release(journal):
    Path(f"{journal.path}.release").touch()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
async def test_another_replica_continues_a_run_and_repeats_only_what_was_not_stored(
    start_fleet, journal, fault
):
    async with start_fleet(served("orders")) as fleet:
        runs = Runs(fleet)
        first = await runs.start("orders", {}, **settings(journal))
        followed = asyncio.create_task(collect(runs.events("t", first.run_id)))
        queued = await runs.start("orders", {"log": ["next"]}, **settings(journal))
        [began] = await journal.wait("slow")

        async def quick_is_stored():
            return (await runs.state("t")).next == ("slow",)

        await eventually(quick_is_stored)
        os.kill(began["pid"], fault)
        _, again = await journal.wait("slow", 2)
        assert again["key"] == began["key"] and again["pid"] != began["pid"]
        assert [len(journal.read(name)) for name in ("first", "quick", "charge")] == [1, 1, 1]
        release(journal)
        if fault == signal.SIGSTOP:
            os.kill(began["pid"], signal.SIGCONT)  # it wakes believing that it is the driver

        once = ["first", "quick", "charge", "slow", "last"]
        assert (await runs.wait(first)).values["log"] == once
        assert (await runs.wait(queued)).values["log"] == [*once, "next", *once]
        assert len(journal.read("last")) == 2
        events = await followed
        assert [event.node for event in events if event.kind == "updates"] == [
            name for name in once if name != "charge"
        ]
        assert [event.kind for event in events].count("adopted") == 1


async def test_a_dag_and_its_caller_outlive_the_only_replica(start_fleet, journal):
    async with start_fleet(served("pipeline", replicas=1)) as fleet:
        request = {"input": {}, **settings(journal)}
        call = asyncio.create_task(fleet.call("pipeline", "invoke", request))
        os.kill((await journal.wait("late"))[0]["pid"], signal.SIGKILL)
        await journal.wait("late", 2)
        release(journal)
        assert (await call)["values"] == {"early": "early", "late": "late"}
        assert len(journal.read("early")) == 1


async def test_a_run_that_kills_its_process_fails_alone_and_can_be_resumed(start_fleet, journal):
    async with start_fleet(served("poisoned")) as fleet:
        runs = Runs(fleet)
        *innocent, poison = [
            await runs.start("poisoned", {"log": [id]}, **settings(journal) | {"thread_id": id})
            for id in [*"abcdef", "poison"]
        ]
        release(journal)
        with pytest.raises(RunFailed, match="CrashLimit"):
            await runs.wait(poison)
        assert {(await runs.wait(run)).status for run in innocent} == {"done"}
        Path(f"{journal.path}.mended").touch()
        assert (await runs.wait(await runs.resume("poison"))).status == "done"


@pytest.mark.long
async def test_kills_at_random_moments_lose_and_double_no_step(start_fleet, journal):
    async with start_fleet(served("counter", replicas=3)) as fleet:
        runs, pick, seen = Runs(fleet), random.Random(1), 0
        run = await runs.start("counter", {}, **settings(journal))
        for _ in range(5):
            calls = await journal.wait("count", seen + pick.randrange(2, 20))
            if len(calls) < 300:
                os.kill(calls[-1]["pid"], signal.SIGKILL)
                await asyncio.sleep(0.05)
                seen = min(len(journal.read("count")), 300)
        assert (await runs.wait(run)).values["log"] == ["count"] * 400
        assert len({call["key"] for call in journal.read("count")}) == 400


SCRIPT = """
import os, sys
from covey.runtime import connect
from covey.workflows import JetStreamSaver, interrupt
from tests.workflows.graphs import chain, note, thread

with connect(sys.argv[1], fleet=sys.argv[2]) as fleet:
    saver = JetStreamSaver(fleet)
    chain(a=note("a"), b=lambda _: interrupt("?")).compile(saver).invoke({}, thread("paused"))
    chain(a=note("a"), b=lambda _: os._exit(7)).compile(saver).invoke({}, thread("crashed"))
"""


async def test_what_a_script_left_paused_or_unfinished_is_resumed_from_another_process(start_fleet):
    async with start_fleet() as fleet:
        command = [sys.executable, "-c", SCRIPT, fleet.url, fleet.name]
        assert await asyncio.to_thread(subprocess.call, command) == 7
        saver = JetStreamSaver(fleet)
        asking = chain(a=note("rerun"), b=lambda _: {"log": [interrupt("?")]}).compile(saver)
        assert await asking.ainvoke(Command(resume="b"), thread("paused")) == {"log": ["a", "b"]}
        mended = chain(a=note("rerun"), b=note("b")).compile(saver)
        assert await mended.ainvoke(None, thread("crashed")) == {"log": ["a", "b"]}


async def test_a_run_goes_on_through_a_crash_of_the_server():
    async def step(state):
        if len(state["log"]) == 50:
            crash.set()
        return {"log": [str(len(state["log"]))]}

    crash, builder = asyncio.Event(), chain(step=step)
    builder.add_conditional_edges("step", lambda state: "step" if len(state["log"]) < 200 else [])
    async with (
        scratch_server(sync=False) as server,
        open_node(server.access, "test", outsider_id("client")) as node,
    ):
        graph = builder.compile(JetStreamSaver(Fleet(node)))
        run = asyncio.create_task(graph.ainvoke({}, thread()))
        await crash.wait()
        os.kill(server.child.pid, signal.SIGKILL)
        await server.child.wait()
        await server.restart()
        assert await run == {"log": [str(number) for number in range(200)]}
        assert (await graph.aget_state(thread())).values == run.result()
