"""LangGraph's own graphs, served as roles."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models.fake_chat_models import (
    FakeMessagesListChatModel,
    GenericFakeChatModel,
)
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels import UntrackedValue
from langgraph.config import get_store, get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Send, interrupt

from covey.agents import Supervisor
from covey.agents.chat import Ask, Reply, TextWritten, ToolCalled, ToolReturned, converse
from covey.agents.chat.transcripts import transcript
from covey.protocol import StorageFull
from covey.runtime import FleetConfig, RoleConfig
from covey.workflows import Command, InvalidGraph, RunCancelled, RunFailed, Runs
from covey.workflows.langgraph import Checkpointer, Store, host
from tests.agents.provider import Provider
from tests.gateway.visitors import heard, visiting
from tests.support import eventually
from tests.workflows.graphs import collect, thread
from tests.workflows.hosted import Log

ORDERS = FleetConfig(agents={"orders": RoleConfig(run="tests.workflows.hosted:orders", replicas=2)})


def line(**nodes):
    return StateGraph(Log).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


async def run(runs, role, given, **options):
    return await runs.wait(await runs.start(role, given, thread_id="t", **options))


async def answer(runs, value=None):
    return await runs.wait(await runs.resume("t", value))


async def test_a_hosted_graph_has_events_pauses_history_and_deletion(start_fleet):
    def greet(state):
        get_stream_writer()("hello")
        get_store().put(("seen",), "last", get_store().get(("seed",), "k").value)
        return {"log": ["greet"]}

    def ask(state):
        return {"log": [interrupt("One?"), interrupt("Two?", response_schema=bool)]}

    seeded = InMemoryStore()
    seeded.put(("seed",), "k", {"n": 1})
    inner = line(ask=ask).compile()
    graph = line(greet=greet, inner=inner, end=lambda _: {"log": ["end"]})
    async with start_fleet(host(graph.compile(store=seeded, interrupt_before=["end"]), "g")) as f:
        runs = Runs(f)
        first = await run(runs, "g", {"log": []})
        assert (first.status, [i.value for i in first.interrupts]) == ("paused", ["One?"])
        events = await collect(runs.events("t", kinds=["custom", "updates"]))
        assert {e.kind: e.data for e in events} == {
            "custom": "hello",
            "updates": {"log": ["greet"]},
        }
        assert (await Store(f).aget(("seen",), "last")).value == {"n": 1}
        [second] = (await answer(runs, "a")).interrupts
        assert (second.value, second.choices) == ("Two?", [True, False])
        with pytest.raises(RunFailed, match="does not fit"):
            await answer(runs, "perhaps")
        assert (await runs.summary("t")).interrupts == [second]
        held = await answer(runs, False)
        assert (held.status, held.interrupts, (await runs.state("t")).next) == (
            "paused",
            [],
            ("end",),
        )
        done = await answer(runs)
        assert (done.status, done.values) == (
            "done",
            {"log": ["greet", "greet", "a", False, "end"]},
        )
        own = graph.compile(Checkpointer(f))
        assert (await own.aget_state(thread("t"))).values == done.values
        assert "inner" in (await runs.graph("g")).nodes

        [past] = await collect(runs.history("t", filter={"step": 1}))
        fork = await run(runs, "g", Command(update={"log": ["fork"]}), config=past.config)
        assert (fork.status, fork.values) == ("paused", {"log": ["greet", "fork"]})
        await runs.delete("t")
        assert await (await runs.saver.log()).count() == 0
        assert (await run(runs, "g", {"log": []})).values == first.values


async def test_a_failed_or_cancelled_run_resumes_without_repeating_tasks(start_fleet):
    calls, waiting = [], asyncio.Event()

    @task
    def double(number):
        calls.append(number)
        return 2 * number

    @entrypoint()
    async def flow(number):
        doubled = await double(number)
        calls.append("body")
        if len(calls) == 2:
            raise ValueError("not yet")
        if len(calls) == 3:
            loop.call_soon_threadsafe(waiting.set)
            await asyncio.Event().wait()
        return doubled

    loop = asyncio.get_running_loop()
    async with start_fleet(host(flow, "flow")) as fleet:
        runs = Runs(fleet)
        with pytest.raises(RunFailed, match="not yet"):
            await run(runs, "flow", 21)
        second = await runs.resume("t")
        await waiting.wait()
        await runs.cancel("t")
        with pytest.raises(RunCancelled):
            await runs.wait(second)
        assert (await answer(runs)).values == 42
        assert calls == [21, "body", "body", "body"]


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **_):
        return self


async def test_create_agent_chats_with_its_middleware_and_tokens(start_fleet):
    def refund(order: int) -> str:
        """Refunds an order."""
        return f"refunded {order}"

    calling = AIMessage("", tool_calls=[{"name": "refund", "args": {"order": 7}, "id": "c"}])
    model = Scripted(responses=[calling, AIMessage("Done.")])
    support = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    talker = create_agent(GenericFakeChatModel(messages=iter(["one two", "three"])))
    async with start_fleet(host(support, "support"), host(talker, "talker")) as fleet:
        before = await collect(converse(fleet, "support", Ask("Refund 7", "s")))
        [pause] = before[-1].reply.pauses
        assert [e.arguments for e in before if isinstance(e, ToolCalled)] == [{"order": 7}]
        approval = Ask(thread="s", answers={pause.id: {"decisions": [{"type": "approve"}]}})
        after = await collect(converse(fleet, "support", approval))
        assert [e.result for e in after if isinstance(e, ToolReturned)] == ["refunded 7"]
        assert after[-1].reply.text == "Done."

        said = await collect(converse(fleet, "talker", Ask("Count", "t")))
        tokens = [(e.at, e.text) for e in said if isinstance(e, TextWritten)]
        assert tokens == [(0, "one"), (3, " "), (4, "two")]
        assert (await fleet.call("talker", "ask", Ask("More", "t"), returns=Reply)).text == "three"
        messages = (await Runs(fleet).state("t")).values["messages"]
        assert [m["content"] for m in messages] == ["Count", "one two", "More", "three"]
        told = await transcript(fleet, "t")
        assert [e.text for e in told if hasattr(e, "text")] == ["Count", "one two", "More", "three"]


@pytest.mark.parametrize("ending", ["pause", "failure"])
async def test_new_text_closes_the_tool_calls_that_a_run_left_open(start_fleet, ending):
    async def look() -> str:
        """Looks."""
        return "seen"

    async def buy() -> str:
        """Buys."""

        async def look_is_stored():
            return (await Checkpointer(fleet).aget_tuple(thread("t"))).pending_writes

        await eventually(look_is_stored)
        return str(1 / 0) if ending == "failure" else interrupt("Buy?")

    calls = [{"name": name, "args": {}, "id": name} for name in ("look", "buy")]
    model = Scripted(responses=[AIMessage("", tool_calls=calls), AIMessage("Fine.")])
    async with start_fleet(host(create_agent(model, [look, buy]), "g")) as fleet:
        with contextlib.suppress(RunFailed):
            await collect(converse(fleet, "g", Ask("Buy it", "t")))
        events = await collect(converse(fleet, "g", Ask("Never mind", "t")))
        assert events[-1].reply.text == "Fine."
        _, _, seen, bought, asked, _ = (await Runs(fleet).state("t")).values["messages"]
    assert (seen["content"], asked["content"]) == ("seen", "Never mind")
    assert (bought["tool_call_id"], bought["status"]) == ("buy", "error")


async def test_a_chat_goes_on_after_a_node_wrote_what_its_reducer_refused(start_fleet):
    def say(state):
        return {"messages": [42 if len(state["messages"]) == 1 else ("ai", "Fine.")]}

    graph = StateGraph(MessagesState).add_node(say).add_edge(START, "say")
    async with start_fleet(host(graph.compile(), "g")) as fleet:
        with pytest.raises(RunFailed, match="Unsupported message"):
            await collect(converse(fleet, "g", Ask("Hi", "t")))
        assert (await collect(converse(fleet, "g", Ask("Again", "t"))))[-1].reply.text == "Fine."


class Keyed(Log):
    key: Annotated[str, UntrackedValue]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_untracked_value_reaches_the_next_node_and_is_not_stored(start_fleet, is_nested):
    graph = StateGraph(Keyed).add_edge(START, "login").add_edge("login", "use")
    graph.add_node("login", lambda _: {"key": "open sesame", "log": ["in"]})
    graph.add_node("use", lambda state: {"log": [len(state["key"])]})
    graph = line(inner=graph.compile()) if is_nested else graph
    async with start_fleet(host(graph.compile(), "g")) as fleet:
        runs = Runs(fleet)
        assert (await run(runs, "g", {"log": []})).values == {"log": ["in", 11]}
        first, *_ = await collect(runs.events("t", kinds=["updates"]))
        assert first.data == {"log": ["in"]}
        stored = await collect((await runs.saver.log()).scan())
    assert not any(b"sesame" in entry.value for entry in stored)


@pytest.mark.parametrize("given", [None, {"log": ["new"]}, Command(update={"log": ["edit"]})])
async def test_a_fork_descends_from_the_snapshot_whose_config_it_was_given(start_fleet, given):
    graph = line(a=lambda _: {"log": ["a"]}, b=lambda _: {"log": ["b"]}).compile()
    async with start_fleet(host(graph, "g")) as fleet:
        runs = Runs(fleet)
        await run(runs, "g", {"log": []})
        before = await collect(runs.history("t"))
        fork = await runs.wait(await runs.start("g", given, config=before[1].config))
        after = (await collect(runs.history("t")))[: -len(before)]
    assert fork.thread_id == "t"
    assert [s.parent_config for s in after] == [s.config for s in [*after[1:], before[1]]]


async def test_a_chat_can_answer_a_run_that_did_not_begin_as_one(start_fleet):
    graph = StateGraph(MessagesState).add_edge(START, "ask")
    graph.add_node("ask", lambda _: {"messages": [("ai", interrupt("Say?"))]})
    async with start_fleet(host(graph.compile(), "g")) as fleet:
        [pause] = (await run(Runs(fleet), "g", {"messages": [["user", "hi"]]})).interrupts
        events = await collect(converse(fleet, "g", Ask(thread="t", answers={pause.id: "yes"})))
        assert events[-2].text == events[-1].reply.text == "yes"


async def test_a_hosted_graph_works_for_a_supervisor_which_passes_its_pause_on(start_fleet):
    graph = StateGraph(MessagesState).add_edge(START, "ask")
    graph.add_node("ask", lambda _: {"messages": [("ai", interrupt("Say?"))]})
    async with Provider() as provider:
        provider.script = [{"next": "g", "message": "Go."}, {"next": "finish", "message": ""}]
        lead = Supervisor("lead", workers=["g"], **provider.options)
        async with start_fleet(lead, host(graph.compile(), "g", description="Echoes.")) as fleet:
            [pause] = (await collect(converse(fleet, "lead", Ask("Hi", "t"))))[-1].reply.pauses
            events = await collect(
                converse(fleet, "lead", Ask(thread="t", answers={pause.id: "x"}))
            )
    assert [(report.worker, report.text) for report in events[-1].reply.reports] == [("g", "x")]
    assert [e.text for e in events if isinstance(e, TextWritten) and e.agent == "g"] == ["x"]


async def test_parallel_pauses_are_answered_one_at_a_time_and_input_waits_behind_them(start_fleet):
    graph = StateGraph(Log).add_node("ask", lambda n: {"log": [interrupt(n)]})
    graph.add_conditional_edges(START, lambda _: [Send("ask", n) for n in (1, 2)])
    async with start_fleet(host(graph.compile(), "g")) as fleet:
        runs = Runs(fleet)
        one, two = (await run(runs, "g", {"log": []})).interrupts
        behind = await runs.start("g", {"log": ["next"]}, thread_id="t")
        half = await runs.wait(await runs.resume("t", "b", pause=two.id))
        assert (half.status, half.interrupts) == ("paused", [one])
        assert (await answer(runs, "a")).values == {"log": ["a", "b"]}
        assert (await runs.wait(behind)).values == {"log": ["a", "b", "next"]}


async def test_a_hosted_run_holds_a_slot(start_fleet, journal, release, tmp_path):
    async def hold(_):
        journal.write("start")
        await eventually((tmp_path / "release").exists)
        return {"log": ["held"]}

    async with start_fleet(host(line(hold=hold).compile(), "g"), concurrency=2) as fleet:
        runs = Runs(fleet)
        started = [await runs.start("g", {"log": []}) for _ in range(5)]
        await journal.wait("start", 2)

        async def the_rest_are_queued():
            return [(q.running, q.queued) for q in await fleet.tasks.queues()] == [(2, 3)]

        await eventually(the_rest_are_queued)
        assert len(journal.read("start")) == 2
        release()
        assert [(await runs.wait(each)).status for each in started] == ["done"] * 5


async def test_a_pause_shows_the_question_that_an_edit_has_changed(start_fleet):
    graph = line(pay=lambda state: {"log": [interrupt(f"Pay {sum(state['log'])}?")]}).compile()
    async with start_fleet(host(graph, "g")) as fleet:
        runs = Runs(fleet)
        await run(runs, "g", {"log": [5]})
        edited = await run(runs, "g", Command(update={"log": [900]}))
        assert [pause.value for pause in edited.interrupts] == ["Pay 905?"]
        assert (await answer(runs, "yes")).values == {"log": [5, 900, "yes"]}


async def test_a_messages_text_and_a_tools_array_can_be_part_of_the_state(start_fleet):
    def note(_):
        get_stream_writer()(np.float64(0.5))
        table = ToolMessage("3 rows", tool_call_id="c", artifact=np.arange(3))
        return {"log": [AIMessage("Hello").text, table]}

    async with start_fleet(host(line(note=note).compile(), "g")) as fleet:
        text, table = (await run(Runs(fleet), "g", {"log": []})).values["log"]
        [score] = await collect(Runs(fleet).events("t", kinds=["custom"]))
    assert (text, table["artifact"], score.data) == ("Hello", "array([0, 1, 2])", 0.5)


async def test_a_graph_without_messages_is_given_input_that_looks_like_a_question(start_fleet):
    @entrypoint()
    def echo(given):
        return given

    async with start_fleet(host(echo, "g")) as fleet:
        given = {"ask": {"text": "Why?"}}
        assert (await run(Runs(fleet), "g", given)).values == given


async def test_past_the_budget_for_threads_input_is_refused_and_answers_go_on(start_fleet):
    graph = line(ask=lambda _: {"log": [interrupt("Go on?")]}).compile()
    async with start_fleet(host(graph, "g")) as fleet:
        runs = Runs(fleet)
        await run(runs, "g", {"log": ["x" * 5000]})
        await fleet.tasks.configure(budgets={"threads": 1000})
        with pytest.raises(StorageFull, match="threads"):
            await runs.start("g", {"log": []})
        assert (await answer(runs, "yes")).status == "done"


async def test_a_thread_whose_node_is_gone_stops_a_roll_and_keeps_its_pause(start_fleet):
    def ask(_):
        return {"log": [interrupt("Pay?")]}

    graph = line(ask=ask).compile()
    async with start_fleet(host(graph, "g")) as fleet:
        runs = Runs(fleet)
        paused = await run(runs, "g", {"log": []})
        for name, expected in {"ask": [], "renamed": ["t"]}.items():
            [find] = host(line(**{name: ask}).compile(), "g").misfit_finders
            assert [misfit.id async for misfit in find(fleet, "g")] == expected

        node = graph.nodes.pop("ask")  # The role now runs a graph that lacks it.
        with pytest.raises(RunFailed, match=r"GraphMismatch.*no node 'ask'"):
            await answer(runs, "yes")
        assert list((await runs.state("t")).interrupts) == paused.interrupts
        graph.nodes["ask"] = node
        assert (await answer(runs, "yes")).values == {"log": ["yes"]}


async def test_the_gateway_streams_a_hosted_graphs_tokens(start_fleet):
    talker = create_agent(GenericFakeChatModel(messages=iter(["one two"])))
    async with start_fleet(host(talker, "talker")) as fleet, visiting(fleet) as http:
        events = await heard(http, "POST", "/v1/chat/talker", json={"text": "Hi", "thread": "t"})
        assert [e.json()["text"] for e in events if e.event == "token"] == ["one", " ", "two"]
        assert [e.json()["reply"]["text"] for e in events if e.event == "reply"] == ["one two"]
        latest = (await http.get("/v1/threads/t/history?limit=1")).json()[0]
        assert [message["role"] for message in latest["values"]["messages"]] == [
            "user",
            "assistant",
        ]


async def test_an_exit_in_a_node_fails_only_its_run_in_an_embedded_fleet(start_fleet):
    graph = line(a=lambda state: sys.exit(2) if state["log"] else {"log": ["a"]}).compile()
    async with start_fleet(host(graph, "g")) as fleet:
        assert (await run(Runs(fleet), "g", {"log": []})).values == {"log": ["a"]}
        with pytest.raises(RunFailed, match="SystemExit"):
            await run(Runs(fleet), "g", {"log": []})


def test_only_a_compiled_langgraph_graph_is_hosted():
    with pytest.raises(InvalidGraph, match="compile"):
        host(StateGraph(Log), "g")


class Notes:
    def __init__(self, folder, **more):
        self.path = folder / "notes"
        self.path.touch()
        self.config = {"configurable": {"notes": str(self.path), **more}}

    def pids(self, wanted):
        lines = map(json.loads, self.path.read_text().splitlines())
        return [pid for name, pid in lines if name == wanted]

    def release(self):
        Path(f"{self.path}.release").touch()


@pytest.mark.long
async def test_a_drain_hands_a_run_over_and_an_exit_fails_only_its_run(start_fleet, tmp_path):
    notes = Notes(tmp_path)
    async with start_fleet(ORDERS) as fleet:
        runs = Runs(fleet)
        handle = await runs.start("orders", {"log": []}, thread_id="t", config=notes.config)
        await eventually(lambda: notes.pids("slow"))
        [driver] = [m.id for m in fleet.members("orders") if m.pid == notes.pids("slow")[0]]
        draining = asyncio.ensure_future(fleet.drain(driver))
        await eventually(lambda: any(m.state == "draining" for m in fleet.members("orders")))
        notes.release()
        assert (await runs.wait(handle)).values["log"][-1] == "last"
        await draining
        assert notes.pids("last") != notes.pids("slow")
        with pytest.raises(RunFailed, match="SystemExit"):
            await run(runs, "orders", {"log": ["exit"]}, config=notes.config)
        assert [len(notes.pids(name)) for name in ("first", "slow", "last")] == [1, 1, 1]


@pytest.mark.long
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
async def test_another_replica_adopts_a_run_with_its_answer(start_fleet, tmp_path, fault):
    notes = Notes(tmp_path, asks=True)
    async with start_fleet(ORDERS) as fleet:
        runs = Runs(fleet)
        assert (await run(runs, "orders", {"log": []}, config=notes.config)).status == "paused"
        handle = await runs.resume("t", "yes")
        await eventually(lambda: notes.pids("slow"))

        async def charge_is_stored():
            found = await Checkpointer(fleet).aget_tuple(thread("t"))
            return any(write[2] == "charge" for write in found.pending_writes)

        await eventually(charge_is_stored)
        os.kill(victim := notes.pids("slow")[0], fault)
        await eventually(lambda: len(notes.pids("slow")) == 2)
        notes.release()
        if fault == signal.SIGSTOP:
            os.kill(victim, signal.SIGCONT)  # It wakes believing that it is the driver.
        assert (await runs.wait(handle)).values["log"] == [
            "first",
            "quick",
            "charge",
            "yes",
            "last",
        ]
        assert [len(notes.pids(name)) for name in ("first", "quick", "charge", "last")] == [1] * 4
