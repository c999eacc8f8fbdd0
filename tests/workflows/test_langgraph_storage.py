"""LangGraph's checkpointer and store interfaces, on a real server."""

import asyncio
import enum
import operator
import os
import random
import sys
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, NamedTuple, TypedDict

import ormsgpack
import pytest
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.store.base import SearchItem
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, PrivateAttr

from covey.protocol import ConfigError
from covey.workflows import InvalidValue, Superseded
from covey.workflows.langgraph import Checkpointer, Store
from covey.workflows.langgraph.chain import ChainLink
from covey.workflows.langgraph.chain_log import ChainLog, Fence, NewLink
from covey.workflows.langgraph.serializer import SafeSerializer
from tests.support import eventually
from tests.workflows.graphs import thread


class Items(TypedDict):
    items: Annotated[list, operator.add]


def appender(steps, state=Items):
    graph = StateGraph(state).add_edge(START, "add")
    graph.add_node("add", lambda _: {"items": [os.urandom(512).hex()]})
    return graph.add_conditional_edges("add", lambda s: "add" if len(s["items"]) % steps else END)


async def test_the_conformance_suite_passes_with_every_optional_capability(start_fleet):
    async with start_fleet() as fleet:

        @checkpointer_test(name="covey")
        async def make():
            yield Checkpointer(fleet)

        results = (await validate(make)).results
    assert len(results) >= 8
    assert {name: r.failures for name, r in results.items() if not (r.detected and r.passed)} == {}


def test_blocking_runs_pause_fork_and_list_as_on_langgraphs_own_saver(start_fleet):
    inner = StateGraph(Items).add_edge(START, "ask")
    inner.add_node("ask", lambda _: {"items": [interrupt("?")]})
    graph = StateGraph(Items).add_node("inner", inner.compile())
    graph.add_node("one", lambda n: {"items": [n]}).add_edge("one", "inner")
    graph.add_conditional_edges(START, lambda _: [Send("one", n) for n in range(3)])

    def story(saver):
        graph.compile(saver()).invoke({"items": ["a"]}, thread("t"))
        run = graph.compile(saver())
        first = run.invoke(Command(resume="yes"), thread("t"))
        past = list(run.get_state_history(thread("t")))[2]
        run.invoke(None, run.update_state(past.config, {"items": ["fork"]}))
        states = graph.compile(saver()).get_state_history(thread("t"))
        return first, [(s.values, s.next, s.metadata["step"], len(s.interrupts)) for s in states]

    memory = InMemorySaver()
    with start_fleet() as fleet:
        assert story(lambda: Checkpointer(fleet)) == story(lambda: memory)


@pytest.mark.parametrize("steps", [100, pytest.param(1000, marks=pytest.mark.long)])
async def test_a_thread_stores_under_ten_times_what_it_appends(start_fleet, steps):
    async with start_fleet() as fleet:
        graph = appender(steps)
        state = await graph.compile(Checkpointer(fleet)).ainvoke({"items": []}, thread("t"))
        assert (await fleet.budgets.report())["threads"][0] < steps * 10_000
        cold = graph.compile(Checkpointer(fleet))
        assert (await cold.aget_state(thread("t"))).values == state
        [middle] = [s async for s in cold.aget_state_history(thread("t"), filter={"step": 50})]
        assert middle.values["items"] == state["items"][:50]


def extend(items, writes):
    return [*items, *(item for write in writes for item in write)]


class Deltas(TypedDict):
    items: Annotated[list, DeltaChannel(extend, snapshot_frequency=4)]


async def test_pruning_keeps_what_a_delta_channel_is_rebuilt_from(start_fleet):
    async with start_fleet() as fleet:
        graph = appender(10, Deltas).compile(saver := Checkpointer(fleet))
        state = await graph.ainvoke({"items": []}, thread("t"))
        await saver.acopy_thread("t", "copy")
        await saver.aprune(["t"])
        assert 1 < len([found async for found in saver.alist(thread("t"))]) < 6
        for id in ("t", "copy"):
            assert (await graph.aget_state(thread(id))).values == state
        with pytest.raises(ConfigError, match="has checkpoints"):
            await saver.acopy_thread("t", "copy")


async def test_two_writers_in_any_order_read_back_what_each_put(start_fleet):
    draw, put = random.Random(1), {}
    async with start_fleet() as fleet:
        savers = Checkpointer(fleet), Checkpointer(fleet)

        async def write(number):
            text = "".join(f"{n} " for n in range(draw.randrange(50), draw.randrange(50, 900)))
            values = {key: text + key for key in draw.sample("abc", draw.randrange(4))}
            put[id := f"{number:03}"] = values
            checkpoint = empty_checkpoint() | {"id": id, "channel_values": values}
            await draw.choice(savers).aput(thread("t"), checkpoint, {}, {})

        await asyncio.gather(*map(write, draw.sample(range(60), 60)))
        reader = Checkpointer(fleet)
        found = [t.checkpoint async for t in reader.alist(thread("t"))]
        assert [(c["id"], c["channel_values"]) for c in found] == sorted(put.items(), reverse=True)
        assert await reader.aget(thread("t")) == found[0]


async def test_a_writer_is_fenced_off_by_a_later_token_and_by_deletion(start_fleet):
    async with start_fleet() as fleet:
        store = await fleet.stores.open("threads", history=True)
        old, new = ChainLog(store, "t", ""), ChainLog(store, "t", "")
        old.fence, new.fence = Fence("salt", 1), Fence("salt", 2)
        link = NewLink(ChainLink("1", "", b"", b""), {}, (), bytes)
        await old.append([], link)
        await new.append([])
        with pytest.raises(Superseded):
            await old.append([], link)
        await Checkpointer(fleet).adelete_thread("t")
        with pytest.raises(Superseded):
            await new.append([], link)


built = []


class Colour(enum.StrEnum):
    RED = "red"


class Pair(NamedTuple):
    left: int
    right: Colour


@dataclass(frozen=True)
class Noted:
    pair: Pair

    def __post_init__(self):
        built.append(self)


class Order(BaseModel):
    noted: Noted
    size: tuple[int, int]
    _seen: int = PrivateAttr(0)

    def model_post_init(self, _):
        built.append(self)
        self._seen = 3


def test_values_come_back_as_they_were_and_no_constructor_runs():
    order = Order(noted=Noted(Pair(1, Colour.RED)), size=(1, 2))
    message = AIMessage("hi", tool_calls=[{"name": "f", "args": {}, "id": "1"}])
    value = [Send("n", order), message, {1: {2}, (1, 2): b"x"}, deque([1], 2), datetime.now(UTC)]
    built.clear()
    back = SafeSerializer().loads_typed(SafeSerializer().dumps_typed(value))
    assert back == value and back[0].arg.noted.pair.right is Colour.RED and not built


def test_the_result_of_a_search_comes_back_as_one():
    now = datetime.now(UTC)
    found = SearchItem(("users",), "k", {"likes": "tea"}, now, now, score=0.5)
    [back] = SafeSerializer().loads_typed(SafeSerializer().dumps_typed([found]))
    assert (type(back), back.value, back.score) == (SearchItem, found.value, 0.5)


@pytest.mark.parametrize("name", ["builtins:print", "this:s", "io:StringIO"])
def test_data_that_names_anything_but_a_loaded_data_class_is_refused(name):
    for code in range(3, 7):
        data = ormsgpack.packb([ormsgpack.Ext(code, ormsgpack.packb([name, "x"]))])
        with pytest.raises(InvalidValue, match=name):
            SafeSerializer().loads_typed(("covey", data))
    assert "this" not in sys.modules


def embed(texts):
    return [[text.count(word) + 0.1 for word in ("tea", "rain", "cat")] for text in texts]


def test_the_store_answers_as_langgraphs_own(start_fleet):
    index = {"dims": 3, "embed": embed, "fields": ["text"]}

    def story(store):
        for n, text in enumerate(["tea tea", "rain", "cat and tea", "cat"]):
            store.put(("users", f"é {n % 2}", "notes"), f"k.{n}", {"text": text, "n": {"v": n}})
        store.put(("users",), "é 0", {"text": "tea", "n": {"v": 9}}, index=False)
        store.put(("usersX",), "gone", {"text": "tea"})
        store.delete(("usersX",), "gone")
        return (
            store.get(("usersX",), "gone"),
            store.get(("users", "é 1", "notes"), "k.1").value,
            sorted(i.key for i in store.search(("users", "é 0"))),
            sorted(i.key for i in store.search(("users",), filter={"n": {"v": {"$gte": 2}}})),
            [(i.key, i.score and round(i.score, 3)) for i in store.search(("users",), query="tea")][
                ::4
            ],
            [i.key for i in store.search((), query="tea", limit=1, offset=1)],
            store.list_namespaces(prefix=("users", "*"), suffix=("notes",), max_depth=2),
        )

    with start_fleet() as fleet:
        assert story(Store(fleet, index=index)) == story(InMemoryStore(index=index))
        assert Store(fleet, "other").search(()) == []


async def test_an_item_expires_and_a_read_renews_it(start_fleet):
    async with start_fleet() as fleet:
        store, raw = Store(fleet, ttl={"default_ttl": 60}), await fleet.store("langgraph")
        await store.aput(("a",), "kept", {"n": 1})
        first, written = await store.aget(("a",), "kept", refresh_ttl=False), await raw.get(">")
        assert await store.aget(("a",), "kept") == first
        assert (await raw.get(">")).time > written.time
        await store.aput(("b",), "brief", {}, ttl=0.001)

        async def has_expired():
            return not await store.aget(("b",), "brief", refresh_ttl=False)

        await eventually(has_expired)
        assert await store.alist_namespaces() == [("a",)]
        await store.asweep_ttl()
        assert await raw.count() == 1
