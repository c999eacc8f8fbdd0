import asyncio
import operator
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypedDict

import msgspec
import pydantic
import pytest

from covey.workflows import (
    END,
    REMOVE_ALL_MESSAGES,
    START,
    Command,
    ConflictingWrites,
    GraphRecursionError,
    InMemorySaver,
    InvalidGraph,
    InvalidUpdateError,
    MessagesState,
    NodeError,
    NodeTimeoutError,
    RemoveMessage,
    RetryPolicy,
    Send,
    StateGraph,
    add_messages,
    get_config,
    get_stream_writer,
)
from tests.workflows.graphs import Log, chain, collect, note, side_by_side, thread

AT_ONCE = RetryPolicy(initial_interval=0)


class Totals(TypedDict):
    total: Annotated[int, operator.add]
    turn: str


def test_known_values_accumulate_on_a_thread():
    graph = chain(state=Totals, add_one=lambda state: {"total": 1}).compile(InMemorySaver())
    assert graph.invoke({"total": 1, "turn": "First Turn"}, thread())["total"] == 2
    assert graph.invoke({"turn": "Next Turn"}, thread())["total"] == 3
    assert graph.invoke({"total": 5}, thread()) == {"total": 9, "turn": "Next Turn"}
    assert graph.invoke({"total": 5}, thread("new")) == {"total": 6}


def test_known_values_stream_through_a_loop():
    builder = chain(state=Totals, add_one=lambda state: {"total": 1})
    builder.add_node("double", lambda state: {"total": state["total"]})
    builder.add_conditional_edges("add_one", lambda state: "double" if state["total"] < 6 else END)
    graph = builder.add_edge("double", "add_one").compile(InMemorySaver())
    states = graph.stream({"total": 1}, thread(), stream_mode="values")
    assert [state["total"] for state in states] == [1, 2, 4, 5, 10, 11]
    assert graph.invoke({"total": -2}, thread())["total"] == 10


@dataclass
class DataclassState:
    count: int
    log: Annotated[list[str], operator.add] = field(default_factory=list)


class StructState(msgspec.Struct):
    count: int
    log: Annotated[list[str], operator.add] = []


class ModelState(pydantic.BaseModel):
    count: int
    log: Annotated[list[str], operator.add] = []


@pytest.mark.parametrize("kind", [DataclassState, StructState, ModelState])
def test_nodes_receive_the_declared_state_type(kind):
    def count(state):
        return {"count": state.count + 1, "log": [type(state).__name__]}

    graph = chain(state=kind, count=count).compile(InMemorySaver())
    assert graph.invoke(kind(count=1, log=["in"]), thread())["count"] == 2
    assert graph.invoke({}, thread()) == {"count": 3, "log": ["in", *[kind.__name__] * 2]}
    with pytest.raises(InvalidUpdateError, match="count"):
        graph.invoke({}, thread("lacking"))


def test_the_state_can_be_one_value_with_a_reducer():
    root = Annotated[list[int], operator.add]
    graph = chain(state=root, a=lambda seen: [len(seen)]).compile(InMemorySaver())
    assert graph.invoke([7], thread()) == [7, 1]
    assert list(graph.stream([8], thread())) == [{"a": [3]}]
    assert graph.get_state(thread()).values == [7, 1, 8, 3]


def test_input_output_and_private_schemas_narrow_what_is_seen():
    Question = TypedDict("Question", {"question": str})  # noqa: UP013
    Answer = TypedDict("Answer", {"answer": str})  # noqa: UP013
    Draft = TypedDict("Draft", {"draft": str})  # noqa: UP013

    def finish(state: Draft):
        return {"answer": str(state)}

    builder = StateGraph(Log, input_schema=Question, output_schema=Answer)
    builder.add_node("draft", lambda state: {"draft": state["question"]}, input_schema=Question)
    builder.add_node(finish).add_edge(START, "draft").add_edge("draft", "finish")
    assert builder.compile().invoke({"question": "why"}) == {"answer": "{'draft': 'why'}"}


async def test_parallel_nodes_share_a_snapshot_and_write_in_name_order():
    b_finished = asyncio.Event()

    async def a(state):
        await b_finished.wait()
        return {"log": [f"a saw {state['log']}"]}

    async def b(state):
        b_finished.set()
        return {"log": ["b"]}

    assert await side_by_side(b=b, a=a).compile().ainvoke({}) == {"log": ["a saw []", "b"]}


def test_plain_functions_in_one_step_run_side_by_side():
    meeting = threading.Barrier(20, timeout=20)
    builder = StateGraph(Log).add_node("meet", lambda n: meeting.wait() * 0 or {"log": [n]})
    builder.add_conditional_edges(START, lambda _: [Send("meet", str(n)) for n in range(20)])
    assert builder.compile().invoke({})["log"] == [str(n) for n in range(20)]


async def test_max_concurrency_bounds_a_fan_out():
    running, seen = set(), []

    async def work(n):
        running.add(n)
        await asyncio.sleep(0)
        seen.append(len(running))
        running.remove(n)

    builder = StateGraph(Log).add_node(work)
    builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(30)])
    await builder.compile().ainvoke({}, {"max_concurrency": 3})
    assert (len(seen), max(seen)) == (30, 3)


def test_two_writes_to_a_key_without_a_reducer_name_both_nodes():
    def write(state):
        return {"turn": "mine"}

    with pytest.raises(ConflictingWrites, match="'left' and 'right' both wrote 'turn'"):
        side_by_side(state=Totals, left=write, right=write).compile().invoke({})


def test_a_join_waits_for_the_longer_branch_and_fires_once():
    builder = side_by_side(a=note("a"), b=note("b")).add_node("b2", note("b2")).add_edge("b", "b2")
    builder.add_node("join", note("join")).add_edge(["a", "b2"], "join")
    assert builder.compile().invoke({})["log"] == ["a", "b", "b2", "join"]


def test_a_list_that_someone_holds_is_never_grown_in_place():
    given, kept = ["in"], []

    def keep(state):
        kept.append(state["log"])
        return {"log": ["x"]}

    graph = chain(a=keep, b=note("b"), c=keep, d=note("d")).compile()
    states = list(graph.stream({"log": given}, stream_mode="values"))
    graph.invoke({"log": given})
    assert [len(state["log"]) for state in states] == [1, 2, 3, 4, 5]
    assert (given, kept) == (["in"], [["in"], ["in", "x", "b"]] * 2)


def test_a_reducer_that_works_in_place_is_applied_once_under_a_router():
    def extend(log, more):
        log.extend(more)
        return log

    state = TypedDict("state", {"log": Annotated[list, extend]})  # noqa: UP013
    builder = side_by_side(state=state, a=note("a"), b=note("b"))
    assert builder.add_conditional_edges("a", lambda _: END).compile().invoke({}) == {
        "log": ["a", "b"]
    }


def test_a_subgraph_shares_fields_and_can_steer_its_parent():
    def leave(state):
        return Command(graph=Command.PARENT, goto="after", update={"total": 10})

    inner = chain(state=Totals, inner=lambda state: {"turn": "inner"}).compile()
    leaving = chain(state=Totals, leave=leave).compile()
    builder = chain(state=Totals, inner=inner, leaving=leaving)
    graph = builder.add_node("after", lambda state: {"total": 1}).compile(InMemorySaver())
    assert graph.invoke({}, thread()) == {"total": 11, "turn": "inner"}
    paths = [path for path, _ in graph.stream({}, thread("s"), subgraphs=True)]
    assert [[part.partition(":")[0] for part in path] for path in paths] == [["inner"], [], [], []]
    with pytest.raises(InvalidGraph, match="outside a subgraph"):
        leaving.invoke({})


def test_configuration_and_context_reach_nodes_and_stay_out_of_the_state():
    @dataclass
    class Context:
        user: str

    def read(state, config, runtime):
        assert get_config() == config
        return {"log": [config["configurable"]["model"], runtime.context.user]}

    builder = StateGraph(Log, Context).add_node("outer", chain(read=read).compile())
    graph = builder.add_edge(START, "outer").compile(InMemorySaver())
    graph.invoke({}, thread(model="small"), context={"user": "ada"})
    assert graph.get_state(thread()).values == {"log": ["small", "ada"]}


def test_metadata_may_be_none():
    graph = chain(a=lambda _, config: {"log": [config["metadata"]["langgraph_node"]]}).compile()
    assert graph.invoke({}, {"metadata": None}) == {"log": ["a"]}


def test_a_router_that_returns_an_update_is_told_of_its_paths():
    graph = chain(a=note("a")).add_conditional_edges("a", note("b"), [END]).compile()
    with pytest.raises(InvalidUpdateError, match="not among its paths"):
        graph.invoke({})


def test_the_recursion_limit_stops_a_loop_and_keeps_its_steps():
    graph = chain(a=note("a")).add_edge("a", "a").compile(InMemorySaver())
    with pytest.raises(GraphRecursionError, match="limit of 5 steps"):
        graph.invoke({}, thread() | {"recursion_limit": 5})
    assert graph.get_state(thread()).values["log"] == ["a"] * 5


def test_retries_keep_the_idempotency_key_and_undo_a_failed_attempt():
    attempts = []

    def flaky(state, runtime):
        attempts.append((runtime.attempt, runtime.idempotency_key))
        return {"log": ["once"]}

    def route(state):
        if len(attempts) < 3:
            raise ConnectionError
        return END

    builder = StateGraph(Log).add_node(flaky, retry_policy=AT_ONCE).add_edge(START, "flaky")
    assert builder.add_conditional_edges("flaky", route).compile().invoke({}) == {"log": ["once"]}
    assert attempts == [(number, attempts[0][1]) for number in (1, 2, 3)]


def test_a_mistake_in_the_program_is_not_retried():
    calls = []
    builder = StateGraph(Log).add_node(
        "a", lambda _: calls.append(1) or 1 / 0, retry_policy=AT_ONCE
    )
    with pytest.raises(ZeroDivisionError, match="In node 'a'"):
        builder.add_edge(START, "a").compile().invoke({})
    assert calls == [1]


@pytest.mark.parametrize("plain", [True, False])
def test_a_node_past_its_time_limit_takes_its_error_edge(plain):
    release, received = threading.Event(), []

    async def hang(state):
        await asyncio.Event().wait()

    def recover(state, failure: NodeError):
        received.append(failure)
        return {"log": ["recovered"]}

    builder = StateGraph(Log).add_node(recover).add_node("never", note("never"))
    builder.add_node("slow", (lambda _: release.wait()) if plain else hang, timeout=0.01)
    builder.add_edge(START, "slow").add_edge("slow", "never").add_error_edge("slow", "recover")
    assert builder.compile().invoke({}) == {"log": ["recovered"]}
    release.set()
    assert (received[0].node, type(received[0].error)) == ("slow", NodeTimeoutError)


def test_an_error_edge_survives_a_restart():
    builder = StateGraph(Log).add_node(
        "a",
        lambda _: 1 / 0,
        error_handler=lambda _, error: {"log": [f"{error.node} {error.error}"]},
    )
    graph = builder.add_edge(START, "a").compile(InMemorySaver(), interrupt_after=["a"])
    graph.invoke({}, thread())
    assert graph.invoke(None, thread())["log"] == ["a ZeroDivisionError: division by zero"]


def test_one_step_runs_from_a_supplied_state():
    graph = chain(a=note("a"), b=note("b"), c=note("c")).compile()
    after = graph.step({"log": ["given"]}, "b")
    assert (after.values, after.next) == ({"log": ["given", "b"]}, ("c",))


def test_messages_are_appended_replaced_and_removed_by_id():
    first, second = add_messages(["hello"], {"role": "assistant", "content": "hi", "id": "2"})
    assert (first.role, first.type, first["content"], second.id) == ("user", "human", "hello", "2")
    changes = [{"role": "assistant", "content": "bye", "id": "2"}, RemoveMessage(first.id)]
    assert [m.content for m in add_messages([first, second], changes)] == ["bye"]
    assert add_messages([first], [RemoveMessage(REMOVE_ALL_MESSAGES), second]) == [second]
    with pytest.raises(InvalidUpdateError, match="'9'"):
        add_messages([first], RemoveMessage("9"))


def test_messages_keep_their_ids_across_checkpoints():
    def trim(state):
        return {"messages": [RemoveMessage(m.id) for m in state["messages"][:-2]]}

    builder = chain(state=MessagesState, reply=lambda _: {"messages": ("ai", "ok")}, trim=trim)
    graph = builder.compile(InMemorySaver())
    for text in ("one", "two"):
        result = graph.invoke({"messages": text}, thread())
        assert graph.get_state(thread()).values == result
    assert [(m.role, m.content) for m in result["messages"]] == [
        ("user", "two"),
        ("assistant", "ok"),
    ]


async def test_all_four_modes_stream_alike_blocking_and_async():
    def speak(state, runtime):
        get_stream_writer()("thinking")
        runtime.stream_message({"id": "1", "content": "h"})
        return {"messages": [{"id": n, "role": "assistant", "content": "hi"} for n in "12"]}

    graph = chain(state=MessagesState, speak=speak).compile()
    modes = ["values", "updates", "custom", "messages"]
    events = await collect(graph.astream({}, stream_mode=modes))
    assert [mode for mode, _ in events] == [
        "values",
        "custom",
        "messages",
        "messages",
        "updates",
        "values",
    ]
    assert events[3][1] == (
        {"id": "2", "role": "assistant", "content": "hi"},
        {"langgraph_node": "speak", "langgraph_step": 1},
    )
    assert await asyncio.to_thread(list, graph.stream({}, stream_mode=modes)) == events
    assert list(graph.stream({}, stream_mode=modes)) == events  # as in a notebook


def test_custom_events_arrive_while_their_node_is_still_running():
    read = threading.Event()

    def work(state, writer):
        writer("half way")
        assert read.wait(20)

    for _ in chain(work=work).compile().stream({}, stream_mode="custom"):
        read.set()
    assert read.is_set()


async def test_a_reader_who_leaves_stops_the_run_and_frees_the_thread():
    graph = chain(a=note("a"), b=note("b"), c=note("c")).compile(InMemorySaver())

    def read_one():
        for _ in graph.stream({}, thread()):
            break

    await asyncio.to_thread(read_one)
    assert graph.get_state(thread()).next == ("b",)
    events = graph.astream(None, thread())
    await anext(events)
    await events.aclose()
    assert graph.get_state(thread()).next == ("c",)
    assert await graph.ainvoke(None, thread()) == {"log": ["a", "b", "c"]}


def test_a_plain_node_may_run_its_own_event_loop():
    async def fetch():
        return {"log": ["fetched"]}

    assert chain(a=lambda _: asyncio.run(fetch())).compile().invoke({}) == {"log": ["fetched"]}


def test_mermaid_shows_every_kind_of_edge_and_keeps_names_as_text():
    def decide(state) -> Command[Literal["b"]]: ...

    odd = 'x"]<b>'
    builder = chain(a=decide).add_node("b", note("b")).add_node(odd, note(odd))
    builder.add_conditional_edges("b", bool, {True: "a", False: END}).add_error_edge("a", odd)
    assert builder.compile().get_graph().draw_mermaid().splitlines() == [
        "graph TD",
        '    n0(["#95;#95;start#95;#95;"])',
        '    n1("a")',
        '    n2("b")',
        '    n3("x#34;#93;#60;b#62;")',
        '    n4(["#95;#95;end#95;#95;"])',
        "    n0 --> n1",
        "    n1 -.-> n2",
        '    n1 -.->|"error"| n3',
        '    n2 -.->|"True"| n1',
        '    n2 -.->|"False"| n4',
        "    n3 --> n4",
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: StateGraph(Log).add_node("a", note("a")).compile(), "no entry"),
        (lambda: chain(draft=note("")).add_edge("draft", "Draft").compile(), "mean 'draft'"),
        (lambda: chain(a=note("")).add_node("a", note("")), "taken"),
        (lambda: chain(a=note("")).compile(interrupt_before=["b"]), "no node 'b'"),
        (lambda: chain(a=note("")).compile(object()), "InMemorySaver"),
        (lambda: chain(a=note("")).compile(InMemorySaver()).invoke({}), "thread_id"),
        (lambda: chain(a=note("")).compile().invoke(None), "nothing to resume"),
        (lambda: chain(a=note("")).compile().invoke({}, {"recursion_limit": 0}), "1 or more"),
        (lambda: chain(a=note("")).compile().invoke({"logs": []}), "input gave 'logs'"),
        (lambda: chain(a=lambda _: "text").compile().invoke({}), "Node 'a' gave 'text'"),
        (lambda: chain(a=lambda _: Command(goto="z")).compile().invoke({}), "'z'.*not a node"),
        (lambda: list(chain(a=note("")).compile().stream({}, stream_mode="value")), "'values'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((InvalidGraph, InvalidUpdateError), match=message):
        mistake()


def test_importing_workflows_loads_no_bus():
    heavy = {"nats", "uvloop", "covey.runtime.bus", "covey.runtime.core.services"}
    program = f"import sys, covey.workflows; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
