"""A fleet that a release left at work goes on, whatever happens while it is migrated."""

import asyncio
import contextlib
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from covey.bench.cluster import scratch_cluster
from covey.cli.main import main
from covey.protocol import ConfigError, LaunchError, Subjects
from covey.runtime import connect, launch
from covey.runtime.backup import archive, backup, restore
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.launcher.server import private_server
from covey.runtime.membership.joining import open_node, outsider_id
from covey.runtime.membership.registry import FORMAT
from covey.runtime.migration import migrate, steps, survivors
from covey.runtime.storage.store import NewerFormat, Store
from covey.workflows import Runs
from tests.support import eventually

HERE = Path(__file__).parent
BUSY = Subjects("busy")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(survivors, "GRACE_AFTER_OUTAGE", 0)
    for name in ("busy.toml", "porters.py"):
        shutil.copy(HERE / name, tmp_path)
    return tmp_path / "busy.toml"


@pytest.fixture
async def old(file):
    """Access to a server that holds the store as 0.1 left it."""
    shutil.unpack_archive(HERE / "0.1.busy.store.zip", file.parent / "server")
    async with private_server(file.parent / "server") as server:
        yield server.access


def unmigrated(access):
    return open_node(access, "busy", outsider_id("launcher"), any_format=True)


async def read_view_as_0_1_does(access):
    async with Connection.opened(access, "old") as connection:
        view = Store(connection, BUSY, "view", format=1, history=False)
        return [entry async for entry in view.scan()]


async def goes_on(fleet, folder):
    runs = Runs(fleet)

    async def listed(**filters):
        page, _ = await fleet.work.page("runs", limit=100, **filters)
        return {thread.address.key for thread in page}

    done = {"Zoë's trip / 1", "kept", "running", "queue", *(f"many-{n}" for n in range(30))}

    async def settled():
        return await listed(state="done") - {"expired"} == done

    await eventually(settled)
    assert (await runs.state("running")).values["steps"] == ["pack for Lima", "reach Lima"]
    assert (await runs.state("queue")).values["steps"] == [
        f"{step} {to}" for to in ("Oslo", "Bern", "Riga") for step in ("pack for", "reach")
    ]
    assert (folder / "packed").read_text().split() == ["Bern", "Riga"]  # No stored step ran again.
    assert await listed(state="paused") == {"paused", "direct"}
    assert await listed(state="paused", role="trips") == {"paused"}
    assert await listed(state="failed") == {"failed"}
    assert await listed(owner="zoe") == {"Zoë's trip / 1"}
    resumed = await runs.wait(await runs.resume("paused", True))
    assert resumed.values["steps"] == ["pack for abroad", "reach abroad"]
    assert await (await fleet.task("running")).result(30) == "carried trunk"
    assert BUSY.stream("runs") not in await jetstream.fleet_streams(fleet.connection, BUSY)

    async def expired():
        return "expired" not in await listed()

    await eventually(expired)


async def test_a_launch_migrates_with_progress_and_shuts_the_earlier_release_out(file, old):
    assert await read_view_as_0_1_does(old)
    with pytest.raises(ConfigError, match=r"earlier covey.*`covey up`"):
        async with connect(old):
            pass
    said = []
    async with launch(file, url=old, say=lambda _, line: said.append(line)) as fleet:
        await goes_on(fleet, file.parent)
    assert sum(line.startswith("step ") for line in said) == len(steps.STEPS[2])
    with pytest.raises(NewerFormat):
        await read_view_as_0_1_does(old)


@pytest.mark.parametrize("form", ["store", "backup"])
async def test_a_fleet_that_0_2_left_at_work_goes_on(file, form):
    if form == "store":
        shutil.unpack_archive(HERE / "0.2.busy.store.zip", file.parent)
    else:
        async with private_server(file.parent) as server:
            await restore(HERE / "0.2.busy.backup.zip", server.access)
    async with launch(file) as fleet:
        await goes_on(fleet, file.parent)


async def test_a_new_fleet_shuts_the_earlier_release_out_too(file):
    async with launch(file) as fleet:
        with pytest.raises(NewerFormat):
            await read_view_as_0_1_does(fleet.connection.access)


@pytest.mark.parametrize("saved_by", ["0.1", "today"])
async def test_a_restore_migrates(file, old, saved_by):
    saved = HERE / "0.1.busy.backup.zip"
    if saved_by == "today":
        await backup(saved := file.parent / "saved.zip", old)
    async with private_server(file.parent) as server:
        command = ["restore", str(saved), "--url", server.access.secret_url]
        restored = await asyncio.to_thread(CliRunner().invoke, main, command)
        assert restored.exit_code == 0 and f"has format {FORMAT}" in restored.stderr
        async with launch(file, url=server.access) as fleet:
            await goes_on(fleet, file.parent)


@pytest.mark.parametrize(
    ("subject", "named"),
    [
        (BUSY.control("trips-0", "ping"), "trips-0"),
        (BUSY.control("launchers", "roster"), "launcher"),
        (BUSY.changed("view", ">"), "client"),
    ],
)
async def test_it_refuses_and_changes_nothing_while_an_old_process_lives(file, old, subject, named):
    """The old process is simulated by a connection that listens where it would."""
    before = await read_view_as_0_1_does(old)
    async with Connection.opened(old, "survivor") as survivor:
        await survivor.subscribe(subject, lambda ask: survivor.publish(ask.reply, b"{}"))
        await survivor.round_trip(timeout=10)
        with pytest.raises(LaunchError, match=f"earlier covey: .*{named}.*Stop every launcher"):
            async with launch(file, url=old):
                pass
    assert await read_view_as_0_1_does(old) == before


DIES_AFTER_A_REQUEST = """
import asyncio, os, signal, sys
from covey.runtime.bus.access import Access
from covey.runtime.membership.joining import open_node, outsider_id
from covey.runtime.migration import migrate, migrator, steps, survivors

steps.AT_ONCE, survivors.GRACE_AFTER_OUTAGE, migrator._GONE = 8, 0, 0

async def once(access, left):
    async with open_node(access, "busy", outsider_id("launcher"), any_format=True) as node:
        def written(message):
            nonlocal left
            if not (left := left - 1):
                os.kill(os.getpid(), signal.SIGKILL)
        for subject in ("covey.busy.store.>", "$JS.API.STREAM.PURGE.*", "$JS.API.STREAM.DELETE.*"):
            await node.connection.subscribe(subject, written)
        await migrate(node, lambda line: None)

import covey.workflows.fleet.adoption
for life in range(1, 200):
    if not (child := os.fork()):
        asyncio.run(once(Access.from_environment(sys.argv[1]), 1 + life * life // 4))
        os._exit(0)
    if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
        print(life)
        sys.exit(status != 0)
"""


@pytest.mark.heavy
async def test_it_can_be_killed_again_and_again(file, old):
    """Each life is a real process, which is killed after a few more writes than the last."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DIES_AFTER_A_REQUEST, old.secret_url, stdout=asyncio.subprocess.PIPE
    )
    lives, _ = await process.communicate()
    assert process.returncode == 0 and int(lives) > 5
    async with connect(old), launch(file, url=old) as fleet:
        await goes_on(fleet, file.parent)


async def test_a_client_is_told_of_a_migration_that_was_cut_short(old, monkeypatch):
    async def fail(fleet, report):
        raise LaunchError("cut short")

    monkeypatch.setitem(steps.STEPS, 2, [steps.MigrationStep("fail", "failing", fail)])
    async with unmigrated(old) as node:
        with pytest.raises(LaunchError, match="cut short"):
            await migrate(node, print)
    with pytest.raises(ConfigError, match="has not finished"):
        async with connect(old):
            pass
    with pytest.raises(NewerFormat):
        await read_view_as_0_1_does(old)


async def test_a_damaged_thread_and_a_programs_own_values_hold_nothing_up_and_stay(old):
    said = []
    async with unmigrated(old) as node:
        await (await node.stores.open("threads", history=True)).put("kept", b"damaged")
        runs = await node.stores.open("runs")
        await runs.put("mine", b"precious")
        await migrate(node, said.append)
        assert [entry.value async for entry in runs.scan()] == [b"precious"]
    assert any("'kept' cannot be read" in line for line in said)
    async with connect(old) as fleet:
        failed, _ = await fleet.work.page("runs", state="failed")
        assert {thread.address.key for thread in failed} == {"failed", "kept"}


@pytest.mark.heavy
async def test_of_several_launchers_on_a_cluster_one_migrates_and_the_rest_wait(file):
    said = []
    async with scratch_cluster(sync=False) as cluster, contextlib.AsyncExitStack() as exits:
        async with Connection.opened(cluster.access, "loader") as connection:
            with archive._reading(HERE / "0.1.busy.backup.zip") as (zipped, manifest):
                await archive._upload(connection, zipped, manifest)
        nodes = [await exits.enter_async_context(unmigrated(cluster.access)) for _ in range(3)]
        await asyncio.gather(*(migrate(node, said.append) for node in nodes))
        assert sum(line.startswith("step ") for line in said) == len(steps.STEPS[2])
        assert {node.registry.stamp.format for node in nodes} == {FORMAT}
        async with connect(cluster.access) as client:
            await client.tasks.reissue()  # A backup has no tickets, whereas a real store does.
        async with launch(file, url=cluster.access) as fleet:
            await goes_on(fleet, file.parent)
            streams = await jetstream.api(fleet.connection, "STREAM.LIST")
            assert {stream["config"]["num_replicas"] for stream in streams["streams"]} == {3}
