"""What each release stored opens whole, and its unfinished work can be finished."""

import asyncio
import shutil
from pathlib import Path

import pytest

from covey.agents.memory import Answer, Match, Query
from covey.consensus import confirm, list_decisions, standings
from covey.protocol import InvalidPayload
from covey.runtime import launch
from covey.runtime.backup import backup, restore
from covey.runtime.launcher.server import private_server
from covey.workflows import Runs

HERE = Path(__file__).parent
SAVED = ["0.1.store.zip", "0.1.backup.zip"]


@pytest.mark.parametrize("name", SAVED)
async def test_a_saved_store_opens_whole(name, tmp_path):
    for file in ("fleet.toml", "keepers.py"):
        shutil.copy(HERE / file, tmp_path)
    if name.endswith(".store.zip"):
        shutil.unpack_archive(HERE / name, tmp_path)
    else:
        async with private_server(tmp_path) as server:
            await restore(HERE / name, server.access)
    async with launch(tmp_path / "fleet.toml") as fleet:
        await asyncio.gather(*(check(fleet) for check in (tasks, threads, votes, memory)))


async def test_a_saved_store_opens_whole_from_a_backup_in_todays_format(tmp_path):
    for file in ("fleet.toml", "keepers.py"):
        shutil.copy(HERE / file, tmp_path)
    shutil.unpack_archive(HERE / "0.1.store.zip", tmp_path / "old")
    async with private_server(tmp_path / "old") as old, private_server(tmp_path) as new:
        await backup(tmp_path / "fleet.zip", old.access)
        await restore(tmp_path / "fleet.zip", new.access)
    async with launch(tmp_path / "fleet.toml") as fleet:
        await asyncio.gather(*(check(fleet) for check in (tasks, threads, votes, memory)))


async def tasks(fleet):
    states = {status.id: status.state async for status in fleet.tasks.list()}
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
