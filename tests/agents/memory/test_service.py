"""The shared memory and its role, on a real server."""

import asyncio
import contextlib
import os
import signal
import tracemalloc
from pathlib import Path

import pytest

from covey.agents.memory import (
    Answer,
    Change,
    Edge,
    Fact,
    Match,
    Options,
    Purge,
    Query,
    Relation,
    SharedMemory,
    log,
    role,
)
from covey.bench.cluster import scratch_cluster
from covey.runtime import Agent, FleetConfig, RoleConfig, Store, launch
from covey.runtime.testing import FleetStarter
from tests.support import eventually


async def reached(fleet, start=None, target="memory", **options):
    answer = await fleet.call(target, "search", Query(start, **options), returns=Answer)
    return [path.entity for path in answer.paths]


async def test_every_replica_reads_each_acknowledged_write(start_fleet):
    options = Options(relations=[Relation("is", single=True)])
    async with start_fleet(role(options), replicas=2) as fleet:
        for n in range(20):
            await fleet.call(f"memory-{n % 2}", "write", Change([Fact("count", "is", str(n))]))
            assert await reached(fleet, "count", f"memory-{1 - n % 2}") == [str(n)]


async def test_replicas_agree_after_racing_writes_and_snapshots(start_fleet, monkeypatch):
    monkeypatch.setattr(log, "SNAPSHOT_EVERY", 20)
    async with start_fleet(role(Options()), replicas=3, concurrency=8) as fleet:
        asleep = await SharedMemory.open(fleet)
        changes = (Change([Fact("hub", "has", f"n{n}")]) for n in range(300))
        assert all([r["added"] async for r in fleet.map("memory", "write", changes)])
        histories = await fleet.gather("memory", "history", Match("hub"), returns=list[Edge])
        expected = (await asleep.latest()).history(Match("hub"))
        assert len(expected) == 300
        assert list(histories.answers.values()) == [expected] * 3
        assert await (await fleet.stores.open("graph-memory", format=2)).get("base")


async def test_a_repeated_write_is_not_applied_again_even_after_a_snapshot(start_fleet):
    async with start_fleet() as fleet:
        first = await SharedMemory.open(fleet)
        paris = Change([Fact("Ada", "in", "Paris")], relations=[Relation("in", single=True)])
        receipt = await first.write(paris, id="move")
        await first.write(Change([Fact("Ada", "in", "Rome")]))
        await first.save()
        second = await SharedMemory.open(fleet)
        assert await second.write(paris, id="move") == receipt
        assert (await second.latest()).search("Ada").paths[0].entity == "Rome"


async def test_killing_replicas_during_writes_loses_and_splits_nothing(start_fleet):
    config = FleetConfig(agents={"memory": RoleConfig(run="covey.agents.memory:role", replicas=2)})
    changes = (
        Change([Fact(f"job {n}", "has", f"part {n}.{k}") for k in range(40)]) for n in range(400)
    )
    async with start_fleet(config) as fleet:
        victims, acknowledged = fleet.members("memory"), 0
        async for receipt in fleet.map("memory", "write", changes, limit=8):
            assert receipt["added"] == 40
            acknowledged += 1
            if acknowledged in (100, 260):  # the second falls just as a snapshot is due
                os.kill(victims.pop().pid, signal.SIGKILL)
        stats = await fleet.call("memory", "stats")
        assert (stats["facts"], stats["versions"]) == (16_000, 16_000)


def files_with(word, *folders):
    found = []
    for folder, _, names in (entry for top in folders for entry in os.walk(top)):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found += [f"{folder}/{name}"] * (word in Path(folder, name).read_bytes())
    return found


async def test_a_purge_reaches_other_replicas_and_the_servers_files(tmp_path):
    def on_disk(word):
        return files_with(word, tmp_path)

    (tmp_path / "fleet.toml").write_text('[agents.relay]\nrun = "covey.runtime:relay"')
    async with launch(tmp_path / "fleet.toml") as fleet:
        writer, other = await SharedMemory.open(fleet), await SharedMemory.open(fleet)
        await writer.write(Change([Fact("Zebulon", "has", "Quinsy"), Fact("Ada", "has", "tea")]))
        await writer.save()
        await other.write(Change([Fact("Ada", "knows", "Zebulon")]))
        assert on_disk(b"Zebulon") and on_disk(b"Quinsy")
        assert await writer.purge(Purge(["Zebulon"])) == 2
        assert not on_disk(b"Zebulon") and not on_disk(b"Quinsy")
        for replica in (writer, other, await SharedMemory.open(fleet)):
            assert [edge.object for edge in (await replica.latest()).history(Match("Ada"))] == [
                "tea"
            ]


async def test_a_purge_needs_no_large_buffer(start_fleet):
    async with start_fleet() as fleet:
        memory = await SharedMemory.open(fleet)
        await memory.write(Change([Fact("Zebulon", "has", "Quinsy")]))
        tracemalloc.start()
        try:
            await memory.purge(Purge(["Zebulon"]))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < log._PADDING_BYTES / 2


@pytest.mark.parametrize("lost_at", ["put", "trim"])
async def test_a_purge_whose_maker_was_lost_is_finished_by_the_next_replica(
    start_fleet, monkeypatch, lost_at
):
    monkeypatch.setattr(log, "PURGE_GRACE", 0)
    async with start_fleet() as fleet:
        store = await fleet.stores.open("graph-memory", format=2, history=True)
        maker = await SharedMemory.open(fleet)
        await maker.write(Change([Fact("Zebulon", "has", "Quinsy"), Fact("Ada", "has", "tea")]))
        await maker.save()
        step = getattr(Store, lost_at)

        async def until_logged(self, key="", *more, **options):
            if key != "log":
                raise ConnectionError
            return await step(self, key, *more, **options)

        async def until_trimmed(*_, **__):
            raise ConnectionError

        async def is_erased():
            return not any([b"Zebulon" in entry.value async for entry in store.scan()])

        with monkeypatch.context() as patch, pytest.raises(ConnectionError):
            patch.setattr(Store, lost_at, until_logged if lost_at == "put" else until_trimmed)
            await maker.purge(Purge(["Zebulon"]))
        assert not await is_erased()
        async with start_fleet(role(Options()), name=fleet.name):
            await eventually(is_erased)
            assert await reached(fleet, "Ada") == ["tea"]


@pytest.mark.long
@pytest.mark.timeout(420)
async def test_on_a_cluster_writes_outlive_the_leader_and_a_purge_clears_every_node():
    async with scratch_cluster(sync=False) as cluster:
        folders = [server._home.path for server in cluster.servers]
        async with FleetStarter(cluster.access)(role(Options()), replicas=2) as fleet:
            stream = (await fleet.stores.open("graph-memory", format=2, history=True)).stream
            for n in range(60):
                if n == 20:
                    await cluster.kill(leader := await cluster.leader(stream))
                if n == 40:
                    await cluster.start(leader)
                change = Change([Fact(f"Zebulon {n}", "has", "Quinsy"), Fact("Ada", "has", f"{n}")])
                receipt = await fleet.call(f"memory-{n % 2}", "write", change, timeout=120)
                assert receipt["added"] == 2
                assert len(await reached(fleet, "Ada", f"memory-{1 - n % 2}", limit=99)) == n + 1
            await cluster.leader(stream)
            assert all(files_with(b"Quinsy", folder) for folder in folders)
            assert await fleet.call("memory", "purge", Purge(["Quinsy"])) == 60
            # The replication log keeps a copy until NATS compacts it, which it does on a timer.
            replicated = lambda file: "/$SYS/" in file  # noqa: E731
            await eventually(lambda: all(map(replicated, files_with(b"Quinsy", *folders))))
            await eventually(lambda: not files_with(b"Quinsy", *folders), within=240)
            assert (await (await SharedMemory.open(fleet)).latest()).history(Match("Ada"))[59]


@pytest.fixture
def reader():
    agent = Agent("reader")

    @agent.handler
    async def consult(request: dict) -> dict:
        assert "Ada wrote Notes." in request["text"]
        facts = [{"subject": "Ada", "relation": "wrote", "object": o} for o in ("Notes", "Hamlet")]
        return {"output": {"facts": facts}}

    @agent.handler
    async def read(text: str, ctx) -> dict:
        return await ctx.fleet.call("memory", "remember", {"text": text, "source": "diary"})

    return agent


async def test_text_is_remembered_through_a_model_role_and_recalled(start_fleet, reader):
    async with start_fleet(role(Options(extractor="reader")), reader) as fleet:
        remembered = await fleet.call("reader", "read", "Ada wrote Notes.")
        assert remembered["facts"] == ["Ada wrote Notes"]
        assert [r["reason"] for r in remembered["rejected"]] == ["'Hamlet' is not in the text."]
        [found] = (await fleet.call("memory", "recall", {"question": "Who wrote Notes?"}))[
            "answers"
        ]
        assert (found["answer"], found["passages"]) == ("Ada", ["Ada wrote Notes."])
        nothing = await fleet.call("memory", "recall", {"question": "Who is Bob?"})
        assert "names no entity" in nothing["note"]
        vague = {"facts": [{"subject": "She", "relation": "likes", "object": "tea"}]}
        assert (await fleet.call("memory", "remember", vague))["facts"] == []


async def test_a_replica_counts_what_it_holds_changes_and_finds(start_fleet):
    memory, kept = role(Options()), []
    memory.on_start(lambda ctx: kept.append(ctx.fleet.stats))
    async with start_fleet(memory) as fleet:
        facts = [{"subject": name, "relation": "in", "object": "Book"} for name in ("It", "Page")]
        await fleet.call("memory", "remember", {"facts": facts})
        for question in ("What is in Book?", "Who is Bob?"):
            await fleet.call("memory", "recall", {"question": question})
        for refresh in kept[0].on_read:
            refresh()
    counted = {m.name: dict(series) for m, series in kept[0].table.items() if "memory_" in m.name}
    assert counted["memory_items"] == {("entities",): [2], ("edges",): [1]}
    assert counted["memory_edges"] == {("added",): [1], ("ended",): [0]}
    assert counted["memory_searches"] == {("found",): [1], ("refused",): [1]}
    assert counted["memory_rejected_facts"] == {(): [1]}


async def test_a_question_crosses_layers_only_when_asked_to(start_fleet, reader):
    async with start_fleet(role(Options(extractor="reader", record=True)), reader) as fleet:
        await fleet.call("reader", "read", "Ada wrote Notes.")
        assert await reached(fleet, "Ada") == ["Notes"]
        question = "Which agent ran the task that produced the fact Ada wrote Notes?"
        assert (await reached(fleet, question=question, layers=["*"]))[0] == "agent:reader-0"

        work = {"task": "t1", "run": "r1", "agent": "reader-0", "tools": ["reader.read"]}
        await fleet.call("memory", "record", {"work": work})
        while "talks_to" not in (await fleet.call("memory", "stats"))["relations"]:
            await asyncio.sleep(0.05)
        via = ["includes", "used", "offers"]
        assert await reached(fleet, "run:r1", via=via, layers=["*"]) == ["role:reader"]
        assert await reached(fleet, "agent:reader-0", via=["talks_to"]) == ["agent:memory-0"]

        await fleet.call("memory", "purge", Purge(["Ada"]))
        assert "Ada" not in str([page async for page in fleet.stream("memory", "export", {})])
