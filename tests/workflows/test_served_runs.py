"""Served runs as durable work: slots, drains, pauses, tasks, listing and expiry."""

import asyncio

import pytest

from covey.protocol import InvalidName
from covey.runtime import Agent
from covey.runtime.launcher.embedded import embedded
from covey.workflows import (
    Command,
    Dag,
    InvalidAnswer,
    JetStreamSaver,
    Remote,
    RunCancelled,
    RunFailed,
    Runs,
    Superseded,
    interrupt,
)
from covey.workflows.log import retention
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Ended
from tests.support import eventually, node_behind
from tests.workflows.graphs import ask, chain, collect, note, side_by_side, thread


def serve(builder, *, ttl=None):
    return builder.compile().as_agent("g", ttl=ttl)


def approval(gate):
    async def think(state):
        await gate.wait()

    def approve(state):
        return {"log": [interrupt("Refund?")]} if state["log"][-1] == "refund" else None

    return chain(think=think, approve=approve)


def opened():
    gate = asyncio.Event()
    gate.set()
    return gate


async def ids(runs, **filters):
    return [summary.thread_id for summary in await runs.threads(**filters)]


async def test_runs_hold_slots_and_their_callers_hold_none(start_fleet):
    running, most = set(), 0

    async def work(state, runtime):
        nonlocal most
        running.add(runtime)
        most = max(most, len(running))
        await asyncio.sleep(0.02)
        running.remove(runtime)

    async with start_fleet(serve(chain(work=work)), concurrency=2) as fleet:
        await asyncio.gather(*(fleet.call("g", "invoke", {"input": {}}) for _ in range(12)))
    assert most == 2


async def test_a_run_that_only_waits_for_remote_nodes_holds_no_slot(start_fleet):
    far, arrived, everyone = Agent("far"), [], asyncio.Event()

    @far.passive
    async def meet(state):
        arrived.append(1)
        if len(arrived) == 8:
            everyone.set()
        await everyone.wait()
        return {"log": ["met"]}

    builder = side_by_side(a=Remote("far", "meet"), b=Remote("far", "meet"), c=note("here"))
    async with start_fleet(far, serve(builder), concurrency=1) as fleet:
        results = await asyncio.gather(*(fleet.call("g", "invoke", {"input": {}}) for _ in "1234"))
    assert [result["values"]["log"] for result in results] == [["met", "met", "here"]] * 4


async def test_a_run_that_is_cancelled_while_it_waits_leaves_its_slot_to_the_next(start_fleet):
    far, arrived = Agent("far"), []

    @far.passive
    async def hang(state):
        arrived.append(1)
        if len(arrived) == 1:
            await asyncio.Event().wait()

    async with start_fleet(far, serve(chain(a=Remote("far", "hang"))), concurrency=1) as fleet:
        runs = Runs(fleet)
        first, second = [await runs.start("g", {}, thread_id="t") for _ in "12"]
        await eventually(lambda: arrived)
        await runs.cancel("t", first.run_id)
        assert (await runs.wait(second)).status == "done"
        assert (await fleet.call("g", "invoke", {"input": {}}))["status"] == "done"


async def test_a_late_cancel_does_not_change_how_a_run_ended(start_fleet):
    async with start_fleet(serve(chain(a=note("a")))) as fleet:
        runs = Runs(fleet)
        await runs.wait(run := await runs.start("g", {}))
        journal = Journal(runs.saver, run.thread_id)
        await journal.refresh()
        await journal.post(Ended(run.run_id, "cancelled"))
        assert (await runs.wait(run)).status == "done"


async def test_a_run_can_wait_for_a_child_on_its_own_role_with_one_slot(start_fleet):
    async def descend(state, runtime):
        if len(state["log"]) < 3:
            runs = Runs(runtime.fleet)
            child = await runs.wait(await runs.start("g", {"log": [*state["log"], "down"]}))
            return {"log": [str(len(child.values["log"]))]}
        return None

    async with start_fleet(serve(chain(descend=descend)), concurrency=1) as fleet:
        assert (await fleet.call("g", "invoke", {"input": {}}))["values"] == {"log": ["2"]}


@pytest.mark.parametrize("shape", ["graph", "subgraph", "dag"])
async def test_a_drain_finishes_the_running_node_and_hands_over_the_rest(start_fleet, shape):
    ran, gate = [], asyncio.Event()

    def step(name):
        async def run(state=None, *, runtime):
            ran.append((name, runtime.fleet.id))
            await gate.wait()

        return run

    builder = chain(a=step("a"), b=step("b"))
    if shape == "subgraph":
        builder = chain(inner=builder.compile())
    elif shape == "dag":
        builder = Dag().add_task("a", step("a")).add_task("b", step("b")).add_order_edge("a", "b")
    async with start_fleet(serve(builder), replicas=0) as fleet:
        async with embedded(serve(builder), node_behind(fleet), concurrency=4) as worker:
            run = await Runs(fleet).start("g", {})
            [(_, first)] = await eventually(lambda: ran)
            draining = asyncio.create_task(worker.drain())
            await fleet.until(lambda view: view.members[first].state == "draining")
            gate.set()
            await draining
        assert [name for name, _ in ran] == ["a"]
        async with embedded(serve(builder), node_behind(fleet), concurrency=4):
            assert (await Runs(fleet).wait(run)).status == "done"
    assert [name for name, _ in ran] == ["a", "b"]


async def test_a_run_is_stored_with_no_replica_and_gets_the_roles_ttl(start_fleet):
    agent = serve(chain(a=note("a")), ttl=1)
    async with start_fleet(agent, replicas=0) as fleet:
        runs = Runs(fleet)
        good, bad = await runs.start("g", {}, thread_id="t"), await runs.start("g", {"lgo": []})
        assert await ids(runs, status="running") == [bad.thread_id, "t"]
        waits = asyncio.gather(runs.wait(good), runs.wait(bad), return_exceptions=True)

        async def expired():
            return not (await runs.saver.last("t") or (await fleet.work.page("runs"))[0])

        async with embedded(agent, node_behind(fleet), concurrency=4):
            result, error = await waits
            assert result.values == {"log": ["a"]} and "Did you mean 'log'" in error.message
            await eventually(expired)


async def test_input_waits_behind_a_pause_and_the_answer_overtakes_it(start_fleet):
    gate = asyncio.Event()
    async with start_fleet(serve(approval(gate))) as fleet:
        runs = Runs(fleet)

        def say(text):
            return runs.start("g", {"log": [text]}, thread_id="t", run_id=text)

        refund, _ = await say("refund"), await say("before")
        gate.set()
        assert (await runs.wait(refund)).status == "paused"
        unwanted, during = await say("unwanted"), await say("during")
        await runs.cancel("t", "unwanted")
        with pytest.raises(RunCancelled):
            await runs.wait(unwanted)
        summary = await runs.summary("t")
        assert (summary.status, summary.runs) == ("paused", ["before", "during"])
        assert await ids(runs, status="paused") == ["t"]
        answered = await runs.resume("t", "yes")
        assert (await runs.wait(during)).values["log"] == ["refund", "yes", "before", "during"]
        assert (await runs.wait(answered)).values["log"] == ["refund", "yes"]


@pytest.mark.parametrize("how", ["served", "direct", "direct answer"])
async def test_whatever_closes_a_pause_lets_the_input_behind_it_run(start_fleet, how):
    async with start_fleet(serve(approval(opened()))) as fleet:
        runs, graph = Runs(fleet), approval(opened()).compile(JetStreamSaver(fleet))
        paused = await runs.wait(await runs.start("g", {"log": ["refund"]}, thread_id="t"))
        behind = await runs.start("g", {"log": ["behind"]}, thread_id="t")
        if how == "served":
            await runs.start("g", {"log": ["new"]}, thread_id="t", replace_pause=True)
        else:
            given = {"log": ["new"]} if how == "direct" else Command(resume="new")
            await graph.ainvoke(given, thread())
        assert (await runs.wait(behind)).values["log"] == ["refund", "new", "behind"]
        replaced = [event.data for event in await collect(runs.events("t", kinds=["replaced"]))]
        assert replaced == ([] if "answer" in how else [{"ids": [paused.interrupts[0].id]}])


async def test_a_bare_resume_does_not_pass_a_pause_that_came_after_it(start_fleet):
    gate = asyncio.Event()
    async with start_fleet(serve(approval(gate))) as fleet:
        runs = Runs(fleet)
        await runs.start("g", {"log": ["refund"]}, thread_id="t")
        early = await runs.resume("t")
        gate.set()
        with pytest.raises(RunFailed, match=InvalidAnswer.__name__):
            await runs.wait(early)
        assert (await runs.summary("t")).interrupts


async def test_a_task_is_retried_from_its_failed_node_and_a_reused_id_is_new_work(start_fleet):
    ran = []

    def flaky(state):
        ran.append("flaky")
        if len(ran) < 4:
            raise ConnectionError("not yet")

    async with start_fleet(serve(chain(a=lambda _: ran.append("a"), flaky=flaky))) as fleet:
        await fleet.tasks.configure(keep=1)

        async def result(text):
            request = {"input": {"log": [text]}}
            task = await fleet.submit("g", "invoke", request, id="report", backoff=0.01)
            return (await task.result())["values"]["log"]

        async def forgotten():
            return not await fleet.tasks.storage.table.read(["report"])

        assert await result("monday") == ["monday"]
        assert ran == ["a", "flaky", "flaky", "flaky"]
        await eventually(forgotten)
        assert await result("friday") == ["friday"]


async def test_a_served_run_appends_once_for_its_request_and_once_for_each_step(start_fleet):
    async with start_fleet(serve(chain(a=note("a"), b=note("b")))) as fleet:
        await fleet.call("g", "invoke", {"input": {}, "thread_id": "t"})
        assert len(await collect(JetStreamSaver(fleet).read("t", 0))) == 3


async def test_a_lower_fencing_token_cannot_take_a_run(start_fleet):
    async with start_fleet(serve(chain(a=note("a"))), replicas=0) as fleet:
        run, saver = await Runs(fleet).start("g", {}), JetStreamSaver(fleet)

        async def take(token):
            journal = Journal(saver, run.thread_id, run.run_id, saver.new_token())
            await journal.refresh()
            journal.claim(token, takeover=True)
            await journal.write([])
            return journal

        earlier, _ = await take(5), await take(7)
        with pytest.raises(Superseded):
            await take(6)
        with pytest.raises(Superseded):
            await earlier.write([])


async def test_threads_page_by_cursor_under_every_filter(start_fleet):
    async with start_fleet(serve(chain(a=ask("?")))) as fleet:
        runs, direct = Runs(fleet), chain(a=note("a")).compile(JetStreamSaver(fleet))
        for n in range(7):
            owner = "ada" if n % 2 else "bob"
            await runs.wait(await runs.start("g", {}, thread_id=f"order {n}", owner=owner))
        await direct.ainvoke({}, thread("own"))

        async def at_rest():
            return not (await fleet.work.page("runs", state="running"))[0]

        await eventually(at_rest)
        pages = [await runs.threads(status="paused", limit=3)]
        while pages[-1].cursor:
            pages.append(await runs.threads(status="paused", limit=3, cursor=pages[-1].cursor))
        assert [len(page) for page in pages] == [3, 3, 1]
        assert {t.thread_id for page in pages for t in page} == {f"order {n}" for n in range(7)}
        assert sorted(await ids(runs, owner="ada", role="g")) == ["order 1", "order 3", "order 5"]
        assert await ids(runs, prefix="order 4") == ["order 4"]
        assert await ids(runs, prefix="ow") == await ids(runs, status="done") == ["own"]


async def test_a_direct_runs_thread_expires_by_its_alarm(start_fleet):
    async with start_fleet() as fleet:
        saver = JetStreamSaver(fleet, ttl=0.05)
        await chain(a=ask("?")).compile(saver).ainvoke({}, thread("paused"))
        await chain(a=note("a")).compile(saver).ainvoke({}, thread("done"))

        async def expired():
            await retention.expire(saver, now=await saver.now())
            return not await saver.last("done")

        await eventually(expired)
        assert await ids(Runs(fleet)) == ["paused"]


async def test_waiters_make_no_consumers(start_fleet):
    gate = asyncio.Event()
    async with start_fleet(serve(approval(gate))) as fleet:
        runs = Runs(fleet)
        run = await runs.start("g", {"log": ["hello"]})
        waiters = [asyncio.create_task(runs.wait(run)) for _ in range(1200)]
        await runs.summary(run.thread_id)
        log = await fleet.stores.open("threads", history=True)
        assert (await log.ensure())["state"]["consumer_count"] == 0
        gate.set()
        assert {result.status for result in await asyncio.gather(*waiters)} == {"done"}


@pytest.mark.parametrize("option", ["thread_id", "run_id", "owner", "direct"])
async def test_a_name_that_is_not_unicode_fails_only_its_own_run(start_fleet, option):
    builder = chain(a=lambda _: {"log": ["a"]})
    async with start_fleet(serve(builder)) as fleet:
        runs, graph = Runs(fleet), builder.compile(checkpointer=JetStreamSaver(fleet))

        async def run(name):
            if option == "direct":
                return await graph.ainvoke({"log": []}, thread(name))
            return (await runs.wait(await runs.start("g", {"log": []}, **{option: name}))).values

        with pytest.raises(InvalidName, match="half a character"):
            await run("caf\udce9.txt")
        assert (await run("café.txt"))["log"] == ["a"]
