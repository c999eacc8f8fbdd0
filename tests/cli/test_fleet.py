"""The `covey` command, as real processes."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from covey.runtime import connect
from covey.runtime.client.home import Home
from covey.runtime.launcher.starting_points import STARTING_POINTS
from tests.probe import Work
from tests.support import eventually, is_running, member

COVEY = str(Path(sys.executable).with_name("covey"))
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}


class Shell:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def run(self, *arguments):
        command = [COVEY, *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    async def start(self, *arguments, stdin=None):
        """A command that stays in the foreground, once it says that it is ready."""
        log = self.folder / f"{len(self.started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [COVEY, *arguments], cwd=self.folder, stdin=stdin, stderr=output, env=ENVIRONMENT
            )
        self.started.append(process)
        process.output = log.read_text
        await eventually(lambda: "ready:" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def connect(self):
        return connect(Home.running(self.folder).access)


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "probes.toml").write_text(
        'topology = "star"\n[agents.probe]\nrun = "tests.probe:probe"\nreplicas = 2'
    )
    yield (shell := Shell(tmp_path))
    for process in shell.started:
        process.kill()
        process.wait()


async def test_a_starved_launcher_gets_no_stalled_agent_blamed_and_hides_no_frozen_one(
    shell, journal
):
    launcher = await shell.start("up", "probes.toml", "--topology", "mesh")
    async with shell.connect() as fleet:
        launcher.send_signal(signal.SIGSTOP)
        await fleet.call("probe-0", "hold_gil_idle", Work(journal.path, 3), timeout=30)
        assert [event async for event in fleet.events() if event.kind == "dead"] == []
        os.kill(member(fleet, "probe-1").pid, signal.SIGSTOP)
        await eventually(lambda: member(fleet, "probe-1").state == "dead")


@pytest.mark.heavy
async def test_the_starter_runs_and_can_be_looked_at_and_called(shell):
    first_call = shell.run("init").stdout.splitlines()[-1]
    assert "would be overwritten" in shell.run("init").stderr
    assert "covey up" in shell.run("ps").stderr
    await shell.start("up", "--topology", "star")
    assert json.loads(shell.run(*shlex.split(first_call)[1:]).stdout)["be"] == 2
    listed = json.loads(shell.run("ps", "--json").stdout)
    assert [(m["id"], m["state"]) for m in listed] == [("reader-0", "ready"), ("reader-1", "ready")]
    assert json.loads(shell.run("topology", "--json").stdout)["edges"] == [["reader-0", "reader-1"]]
    assert "n0 --- n1" in shell.run("topology", "--mermaid").stdout
    wrong = shell.run("call", "reader", "count", "hello")
    assert wrong.returncode and "Text needs quotes" in wrong.stderr


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_drains_even_work_that_has_yet_to_call_another_agent(shell, journal, signum):
    up = await shell.start("up", "probes.toml")
    family = psutil.Process(up.pid).children(recursive=True)
    async with shell.connect() as fleet:
        await fleet.call("probe-1", "say", "hello")
        order = ["probe-1", Work(journal.path, 0.7)]
        call = asyncio.ensure_future(fleet.call("probe-0", "work_through", order, timeout=30))
        await journal.wait("outer")
        up.send_signal(signum)
        assert await call == {"member": "probe-1", "attempt": 1}
    await eventually(lambda: up.poll() is not None)
    assert up.returncode == 0 and not any(is_running(process.pid) for process in family)
    assert "probe-1 | hello" in up.output()


async def test_nothing_outlives_a_killed_launcher_and_the_next_reuses_its_ids(shell):
    up = await shell.start("up", "probes.toml")
    async with shell.connect() as fleet:
        await fleet.call("probe-0", "spawn")
        os.kill(member(fleet, "probe-1").pid, signal.SIGSTOP)
        family = psutil.Process(up.pid).children(recursive=True)
        assert len(family) == 9  # two agents, their template, the server, four guards, a grandchild
        up.kill()
        await eventually(lambda: not any(is_running(process.pid) for process in family))
        await shell.start("up", "probes.toml")
        assert await fleet.call("probe-1", "who") == "probe-1"
        assert [m.id for m in fleet.members()] == ["probe-0", "probe-1"]


async def test_joiners_take_the_topology_and_their_work_moves_when_their_launcher_dies(
    shell, journal
):
    await shell.start("up", "probes.toml")
    joiner = await shell.start("run", "tests.probe:probe", "--replicas", "4")
    assert "(star)" in joiner.output()
    async with shell.connect() as fleet:
        calls = asyncio.gather(
            *(fleet.call("probe", "work", Work(journal.path, 1)) for _ in range(6))
        )
        assert len({entry["member"] for entry in await journal.wait("start", 6)}) == 6
        joiner.kill()
        await eventually(lambda: len(fleet.view.dead) == 4)
        assert len(await calls) == 6


@pytest.mark.heavy
def test_the_demo_analyses_a_folder_through_a_kill_and_a_freeze(shell):
    for number in range(60):
        (shell.folder / f"{number}.txt").write_text(
            f"common words and {'topic' + 'x' * (number % 30)} " * 9
        )
    (shell.folder / "picture.png").write_bytes(b"\x89PNG\0")
    done = shell.run("demo", ".", "--topology", "hierarchical", "--json")
    documents = json.loads(done.stdout)["documents"]
    assert documents["2.txt"][0] == "topicxx" and "picture.png" not in documents
    for news in ("reader-0 is dead", "reader-1 is dead: its heartbeats stopped", "is the same"):
        assert news in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("kind", STARTING_POINTS)
async def test_the_commands_that_init_suggests_work(shell, kind):
    commands = shell.run("init", "--kind", kind).stdout.partition("shell:\n")[2].splitlines()
    assert commands
    await shell.start("up")
    for command in commands:
        done = shell.run(*shlex.split(command)[1:])
        assert done.returncode == 0, done.stderr
