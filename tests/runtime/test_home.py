"""A fleet's folder: whose it is, and what happens when its disk runs short."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from covey.protocol import LaunchError
from covey.runtime import Access, FleetConfig, RoleConfig, connect, launch
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.client.home import FleetAddress, Home
from covey.runtime.launcher.server import private_server
from covey.runtime.observing.doctor import examine
from tests.cli.test_fleet import COVEY, Shell

MIB = 1 << 20
ADDRESS = FleetAddress(Access(url="nats://127.0.0.1:1", token="secret"), "docs")
FLEET = 'metrics = false\n[agents.w]\nrun = "covey.runtime:relay"\n'


def leave_free(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))


def on_own_disk(folder, options, script):
    """Run a shell script, in which $0 is covey, with a private tmpfs as the fleet's `.covey/`."""

    def run(script):
        mount = f"mount -t tmpfs -o {options} tmpfs .covey || exit"
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", f"{mount}; {script}", COVEY]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    (folder / ".covey").mkdir()
    (folder / "fleet.toml").write_text(FLEET)
    if not shutil.which("unshare") or run("true").returncode:
        pytest.skip("This system does not let a user mount a private tmpfs.")
    return run(script)


@pytest.mark.parametrize("mark", ["fleet.toml", ".covey"])
def test_the_search_for_a_fleet_stops_at_a_folder_that_has_its_own(tmp_path, mark):
    (deep := tmp_path / "inner/deep").mkdir(parents=True)
    with (home := Home(tmp_path)).held(), home.announced(ADDRESS):
        assert Home.running(deep).fleet == "docs"
        (deep.parent / mark).touch()
        assert Home.running(deep) is Home.running(deep.parent) is None


async def test_a_backup_in_an_inner_fleets_folder_does_not_save_the_outer_fleet(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    for folder in (tmp_path, inner):
        (folder / "fleet.toml").write_text(FLEET)
    async with launch(tmp_path):
        done = Shell(inner).run("backup", "saved.zip")
    assert done.returncode == 1 and str(inner) in done.stderr
    assert not (inner / "saved.zip").exists()


async def test_a_copy_gets_an_address_of_its_own_and_a_moved_folder_keeps_its(tmp_path):
    async def address_of(folder):
        async with launch(FleetConfig(metrics=False), folder=folder):
            return Home.running(folder).access

    (original := tmp_path / "original").mkdir()
    first = await address_of(original)
    shutil.copytree(original, tmp_path / "copy")
    moved = original.rename(tmp_path / "moved")
    (tmp_path / "copy").rename(original)
    assert (await address_of(original)).token != first.token
    assert (await address_of(moved)).token == first.token


@pytest.mark.parametrize("name", ['Zoë\'s "新" $HOME #1 a\\b', "a\x07\nb", os.fsdecode(b"caf\xe9")])
async def test_the_server_keeps_its_data_in_a_folder_of_any_name(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    async with private_server(folder):
        assert (folder / ".covey/jetstream").is_dir()
    assert list(tmp_path.iterdir()) == [folder]


async def test_an_agent_joins_its_own_fleet_from_a_folder_whose_name_is_not_utf8(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / "joiner.py").write_text(
        "from covey.runtime import Agent, connect\n"
        "w = Agent('w')\n"
        "@w.handler\n"
        "async def joined():\n"
        "    async with connect() as fleet:\n"
        "        return fleet.url\n"
    )
    config = FleetConfig(agents={"w": RoleConfig(run="joiner:w")}, metrics=False)
    async with launch(config, folder=folder) as fleet:
        assert await fleet.call("w", "joined") == fleet.url


@pytest.mark.parametrize("max_bytes", [-1, 64 * MIB])
async def test_a_server_restarts_with_less_free_than_it_stored_or_reserved(
    tmp_path, monkeypatch, max_bytes
):
    async def store(count):
        async with (
            private_server(tmp_path, sync=False) as server,
            Connection.opened(server.access, "test") as bus,
        ):
            await jetstream.ensure_stream(bus, "s", subjects=["s"], max_bytes=max_bytes)
            return [await jetstream.persist(bus, "s", bytes(MIB // 2)) for _ in range(count)]

    await store(24)
    leave_free(monkeypatch, 2 * MIB)
    assert (await store(1))[0]["seq"] == 25


async def test_doctor_warns_of_a_filling_disk_and_fails_on_a_full_one(tmp_path, monkeypatch):
    async def verdict(url=None):
        return {f.check: f.verdict for f in await examine(url, None)}.get("disk")

    monkeypatch.chdir(tmp_path)
    async with launch(FleetConfig(metrics=False), folder=tmp_path), connect():
        for free, expected in [(500 * MIB, "ok"), (50 * MIB, "warning"), (4096, "failure")]:
            leave_free(monkeypatch, free)
            assert await verdict() == expected
    assert await verdict() == "failure"
    with pytest.raises(LaunchError, match=r"the disk is full.*Free some space"):
        await launch(FleetConfig(), folder=tmp_path).__aenter__()
    assert Home(tmp_path).last_address()


@pytest.mark.parametrize(
    ("options", "spoil", "cause"),
    [
        ("size=2m", "cat /dev/zero > .covey/filler", "No space left on device"),
        ("nr_inodes=2", "true", "No space left on device"),
        ("ro", "true", "Read-only file system"),
    ],
)
def test_up_and_doctor_name_the_cause_on_a_real_disk(tmp_path, options, spoil, cause):
    done = on_own_disk(tmp_path, options, f'{spoil}; "$0" up; echo "up $?"; "$0" doctor')
    assert f".covey: {cause}" in done.stderr and "Traceback" not in done.stderr
    assert done.stdout.startswith("up 1") and cause in done.stdout and done.returncode == 1


def test_a_running_fleet_stores_again_once_its_full_disk_has_room(tmp_path):
    (tmp_path / "fill.py").write_text("""
import asyncio, os
from covey.runtime import FleetConfig, launch
from covey.runtime.bus import jetstream

def say(source, line):
    if "Free some space" in line:
        os.unlink(".covey/filler")

async def main():
    async with launch(FleetConfig(metrics=False), say=say) as fleet:
        bus = fleet.connection
        await jetstream.ensure_stream(bus, "s", subjects=["s"])
        await jetstream.persist(bus, "s", b"before")
        os.system("cat /dev/zero > .covey/filler")
        await jetstream.persist(bus, "s", bytes(20_000), {"Nats-Msg-Id": "after"})
        stored = jetstream.read(bus, "s", "s", after=0)
        print([len(message.data) async for _, _, message in stored])

asyncio.run(main())
""")
    done = on_own_disk(tmp_path, "size=64m", f"'{sys.executable}' fill.py")
    assert done.stdout == "[6, 20000]\n", done.stderr
