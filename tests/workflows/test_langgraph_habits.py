"""What programs that were written for LangGraph expect of covey's own graphs."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langgraph.prebuilt import ToolNode

from covey import workflows
from covey.workflows import InMemorySaver, InvalidGraph, MessagesState, StateGraph, add_messages
from tests.workflows.graphs import thread
from tests.workflows.test_against_langgraph import LANGGRAPH


def line(library, state=None, **nodes):
    graph = library.StateGraph(state or library.MessagesState).add_sequence(list(nodes.items()))
    return graph.add_edge(library.START, next(iter(nodes)))


def both(story):
    ours = story(workflows)
    assert ours == story(LANGGRAPH)
    return ours


class Listener(BaseCallbackHandler):
    def __init__(self):
        self.names, self.heard = {None: None}, []

    def on_chain_start(self, _, given, *, run_id, parent_run_id, name, **more):
        self.names[run_id] = name
        self.heard.append((name, self.names[parent_run_id]))

    def on_chat_model_start(self, _, given, *, run_id, parent_run_id, **more):
        self.heard.append(("model", self.names[parent_run_id]))

    def on_chain_end(self, _, *, run_id, **more):
        self.heard.append(("end", self.names[run_id]))


@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
async def test_callbacks_hear_of_graphs_nodes_and_the_models_inside(method):
    def talk(state):
        return {"messages": [FakeListChatModel(responses=["hi"]).invoke("?")]}

    heard = []
    for library in (workflows, LANGGRAPH):
        graph = line(library, sub=line(library, talk=talk).compile(name="in")).compile(name="out")
        result = getattr(graph, method)({"messages": []}, {"callbacks": [listener := Listener()]})
        _ = await result if method == "ainvoke" else result
        heard.append(listener.heard)
    assert heard[0] == heard[1] and ("model", "talk") in heard[0]


async def test_a_served_graphs_own_callbacks_fire(start_fleet):
    graph = line(workflows, talk=lambda _: {}).compile(name="g")
    async with start_fleet(graph.with_config(callbacks=[heard := Listener()]).as_agent()) as fleet:
        runs = workflows.Runs(fleet)
        await runs.wait(await runs.start("g", {"messages": []}))
    assert heard.heard[:3] == [("g", None), ("talk", "g"), ("end", "talk")]


def paused_in_a_subgraph(library):
    inner = line(
        library,
        say=lambda _: {"messages": [AIMessage("first")]},
        ask=lambda _: {"messages": [AIMessage(library.interrupt("Next?"))]},
    )
    return line(library, sub=inner.compile()).compile(library.InMemorySaver())


@pytest.mark.parametrize("subgraphs", [True, False])
def test_a_subgraphs_message_is_streamed_once_across_a_resume(subgraphs):
    graph, heard = paused_in_a_subgraph(workflows), []
    for given in ({"messages": []}, workflows.Command(resume="second")):
        events = graph.stream(given, thread("t"), stream_mode="messages", subgraphs=subgraphs)
        heard += [(event[1] if subgraphs else event)[0].content for event in events]
    assert heard == ["first", "second"]


def test_history_remembers_answered_pauses_and_is_filtered_by_metadata():
    def story(library):
        graph = paused_in_a_subgraph(library)
        graph.invoke({"messages": []}, thread("t") | {"metadata": {"user": "ann"}})
        graph.invoke(library.Command(resume="yes"), thread("t") | {"metadata": {"user": "bo"}})
        return [
            (user, state.next, [pause.value for task in state.tasks for pause in task.interrupts])
            for user in ("ann", "bo")
            for state in graph.get_state_history(thread("t"), filter={"user": user})
            if state.next != (library.START,)
        ]

    assert both(story) == [("ann", ("sub",), ["Next?"]), ("bo", (), [])]


MESSAGES = [HumanMessage("a"), AIMessage("b"), ToolMessage("c", tool_call_id="1")]


@pytest.mark.parametrize("reduces", [True, False])
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (list[HumanMessage | AIMessage | ToolMessage], MESSAGES),
        (list[str] | list[tuple[str, str]], [("a", "b")]),
        (list[str] | list[tuple[str, str]], ["a"]),
    ],
)
def test_unions_are_checkpointed(kind, value, reduces):
    state = TypedDict("state", {"held": Annotated[kind, operator.add] if reduces else kind})  # noqa: UP013
    graph = line(workflows, state, put=lambda _: {"held": value}).compile(InMemorySaver())
    graph.invoke({"held": []}, thread("t"))
    assert graph.get_state(thread("t")).values == {"held": value}


def test_a_message_has_langchains_attributes_even_when_they_are_empty():
    given = AIMessage([{"type": "text", "text": "a"}, {"type": "image", "url": "u"}, "b"])
    [message] = add_messages([], given)
    for name in ("text", "additional_kwargs", "response_metadata", "usage_metadata"):
        assert getattr(message, name) == getattr(given, name)


def test_a_runnable_that_needs_langgraph_is_refused_with_a_pointer_to_host():
    tools, same = ToolNode([]), RunnableLambda(lambda state: state)
    for node in (
        tools,
        tools.with_fallbacks([same]),
        same | tools,
        paused_in_a_subgraph(LANGGRAPH),
    ):
        with pytest.raises(InvalidGraph, match=r"langgraph\.host"):
            StateGraph(MessagesState).add_node("tools", node)


def test_a_calls_thread_wins_over_the_graphs_own_however_it_is_given():
    graph = line(workflows, talk=lambda _: {}).compile(checkpointer=InMemorySaver())
    graph.with_config(thread("default")).invoke({"messages": ["hi"]}, {"thread_id": "mine"})
    assert [bool(graph.get_state(thread(id)).values) for id in ("mine", "default")] == [True, False]
