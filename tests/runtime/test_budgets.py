import asyncio
import contextlib
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.agents.memory import Change, SharedMemory
from covey.consensus import decide
from covey.protocol import ConfigError, StorageFull
from covey.protocol.limits import MIB
from covey.runtime import Agent, FleetConfig, RoleConfig, connect, launch
from covey.runtime.bus import jetstream
from covey.runtime.launcher.server import private_server
from covey.runtime.membership.view import TaskSettings
from covey.runtime.observability import storage
from covey.runtime.observing.doctor import judge_room
from covey.runtime.storage.budgets import KINDS, StorageUsage, describe, kind_of
from covey.runtime.storage.stores import own_name, users_name
from covey.workflows import START, Runs, StateGraph, Vertex, run_vertices_on, vertex_agent
from tests.support import node_behind

worker = Agent("worker")
worker.handler(lambda text: text, name="echo")
worker.handler(lambda question: "yes", name="vote")


async def grow(state: dict):
    return {"big": os.urandom(250_000).hex()}


grower = StateGraph(dict).add_node(grow).add_edge(START, "grow").compile().as_agent("grower")


class Idle(Vertex):
    def compute(self, messages):
        self.vote_to_halt()


@contextlib.asynccontextmanager
async def small_fleet(folder, **replicas):
    roles = {role: RoleConfig(run=f"{__name__}:{role}", replicas=n) for role, n in replicas.items()}
    small = {"jetstream": {"store_dir": str(folder), "max_file_store": 48 * MIB}}
    async with (
        private_server(folder, sync=False, settings=small) as server,
        launch(FleetConfig(agents=roles, drain_timeout=1), url=server.access) as fleet,
    ):
        yield fleet


@given(
    st.dictionaries(st.sampled_from(list(KINDS)), st.integers(1, 5000)),
    st.lists(st.tuples(st.sampled_from(list(KINDS)), st.integers(0, 400), st.booleans())),
)
def test_whatever_the_budgets_an_eighth_of_the_room_stays_free(budgets, writes):
    settings = TaskSettings(max_bytes=budgets.get("tasks", 0), budgets=budgets, room=1000)
    usage = StorageUsage()
    for kind, size, new in writes:
        if size <= usage.free(kind, settings, new=new):
            usage.add(kind, size)
            assert not new or (usage.total <= 750 and usage.used[kind] <= budgets.get(kind, 500))
        else:
            assert kind in str(usage.refusal(kind, size, settings, new=new))
    assert usage.total <= 875


def test_a_users_store_counts_as_a_store_whatever_it_is_called():
    for name, kind in {
        "index": "tasks",
        "keyed": "threads",
        "graph-a": "memory",
        "view": "",
    }.items():
        assert (kind_of(own_name(name)), kind_of(users_name(name))) == (kind, "stores")


async def test_a_full_kind_is_refused_by_name_and_the_others_go_on(start_fleet):
    cases = Agent("cases", actor=dict)
    cases.handler(lambda: None, name="open")
    async with start_fleet(worker, grower, cases, vertex_agent("v", Idle)) as fleet:
        memory, store = await SharedMemory.open(fleet), await fleet.store("notes")
        work = {
            "tasks": lambda: fleet.submit("worker", "echo", "x"),
            "threads": lambda: Runs(fleet).start("grower", {}),
            "actors": lambda: fleet.call("cases", "open", key="k"),
            "votes": lambda: decide(fleet, "worker", "Is it so?"),
            "memory": lambda: memory.write(Change()),
            "vertices": lambda: run_vertices_on(fleet, "v", Idle, [(0, 1)]),
            "stores": lambda: store.put("key", b"value"),
        }
        assert work.keys() == KINDS.keys()
        await fleet.tasks.configure(budgets=dict.fromkeys(KINDS, 1))
        for kind, begin in work.items():
            with pytest.raises(StorageFull, match=f"--budget {kind}=SIZE"):
                await begin()
            await fleet.tasks.configure(budgets={kind: 100 * MIB})
            await begin()
        with pytest.raises(ConfigError, match="'threads'"):
            await fleet.tasks.configure(budgets={"thread": 1})


async def test_writes_with_room_to_spare_share_a_measurement(start_fleet, monkeypatch):
    async def api(connection, verb, *arguments, **options):
        verbs.append(verb)
        return await real(connection, verb, *arguments, **options)

    verbs, real = [], jetstream.api
    async with start_fleet(worker) as fleet:
        store = await fleet.store("notes")
        monkeypatch.setattr(jetstream, "api", api)
        await asyncio.gather(*(store.put(f"key{number}", b"x") for number in range(200)))
        for _ in range(1000):
            await fleet.budgets.admit("stores", 1)
    assert 1 <= verbs.count("STREAM.LIST") <= 4


async def test_clients_that_measure_the_room_at_once_agree_and_reserve_nothing(tmp_path):
    async with small_fleet(tmp_path, worker=1) as fleet, contextlib.AsyncExitStack() as exits:
        node = node_behind(fleet)
        access = node.connection.access
        clients = [
            await exits.enter_async_context(connect(access, fleet=fleet.name)) for _ in range(3)
        ]
        alone = await node.events.measure_room()
        assert 12 * MIB <= alone <= 16 * MIB
        before = await describe(node.connection, node.subjects)
        for _ in range(10):
            rooms = (node_behind(client).events.measure_room() for client in clients)
            assert await asyncio.gather(*rooms) == [alone] * 3
        after = await describe(node.connection, node.subjects)
        assert after["events"]["config"] == before["events"]["config"]


async def test_a_server_that_threads_have_filled_still_fails_over_and_deletes(tmp_path):
    async with small_fleet(tmp_path, grower=1, worker=2) as fleet:
        runs = Runs(fleet)
        with pytest.raises(StorageFull, match="--budget threads=SIZE"):
            for number in range(200):
                await runs.wait(await runs.start("grower", {}, thread_id=f"t{number}"))
        findings = judge_room("f", await storage.usage(fleet._node))
        assert any("Delete threads" in finding.remedy for finding in findings)
        os.kill(fleet.members("worker")[0].pid, signal.SIGKILL)
        calls = (fleet.call("worker", "echo", "x") for _ in range(10))
        assert await asyncio.gather(*calls) == ["x"] * 10
        for number in range(3):
            await runs.delete(f"t{number}")
        await runs.wait(await runs.start("grower", {}))


async def test_no_budget_however_large_lets_the_server_fill(tmp_path):
    async with small_fleet(tmp_path, worker=1) as fleet:
        await fleet.tasks.configure(budgets={"stores": 1 << 40})
        notes, threads = (
            await fleet.store("notes"),
            await fleet.stores.open("threads", history=True),
        )
        for store in (notes, threads):  # The second stands for work that was accepted earlier.
            await store.put("first", bytes(200_000))
            with pytest.raises(StorageFull, match="Most of it is stores"):
                for number in range(400):
                    await store.put(f"key{number}", bytes(200_000))
        await threads.put("cancel", b"small")
        await fleet.scale("worker", 2)
        await notes.purge(">")
        await notes.put("again", bytes(200_000))
