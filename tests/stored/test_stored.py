"""What each release stored opens whole, and its unfinished work can be finished."""

import asyncio
import shutil
from pathlib import Path

import pytest
from langgraph.types import Command

from covey.agents import Ask, Reply
from covey.agents.chat import load_attachment, transcript
from covey.agents.memory import Answer, Edge, Match, Query
from covey.consensus import confirm, list_decisions, standings
from covey.protocol import InvalidPayload
from covey.runtime import launch
from covey.runtime.backup import backup, restore
from covey.runtime.launcher.server import private_server
from covey.workflows import Runs, run_vertices_on
from covey.workflows.langgraph import Checkpointer, Store
from tests.stored.stewards import EDGES, Degrees, refund_graph
from tests.support import eventually

HERE = Path(__file__).parent


async def opens_whole(release, folder):
    for file in (f"{release}.toml", "keepers.py", "stewards.py"):
        shutil.copy(HERE / file, folder)
    async with launch(folder / f"{release}.toml") as fleet:
        await asyncio.gather(*(check(fleet) for check in CHECKS[release]))


@pytest.mark.parametrize("release", ["0.1", "0.2"])
async def test_a_saved_store_opens_whole(release, tmp_path):
    shutil.unpack_archive(HERE / f"{release}.store.zip", tmp_path)
    await opens_whole(release, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("release", ["0.1", "0.2"])
async def test_a_saved_backup_opens_whole(release, tmp_path):
    async with private_server(tmp_path) as server:
        await restore(HERE / f"{release}.backup.zip", server.access)
    await opens_whole(release, tmp_path)


async def test_a_saved_store_opens_whole_from_a_backup_in_todays_format(tmp_path):
    shutil.unpack_archive(HERE / "0.1.store.zip", tmp_path / "old")
    async with private_server(tmp_path / "old") as old, private_server(tmp_path) as new:
        await backup(tmp_path / "fleet.zip", old.access)
        await restore(tmp_path / "fleet.zip", new.access)
    await opens_whole("0.1", tmp_path)


async def tasks(fleet):
    states = {status.id: status.state async for status in fleet.tasks.list(role="clerk")}
    assert states == {
        **{state: state for state in ("done", "failed", "delayed", "queued", "cancelled")},
        **{f"row-{number}": "done" for number in range(40)},
        "large": "done",
    }
    assert [q.paused for q in await fleet.tasks.queues() if q.role == "clerk"] == [True]
    await fleet.tasks.resume("clerk")
    results = {"done": "SEÑOR", "large": "LONG " * 2000, "row-39": "39", "queued": "WAITING"}
    assert {id: await (await fleet.task(id)).result(30) for id in results} == results
    assert await (await fleet.task("delayed")).payload() == "later"
    with pytest.raises(InvalidPayload, match="not a valid str"):
        await (await fleet.task("failed")).result(30)


async def threads(fleet):
    runs = Runs(fleet)
    assert [pause.value for pause in (await runs.state("paused")).interrupts] == ["Pay 480?"]
    resumed = await runs.wait(await runs.resume("paused", True))
    done = (await runs.state("done")).values
    assert resumed.values == done
    assert (done["cents"], done["steps"], done["approved"]) == (480, ["price", "tax"], True)
    assert [message["content"] for message in done["messages"]] == ["A lamp"]
    history = [snapshot.next async for snapshot in runs.history("done")]
    assert history[:3] == [(), ("approve",), ("price", "tax")]


async def votes(fleet):
    latest, first = await list_decisions(fleet, topic="shipping")
    assert (first.answer, first.truth, latest.truth) == ("yes", "no", None)
    before = await standings(fleet, "shipping")
    assert len(before) == 3 and before[0].voter == "clerk-2"
    await confirm(fleet, latest.id, "no")
    assert (await standings(fleet, "shipping"))[0].evidence > before[0].evidence


async def memory(fleet):
    answer = await fleet.call("memory", "search", Query(start="Countess"), returns=Answer)
    assert {path.entity: path.score for path in answer.paths} == {"Rome": 1, "Bob": 0.5}
    ada, bob = [await fleet.call("memory", "history", Match(name)) for name in ("Ada", "Bob")]
    assert {edge["object"] for edge in ada + bob} == {"Paris", "Rome", "Bob", "Notes"}
    assert "Bob advised Ada." in str(ada)


async def learning(fleet):
    for question, place in {"Dan's haunt?": "Oslo", "Fay's bolthole?": "Bern"}.items():
        found = await fleet.call("memory", "recall", {"question": f"What is {question}"})
        assert [answer["answer"] for answer in found["answers"]] == [place]
    [now] = await fleet.call("memory", "history", Match("Dan"), returns=list[Edge])
    then = await fleet.call("memory", "search", Query(start="Dan", at=now.since), returns=Answer)
    assert (len(now.passages), len(then.paths[0].edges[0].passages)) == (1, 0)


async def stores(fleet):
    plain, log = await fleet.store("counts", format=3), await fleet.store("tasks", history=True)
    values = {entry.key: (entry.value, entry.format) async for entry in plain.scan()}
    assert values == {"kept": (b"1", 3), "in.parts": (b"3" * 1_100_000, 3)}
    assert [entry.value async for entry in log.scan()] == [b"placed", b"paid"]
    events = [event.details async for event in fleet.events() if event.kind == "deployed"]
    assert events == [{"version": "7"}]


async def conversations(fleet):
    [note] = (await transcript(fleet, "chat"))[0].attachments
    assert (await load_attachment(fleet, "chat", note.id)).data.decode() == "Zoë's lamp"
    [pause] = (await Runs(fleet).state("chat")).interrupts
    approval = Ask(thread="chat", answers={pause.id: True})
    assert "Refunded" in (await fleet.call("helper", "ask", approval, returns=Reply)).text


async def langgraph(fleet):
    runs = Runs(fleet)
    hosted = await runs.wait(await runs.resume("hosted", "yes"))
    assert [m["content"] for m in hosted.values["messages"]] == ["Order 7", "Refund: yes"]
    own = refund_graph().compile(Checkpointer(fleet))
    values = await own.ainvoke(Command(resume="no"), {"configurable": {"thread_id": "own"}})
    assert [message.content for message in values["messages"]] == ["Order 8", "Refund: no"]
    for name, text in {"langgraph": "Order 7", "own": "Order 8"}.items():
        assert (await Store(fleet, name).aget(("orders",), "last")).value == {"text": text}


async def jobs(fleet):
    runs = Runs(fleet)
    assert (await runs.wait(await runs.resume("dag", 80))).values["outputs"]["sum"] == 480
    assert [q.queued for q in await fleet.tasks.queues() if q.role == "vertices"] == [1]
    await fleet.tasks.resume("vertices")
    degrees = await run_vertices_on(fleet, "vertices", Degrees, EDGES, job="degrees")
    assert degrees == {1: 2, 2: 0, 3: 0}


async def schedules(fleet):
    assert {s.name: s.paused for s in await fleet.schedules.list()} == {
        "paused": True,
        "rare": False,
    }
    assert await (await fleet.schedules.trigger("paused")).result(30) == "mailed nightly"


async def tenants(fleet):
    status = await (await fleet.task("urgent")).status()
    assert (status.state, status.tenant, status.priority) == ("queued", "acme", 5)
    await fleet.tasks.resume("mailer")
    assert await (await fleet.task("urgent")).result(30) == "mailed urgently"


async def actors(fleet):
    assert {actor.key async for actor in fleet.actors.list("carts")} == {"large", "Zoë"}
    await fleet.tasks.resume("carts")
    assert await (await fleet.task("keyed")).result(30) == 3
    large = await fleet.actors.get("carts", "large")
    assert large.state == {"items": ["lamp " * 1000, "rug", "ink"]}
    [sent] = [status async for status in fleet.tasks.list(tenant="carts")]
    assert await (await fleet.task(sent.id)).result(30) == "mailed left"

    async def has_fired():
        return list((await fleet.actors.get("carts", "Zoë")).timers) == ["far"]

    await eventually(has_fired)
    assert (await fleet.actors.get("carts", "Zoë")).state == {"items": ["pen", "reminded soon"]}


async def waits(fleet):
    runs = Runs(fleet)
    assert [wait.name for wait in (await runs.summary("listening")).waits] == ["paid"]
    await runs.signal("listening", "paid", 7)

    async def both_ended():
        return len(await runs.threads(role="invoices", status="done")) == 2

    await eventually(both_ended)
    assert [(await runs.state(id)).values["paid"] for id in ("asleep", "listening")] == [40, 7]


CHECKS = {"0.1": [tasks, threads, votes, memory]}
CHECKS["0.2"] = [*CHECKS["0.1"], learning, stores, conversations, langgraph, jobs, schedules]
CHECKS["0.2"] += [tenants, actors, waits]
