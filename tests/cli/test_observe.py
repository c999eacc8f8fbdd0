"""top, tail, inspect, events and doctor, as real processes, on one fleet."""

import asyncio
import json
import os
import signal
import subprocess

import click
import pytest

from covey.cli.common import Duration
from tests.cli.test_fleet import COVEY, shell  # noqa: F401
from tests.probe import Work
from tests.support import eventually, member


@pytest.mark.heavy
async def test_an_operator_sees_what_is_stuck_and_what_happened(shell, journal):  # noqa: F811
    async def run(*arguments):
        done = await asyncio.to_thread(shell.run, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    launcher = await shell.start("up", "probes.toml")
    async with shell.connect() as fleet:
        call = asyncio.create_task(fleet.call("probe-1", "work", Work(journal.path, seconds=600)))
        await journal.wait("start")
        os.kill(member(fleet, "probe-1").pid, signal.SIGKILL)
        id = (await journal.wait("start", 2))[0]["key"]
        await fleet.tasks.pause("probe")
        await fleet.submit("probe", "echo")
        fleet.emit("note", text="\x1b[2J[red]\nforged")

        command = [COVEY, "tail", "--role", "probe-1", "-n", "1"]
        tail = subprocess.Popen(command, cwd=shell.folder, stdout=subprocess.PIPE, text=True)
        shell.started.append(tail)
        top, inspected, events, doctor = await asyncio.gather(
            run("top"),
            run("inspect", "probe-1"),
            run("events", "--since", "2h"),
            run("doctor", "--json"),
        )
        await eventually(lambda: tail.poll() == 0)  # it saw the caller ask after its call
        call.cancel()
        assert "probe is a role. Name a member (probe-0" in shell.run("inspect", "probe").stderr

    rows = {line.split()[0]: line.split()[1:] for line in top.splitlines() if line.strip()}
    assert top.startswith("default: star, 2 of 2 ready, hub probe-0")
    assert (rows["probe-1"][:2], rows["probe.echo"][:2]) == (["ready", "1/64"], ["paused", "1"])
    assert f"work {id}: running for" in inspected and "attempt 2" in inspected
    assert "in wait: await asyncio.sleep(self.seconds)" in inspected
    for text in (top, events):
        assert "probe-1 died: it was killed by signal 9" in text
        assert "\x1b" not in text and "[red]" in text and "\nforged" not in text
    assert "request poll" in tail.stdout.read()
    assert {(f["check"], f["verdict"]) for f in json.loads(doctor)} >= {
        ("sync", "ok"),
        ("credentials", "ok"),
    }
    assert "metrics at http://127.0.0.1:" in launcher.output()


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("2h", 7200), (" 1H 30min", 5400), ("1.5 days", 129_600)]
)
def test_a_duration_is_read_as_people_write_it(text, seconds):
    assert Duration().convert(text, None, None) == seconds


@pytest.mark.parametrize("text", ["", "-2h", "2ms", "h", "2 months"])
def test_anything_else_is_not_a_duration(text):
    with pytest.raises(click.BadParameter, match="Write 90s"):
        Duration().convert(text, None, None)
