"""A backup of a working fleet restores every accepted run, however the copies interleave."""

import asyncio
import contextlib
from typing import TypedDict

import pytest

from covey.bench.harness import scratch_server
from covey.runtime.backup import backup, restore, threads
from covey.runtime.backup.copying import StreamCopy
from covey.runtime.testing import FleetStarter
from covey.workflows import START, Runs, StateGraph, interrupt, sleep, wait_for
from tests.support import eventually


class Job(TypedDict):
    what: str
    done: bool


def worker(gate):
    async def work(job):
        if job["what"] == "ask":
            interrupt("Sure?")
        if job["what"] == "wait":
            await gate.wait()
        return {"done": True}

    return StateGraph(Job).add_node(work).add_edge(START, "work").compile().as_agent("worker")


def opened():
    gate = asyncio.Event()
    gate.set()
    return gate


async def listed(fleet):
    page, _ = await fleet.work.page("runs", limit=1000)
    return {thread.address.key: thread.state for thread in page}


async def until_listed(fleet, expected):
    async def agrees():
        return await listed(fleet) == expected

    with contextlib.suppress(AssertionError):  # The next line says what differs.
        await eventually(agrees)
    assert await listed(fleet) == expected


async def restores_to(path, name, expected):
    async with scratch_server(sync=False) as server:
        await restore(path, server.access)
        async with FleetStarter(server.access)(worker(opened()), name=name) as fleet:
            await until_listed(fleet, expected)
            for thread, state in expected.items():
                assert (await Runs(fleet).state(thread)).values.get("done", False) is (
                    state == "done"
                )


async def test_deadlines_and_buffered_signals_are_restored(start_fleet, covey_server, tmp_path):
    def work(job):
        sleep(3600)
        return {"what": wait_for("paid")}

    agent = StateGraph(Job).add_node(work).add_edge(START, "work").compile().as_agent("worker")
    async with start_fleet(agent) as fleet:
        run = await Runs(fleet).start("worker", {}, thread_id="t")
        await Runs(fleet).signal("t", "paid", "in full")
        await until_listed(fleet, {"t": "waiting"})
        waits = (await Runs(fleet).summary("t")).waits
        await backup(tmp_path / "fleet.zip", covey_server, fleet=fleet.name)
    async with scratch_server(sync=False) as server:
        await restore(tmp_path / "fleet.zip", server.access)
        async with FleetStarter(server.access)(agent, name=fleet.name) as restored:
            assert (await Runs(restored).summary("t")).waits == waits
            await restored.skip(3600)
            assert (await Runs(restored).wait(run)).values["what"] == "in full"


async def test_running_and_queued_runs_go_on_and_threads_still_expire(start_fleet, tmp_path):
    gate = asyncio.Event()
    async with start_fleet(worker(gate), concurrency=2) as fleet:
        runs = Runs(fleet)
        await runs.wait(await runs.start("worker", {"what": "ask"}, thread_id="paused"))
        await runs.wait(await runs.start("worker", {"what": ""}, thread_id="brief", ttl=1.5))
        for number in range(5):
            await runs.start("worker", {"what": "wait"}, thread_id=f"open {number}")
        await backup(tmp_path / "fleet.zip", fleet.url, fleet=fleet.name)
        gate.set()
    expected = {"paused": "paused", **{f"open {number}": "done" for number in range(5)}}
    await restores_to(tmp_path / "fleet.zip", fleet.name, expected)


async def test_a_run_that_ends_after_its_log_was_copied_runs_again(
    start_fleet, tmp_path, monkeypatch
):
    gate, complete = asyncio.Event(), threads.complete
    async with start_fleet(worker(gate)) as fleet:
        await Runs(fleet).start("worker", {"what": "wait"}, thread_id="a thread")

        async def late(copy, subjects):
            gate.set()
            await until_listed(fleet, {"a thread": "done"})
            await complete(copy, subjects)

        monkeypatch.setattr(threads, "complete", late)
        await backup(tmp_path / "fleet.zip", fleet.url, fleet=fleet.name)
    await restores_to(tmp_path / "fleet.zip", fleet.name, {"a thread": "done"})


@pytest.mark.parametrize("records_copied_again", [True, False])
async def test_a_thread_whose_log_was_copied_after_its_record_is_not_stranded(
    start_fleet, tmp_path, monkeypatch, records_copied_again
):
    gate, add = asyncio.Event(), StreamCopy.add
    started = ["old thread", "new", *["new thread"] * records_copied_again]
    async with start_fleet(worker(gate)) as fleet:
        runs = Runs(fleet)
        await runs.wait(await runs.start("worker", {"what": ""}, thread_id="old thread"))
        await until_listed(fleet, {"old thread": "done"})

        async def add_late(copy, stream):
            if stream.endswith("~threads"):
                assert any(name.endswith("~keyed") for name in copy.streams)
                for thread in started:
                    await runs.start("worker", {"what": "wait", "done": False}, thread_id=thread)
            await add(copy, stream)

        monkeypatch.setattr(StreamCopy, "add", add_late)
        if not records_copied_again:  # It is as if the records had yet to be written.
            monkeypatch.setattr(threads, "complete", lambda *_: asyncio.sleep(0))
        await backup(tmp_path / "fleet.zip", fleet.url, fleet=fleet.name)
        gate.set()
    await restores_to(tmp_path / "fleet.zip", fleet.name, dict.fromkeys(started, "done"))
