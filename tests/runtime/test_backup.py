import asyncio
import json
import os
import zipfile

import pytest
from click.testing import CliRunner

from covey.bench.cluster import scratch_cluster
from covey.bench.harness import scratch_server
from covey.cli.main import main
from covey.runtime import Agent, connect
from covey.runtime.backup import BackupError, backup, restore
from covey.runtime.backup.copying import StreamCopy
from covey.runtime.launcher.server import private_server
from covey.runtime.testing import FleetStarter

echo = Agent("echo")


@echo.handler
async def say(text):
    return text


async def contents(fleet):
    stores = [await fleet.store("notes"), await fleet.store("log", history=True)]
    return [[entry async for entry in store.scan()] for store in stores]


@pytest.fixture
async def saved(start_fleet, tmp_path):
    """A backup of a running fleet, and what its stores held."""
    async with start_fleet(echo, topology="star") as fleet, start_fleet(echo):
        notes, log = await fleet.store("notes"), await fleet.store("log", history=True)
        for number in range(20):
            await notes.put(f"key{number % 3}", b"%d" % number)
            await log.put("key", b"%d" % number)
        await notes.put("large", os.urandom(3_000_000))
        await backup(tmp_path / "fleet.zip", fleet.url, fleet=fleet.name)
        return tmp_path / "fleet.zip", await contents(fleet)


async def test_a_restored_fleet_has_every_value_with_its_revision_and_time(saved):
    path, before = saved
    assert path.stat().st_mode & 0o077 == 0
    async with scratch_server() as server:
        manifest = await restore(path, server.access)
        async with connect(server.access) as fleet:  # so its neighbour did not come along
            assert await contents(fleet) == before
            assert (fleet.topology.kind, fleet.members()) == ("star", [])
        async with FleetStarter(server.access)(echo, name=manifest.fleet) as fleet:
            assert await fleet.call("echo-0", "say", 1) == 1
        with pytest.raises(BackupError, match="already holds"):
            await restore(path, server.access)


async def test_every_task_accepted_before_a_backup_of_a_busy_fleet_finishes_after_it(
    start_fleet, tmp_path
):
    texts = [f"{number} " * (number % 2 * 1000 + 1) for number in range(1500)]
    async with start_fleet(echo, concurrency=8) as fleet:
        await fleet.tasks.pause("echo")
        batch = await fleet.submit_many("echo", "say", texts, prefix="text")
        await fleet.submit("echo", "say", "late", id="late", delay=1000)
        await fleet.submit("echo", "say", "last", id="last", tenant="acme", priority=-1)
        await fleet.tasks.resume("echo")
        await batch[0].result()
        await backup(tmp_path / "fleet.zip", fleet.url, fleet=fleet.name)
    async with scratch_server(sync=False) as server:
        await restore(tmp_path / "fleet.zip", server.access)
        async with FleetStarter(server.access)(echo, name=fleet.name) as fleet:
            tasks = await asyncio.gather(*(fleet.task(task.id) for task in batch))
            assert await asyncio.gather(*(task.result() for task in tasks)) == texts
            last = await fleet.task("last")
            assert (await last.result(), (await last.status()).tenant) == ("last", "acme")
            # Those that were running as they were copied lost an attempt.
            assert {status.attempts async for status in fleet.tasks.list(state="done")} <= {1, 2}
            assert (await (await fleet.task("late")).status()).state == "delayed"


async def test_a_task_that_finishes_between_two_streams_keeps_its_result(
    start_fleet, tmp_path, monkeypatch
):
    async def add(copy, stream):
        await original(copy, stream)
        if stream.endswith("~tasks"):
            await fleet.tasks.resume("echo")
            await asyncio.gather(*(task.result() for task in tasks))
            async with asyncio.timeout(30):
                while await fleet.tasks.storage.blobs.first(after=0) == first_payload:
                    await asyncio.sleep(0.01)

    texts, original = ["small " * 1000, "large " * 400_000], StreamCopy.add
    monkeypatch.setattr(StreamCopy, "add", add)
    async with start_fleet(echo) as fleet:
        await fleet.tasks.pause("echo")
        tasks = [await fleet.submit("echo", "say", text) for text in texts]
        first_payload = await fleet.tasks.storage.blobs.first(after=0)
        await backup(tmp_path / "fleet.zip", fleet.url, fleet=fleet.name)
    async with scratch_server(sync=False) as server:
        await restore(tmp_path / "fleet.zip", server.access)
        async with FleetStarter(server.access)(echo, name=fleet.name) as fleet:
            assert [await (await fleet.task(task.id)).result(30) for task in tasks] == texts


async def test_with_a_url_neither_command_needs_a_local_server(saved, tmp_path, monkeypatch):
    path, before = saved
    async with scratch_server() as first, scratch_server() as second:
        monkeypatch.setenv("COVEY_NATS_SERVER", str(tmp_path / "absent"))
        await restore(path, first.access)
        await backup(path, first.access)
        await restore(path, second.access)
        async with connect(second.access) as fleet:
            assert await contents(fleet) == before


@pytest.mark.long
async def test_a_backup_moves_to_a_cluster_and_back(saved):
    path, before = saved
    async with scratch_cluster(sync=False) as cluster, scratch_server() as server:
        await restore(path, cluster.access)
        async with connect(cluster.access) as fleet:
            await cluster.kill(await cluster.leader((await fleet.store("notes")).stream))
            assert await contents(fleet) == before
        await backup(path, cluster.access)
        await restore(path, server.access)
        async with connect(server.access) as fleet:
            assert await contents(fleet) == before


async def test_a_damaged_backup_is_refused_and_leaves_the_server_empty(saved, tmp_path):
    path, before = saved
    whole, damaged = path.read_bytes(), tmp_path / "damaged.zip"
    async with scratch_server() as server:
        for data in (b"", whole[:-100], whole[:2_000_000] + b"flaw" + whole[2_000_004:]):
            damaged.write_bytes(data)
            with pytest.raises(BackupError, match="damaged"):
                await restore(damaged, server.access)
        with zipfile.ZipFile(damaged, "w") as archive:
            archive.writestr("manifest.json", '{"format": 3}')
        with pytest.raises(BackupError, match="Upgrade"):
            await restore(damaged, server.access)
        await restore(path, server.access)
        async with connect(server.access) as fleet:
            assert await contents(fleet) == before


async def test_a_backup_overwrites_nothing_but_a_backup(start_fleet, tmp_path):
    (tmp_path / "fleet.toml").write_text("precious")
    async with start_fleet(echo) as fleet:
        with pytest.raises(BackupError, match="not a covey backup"):
            await backup(tmp_path / "fleet.toml", fleet.url, fleet=fleet.name)
        with pytest.raises(BackupError, match="cannot be written"):
            await backup(tmp_path / "absent" / "fleet.zip", fleet.url, fleet=fleet.name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


async def test_with_no_url_the_commands_use_this_folders_own_data(saved, tmp_path, monkeypatch):
    async def covey(*words):
        return (await asyncio.to_thread(CliRunner().invoke, main, words)).output

    path, before = saved
    monkeypatch.chdir(tmp_path)
    assert "restored fleet" in await covey("restore", path.name)
    assert json.loads(await covey("backup", "again.zip", "--json"))["format"] == 2
    async with private_server(tmp_path) as server, connect(server.access) as fleet:
        assert await contents(fleet) == before
