import asyncio
import json
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from click.testing import CliRunner

from covey.cli.main import main
from covey.runtime import Agent, Context, connect
from covey.workflows import (
    END,
    START,
    Command,
    Dag,
    InvalidAnswer,
    InvalidUpdateError,
    InvalidValue,
    JetStreamSaver,
    Remote,
    RetryPolicy,
    RunCancelled,
    RunFailed,
    RunResult,
    Runs,
    StateGraph,
    Superseded,
    ThreadTaken,
    UnknownThread,
    interrupt,
)
from covey.workflows.fleet import metrics
from tests.support import eventually
from tests.workflows.graphs import chain, collect, note, side_by_side, thread


@dataclass
class Item:
    name: str


class Basket(TypedDict):
    items: Annotated[list[Item], operator.add]


async def test_a_node_can_be_a_roles_handler_and_keeps_its_key_across_retries(start_fleet):
    shop, keys = Agent("shop"), []

    @shop.handler
    async def pick(state: Basket, ctx: Context):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise ConnectionError("once")
        return Command(update={"items": [Item(f"{state['items'][0].name}s")]}, goto="check")

    def check(state):
        assert state["items"][1] == Item("figs")

    builder = StateGraph(Basket).add_node(check).add_edge(START, "pick")
    builder.add_node(Remote("shop", "pick"), retry_policy=RetryPolicy(initial_interval=0))
    async with start_fleet(shop) as fleet:
        result = await builder.compile().ainvoke({"items": [Item("fig")]}, {"fleet": fleet})
    assert result == {"items": [Item("fig"), Item("figs")]}
    assert keys == [keys[0]] * 2


def test_a_dag_runs_its_tasks_on_roles_from_blocking_code(start_fleet):
    shop = Agent("shop")
    shop.handler(lambda name: Item(name), name="make")
    shop.handler(lambda pair: pair["left"]["name"] + pair["right"], name="join")
    dag = Dag().add_task("make", Remote("shop", "make", takes=str, returns=Item))
    dag.add_task("join", Remote("shop", "join", takes={"left": Item, "right": str}, returns=str))
    with start_fleet(shop) as fleet:
        graph = dag.add_data_edge("make", "join").compile(JetStreamSaver(fleet))
        outputs = graph.invoke({"payload": "fig", "right": "s"}, thread())
        assert outputs == {"make": Item("fig"), "join": "figs"}
        assert len(list(graph.get_state_history(thread()))) == 2


async def test_a_one_node_step_is_one_append_and_is_counted(start_fleet):
    builder = chain(a=note("a"))
    builder.add_conditional_edges("a", lambda state: "a" if len(state["log"]) < 100 else END)
    async with start_fleet() as fleet:
        saver = JetStreamSaver(fleet)
        await builder.compile(saver).ainvoke({}, thread())
        assert len(await collect(saver.read("t", 0))) == 100 + len(["request", "input", "end"])
        table = fleet.stats.table
        assert (table[metrics.RUNS], table[metrics.STEPS]) == ({("done",): [1]}, {(): [101]})
        assert sum(table[metrics.NODE_SECONDS]["a",][:-1]) == 100


async def test_a_driver_that_was_given_up_cannot_advance_its_thread(start_fleet, monkeypatch):
    started, wake = asyncio.Event(), asyncio.Event()

    async def stall(state):
        started.set()
        await wake.wait()
        return {"log": ["stale"]}

    async with start_fleet() as fleet, connect(fleet.url, fleet=fleet.name) as other:
        saver = JetStreamSaver(fleet)
        stale = asyncio.create_task(chain(a=stall).compile(saver).ainvoke({}, thread()))
        await started.wait()
        monkeypatch.setattr(other.leases, "until_lost", lambda _: asyncio.sleep(0))  # a wrong guess
        graph = chain(a=note("fresh")).compile(JetStreamSaver(other))
        await graph.ainvoke(None, thread())
        wake.set()
        with pytest.raises(Superseded):
            await stale
        assert (await graph.aget_state(thread())).values == {"log": ["fresh"]}


async def test_a_run_outlives_its_whole_fleet(start_fleet):
    started = asyncio.Event()

    async def hang(state):
        started.set()
        await asyncio.Event().wait()

    async with start_fleet(chain(a=hang).compile().as_agent("r")) as fleet:
        run, name = await Runs(fleet).start("r", {}), fleet.name
        await started.wait()
    async with start_fleet(chain(a=note("a")).compile().as_agent("r"), name=name) as fleet:
        assert (await Runs(fleet).wait(run)).values == {"log": ["a"]}


async def test_input_through_several_replicas_runs_in_order_and_a_repeat_runs_once(start_fleet):
    async def echo(state):
        await asyncio.sleep(0.01)
        return {"log": [f"saw {state['log'][-1]}"]}

    async with start_fleet(chain(echo=echo).compile().as_agent("echo"), replicas=3) as fleet:
        runs = Runs(fleet)
        for turn, n in enumerate("0112233"):
            last = await runs.start(f"echo-{turn % 3}", {"log": [n]}, thread_id="a.b *", run_id=n)
        values = (await runs.wait(last)).values
        assert values["log"] == [text for n in "0123" for text in (n, f"saw {n}")]


async def test_events_are_stored_and_replay_from_any_offset(start_fleet):
    def speak(state, runtime):
        runtime.stream_writer({"progress": 1})
        runtime.stream_message("tok")
        return {"log": ["spoke"]}

    builder = chain(inner=chain(speak=speak).compile(), count=note("x"))
    builder.add_conditional_edges("count", lambda s: "count" if len(s["log"]) < 80 else END)
    async with start_fleet(builder.compile().as_agent("talk")) as fleet:
        live = await collect(fleet.stream("talk", "stream", {"input": {}, "thread_id": "t"}))
        runs = Runs(fleet)
        stored = await collect(runs.events("t"))
        assert [event["offset"] for event in live] == [event.offset for event in stored]
        kinds = ["queued", "started", "step", "step", "custom", "messages", "updates"]
        assert [event.kind for event in stored[:7]] == kinds
        assert (stored[4].data, stored[4].node, stored[4].attempt) == ({"progress": 1}, "speak", 1)
        assert stored[4].path[0].startswith("inner:") and stored[-1].data["status"] == "done"
        for cut in (0, 4, 5, 150, len(stored) - 2, len(stored) - 1):
            rest = runs.events("t", stored[0].run, after=stored[cut].offset)
            assert await collect(rest) == stored[cut + 1 :]
        [last] = await collect(runs.events("t", after=stored[-3].offset, kinds=["values"]))
        assert len(last.data["log"]) == 80


async def test_a_served_graph_refuses_bad_requests_and_reports_failures(start_fleet):
    def check(state):
        return 1 / len(state["items"][0].name) and None

    agent = chain(state=Basket, check=check).compile().as_agent("shop")
    async with start_fleet(agent) as fleet:
        runs = Runs(fleet)
        with pytest.raises(InvalidValue, match="'items'"):
            await runs.start("shop", {"items": [3]})
        with pytest.raises(InvalidUpdateError, match="Did you mean 'items'"):
            await runs.start("shop", {"item": []})
        assert await runs.threads() == []
        run = await runs.start("shop", {"items": [Item("")]}, thread_id="t", owner="ada")
        with pytest.raises(RunFailed, match="ZeroDivisionError"):
            await runs.wait(run)
        with pytest.raises(ThreadTaken):
            await runs.resume("t", owner="bob")
        with pytest.raises(UnknownThread):
            await collect(runs.events("t", "no such run"))
        [summary] = await runs.threads(owner="ada", status="failed")
        assert (summary.next, await runs.threads(owner="bob")) == (["check"], [])
        result = await fleet.call(
            "shop", "invoke", {"input": {"items": [Item("a")]}}, returns=RunResult
        )
        assert (result.status, result.values) == ("done", {"items": [{"name": "a"}]})


async def test_a_role_expires_its_threads_unless_a_request_asks_for_longer(start_fleet):
    async with start_fleet(chain(a=note("a")).compile().as_agent("brief", ttl=0.05)) as fleet:
        runs = Runs(fleet)

        async def only_one_is_left():
            await fleet.call("brief", "invoke", {"input": {}, "thread_id": "kept", "ttl": 3600})
            return [summary.thread_id for summary in await runs.threads()] == ["kept"]

        await fleet.call("brief", "invoke", {"input": {}})
        await eventually(only_one_is_left)


async def test_cancel_stops_the_running_node_and_the_queue_and_delete_ends_a_stream(start_fleet):
    running = []

    async def wait(state):
        running.append(1)
        try:
            await asyncio.Event().wait()
        finally:
            running.pop()

    async with start_fleet(chain(wait=wait).compile().as_agent("idle"), replicas=2) as fleet:
        runs = Runs(fleet)
        first, second, third = [await runs.start("idle", {}, thread_id="t") for _ in range(3)]
        await eventually(lambda: running)
        await runs.cancel("t", second.run_id)
        assert (await runs.summary("t")).runs == [first.run_id, third.run_id]
        await runs.cancel("t")
        for run in (first, second, third):
            with pytest.raises(RunCancelled):
                await runs.wait(run)
        assert (running, (await runs.summary("t")).status) == ([], "cancelled")

        events = runs.events("t", (await runs.resume("t")).run_id)
        await anext(events)
        await eventually(lambda: running)
        await runs.delete("t")
        with pytest.raises(UnknownThread, match="deleted"):
            await collect(events)
        await eventually(lambda: not running)


def test_the_runs_commands_list_show_resume_and_cancel(start_fleet):
    def ask(question):
        return lambda state, config: {
            "log": [f"{config['configurable']['who']} {interrupt(question)}"]
        }

    agent = side_by_side(a=ask("a?"), b=ask("b?\x1b[2J")).compile().as_agent("desk")
    with start_fleet(agent) as fleet:

        def covey(*words, code=0):
            where = ["--url", fleet.url, "--fleet", fleet.name]
            result = CliRunner().invoke(main, ["runs", *words, *where])
            assert result.exit_code == code, result.output
            return json.loads(result.output) if "--json" in words else result.output

        for id in ("one", "two"):
            config = {"configurable": {"who": "ada"}}
            fleet.call("desk", "invoke", {"input": {}, "thread_id": id, "config": config})
        assert [t["thread_id"] for t in covey("list", "--status", "paused", "--json")] == [
            "two",
            "one",
        ]
        assert "two" not in covey("list", "--prefix", "on")
        cursor = covey("list", "--limit", "1").partition("--cursor ")[2].split()[0]
        assert covey("list", "--cursor", cursor).splitlines()[1].startswith("one")
        a, b = (pause["id"] for pause in covey("show", "one", "--json")["interrupts"])
        assert a in covey("show", "one") and "\x1b" not in covey("show", "one")
        assert f"{a}, {b}" in covey("resume", "one", "--answer", "x", code=1)
        assert "not the id" in covey("resume", "one", "--answer", "x", "--pause", a[:8], code=1)
        assert "paused" in covey("resume", "one", "--answer", "yes", "--pause", a)
        done = covey("resume", "one", "--answer-json", "false", "--json")
        assert (done["status"], done["values"]) == ("done", {"log": ["ada yes", "ada False"]})
        assert "input waits" in covey("start", "desk", "{}", "--thread", "two", "--no-wait")
        assert covey("cancel", "two", "--json")["status"] == "cancelled"
        with pytest.raises(InvalidAnswer):
            fleet.run(Runs(fleet.fleet).resume("two", "too late"))
        covey("delete", "two")
        assert "no thread 'two'" in covey("show", "two", code=1)
        assert [line.split()[:3] for line in covey("list").splitlines()[1:]] == [
            ["one", "desk", "done"]
        ]
        started = covey("start", "desk", '{"log": ["x"]}', "--no-wait", "--json")
        assert covey("show", started["thread_id"], "--json")["role"] == "desk"


async def test_a_resume_keeps_the_ttl_that_its_thread_was_given(start_fleet):
    agent = chain(a=lambda _: {"log": [interrupt("?")]}).compile().as_agent("brief", ttl=60)
    async with start_fleet(agent) as fleet:
        runs = Runs(fleet)
        await runs.wait(await runs.start("brief", {}, thread_id="kept", ttl=3600))
        await runs.wait(await runs.resume("kept", "yes"))
        assert (await runs.saver.standing("kept")).alarm > await runs.saver.now() + 3000


async def test_a_node_that_awaits_something_cancelled_fails_its_run_once(start_fleet):
    async def careless(state):
        waited = asyncio.get_running_loop().create_future()
        waited.cancel()
        await waited

    async with start_fleet(chain(careless=careless).compile().as_agent("graph")) as fleet:
        runs = Runs(fleet)
        with pytest.raises(RunFailed, match="'careless' awaited something that was cancelled"):
            await runs.wait(await runs.start("graph", {}))


async def test_an_answer_that_does_not_fit_ends_its_run_as_paused(start_fleet):
    shop = Agent("shop")
    shop.handler(lambda agreed: f"agreed: {agreed}", name="note")

    def ask(state, runtime):
        agreed = interrupt("?", response_schema=bool)
        return {"log": [runtime.blocking.call("shop", "note", agreed)]}

    async with start_fleet(shop, chain(ask=ask).compile().as_agent("asker")) as fleet:
        runs = Runs(fleet)
        [pause] = (await runs.wait(await runs.start("asker", {}, thread_id="t"))).interrupts
        misfit = await runs.resume("t", "perhaps")
        with pytest.raises(RunFailed, match=f"Pause {pause.id} still waits"):
            await runs.wait(misfit)
        [end] = await collect(runs.events("t", misfit.run_id, kinds=["end"]))
        assert end.data["status"] == "paused"
        assert end.data["interrupts"][0]["choices"] == [True, False]
        assert (await runs.wait(await runs.resume("t", False))).values == {"log": ["agreed: False"]}
