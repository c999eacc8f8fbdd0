"""The shared memory and its role, on a real server."""

import asyncio
import os
import signal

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
from covey.runtime import Agent, FleetConfig, RoleConfig, launch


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
        assert await (await fleet.store("graph-memory")).get("base")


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


async def test_a_purge_reaches_other_replicas_and_the_servers_files(tmp_path):
    def on_disk(word):
        files = (file for file in (tmp_path / ".covey").rglob("*") if file.is_file())
        return any(word in file.read_bytes() for file in files)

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


@pytest.fixture
def reader():
    agent = Agent("reader")

    @agent.handler
    async def ask(request: dict) -> str:
        assert "Ada wrote Notes." in request["text"]
        return """Here: ```json
        {"facts": [{"subject": "Ada", "relation": "wrote", "object": "Notes"},
                   {"subject": "Ada", "relation": "wrote", "object": "Hamlet"}]}```"""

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


async def test_a_question_crosses_layers_only_when_asked_to(start_fleet, reader):
    async with start_fleet(role(Options(extractor="reader", record=True)), reader) as fleet:
        await fleet.call("reader", "read", "Ada wrote Notes.")
        assert await reached(fleet, "Ada") == ["Notes"]
        question = "Which agent ran the task that produced the fact Ada wrote Notes?"
        assert (await reached(fleet, question=question, layers=["*"]))[0] == "agent:reader-0"

        work = {"task": "t1", "run": "r1", "agent": "reader-0", "tools": ["reader.ask"]}
        await fleet.call("memory", "record", {"work": work})
        while "talks_to" not in (await fleet.call("memory", "stats"))["relations"]:
            await asyncio.sleep(0.05)
        via = ["includes", "used", "offers"]
        assert await reached(fleet, "run:r1", via=via, layers=["*"]) == ["role:reader"]
        assert await reached(fleet, "agent:reader-0", via=["talks_to"]) == ["agent:memory-0"]

        await fleet.call("memory", "purge", Purge(["Ada"]))
        assert "Ada" not in str([page async for page in fleet.stream("memory", "export", {})])
