"""The tutorial's steps run as they are written, and print what it says that they print."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.test_docs import BLOCK, ROOT

COMMAND = re.compile(r"^\$ (.*)\n((?:[^$].*\n)*)", re.MULTILINE)
# These only read, so they are repeated until the fleet has reached the state that is shown.
QUERIES = ("covey ps", "covey tasks show", "covey events")


def shows(output, expected):
    """Whether each expected line is in the output. Spacing is ignored, and `...` is any text."""
    lines = ["".join(line.split()) for line in output.splitlines()]
    for wanted in expected.splitlines():
        pattern = ".*".join(map(re.escape, "".join(wanted.split()).split("...")))
        if not any(re.fullmatch(pattern, line) for line in lines):
            return False
    return True


def wait_for(read, expected):
    give_up = time.monotonic() + 45
    while not shows(output := read(), expected):
        assert time.monotonic() < give_up, f"Expected:\n{expected}\nFound:\n{output}"
        time.sleep(0.05)


class Terminals:
    """The reader's two terminals: one runs `covey up`, and the other runs everything else."""

    def __init__(self, folder):
        self.folder, self.launcher = folder, None

    def follow(self, command, expected):
        if command == "covey up":
            self.interrupt()
            log = self.folder / "up.log"
            with log.open("w") as file:
                self.launcher = subprocess.Popen(
                    command.split(), cwd=self.folder, stdout=file, stderr=file
                )
            wait_for(log.read_text, expected)
        elif command.startswith(QUERIES):
            wait_for(lambda: self.run(command), expected)
        else:
            output = self.run(re.sub("PID", lambda _: self.busy_pid(), command))
            assert shows(output, expected), output

    def run(self, command):
        return subprocess.check_output(command, shell=True, cwd=self.folder, text=True)

    def busy_pid(self):
        member = re.search(r"running on (\S+)", self.run("covey tasks show book"))[1]
        heading, *rows = map(str.split, self.run("covey ps").splitlines())
        return next(row[heading.index("PID")] for row in rows if row[0] == member)

    def interrupt(self):
        if self.launcher:
            self.launcher.send_signal(signal.SIGINT)
            assert self.launcher.wait(45) == 0


@pytest.mark.heavy
def test_the_tutorial_leads_to_a_fleet_that_survives_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("COVEY_URL", "COVEY_FLEET"):
        monkeypatch.delenv(name, raising=False)
    terminals, followed = Terminals(tmp_path), []
    try:
        for _, title, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
            if title:
                (tmp_path / title).write_text(text)
            for command, expected in COMMAND.findall(text):
                terminals.follow(command, expected)
                followed.append(command)
        assert "kill -9 PID" in followed
        terminals.interrupt()
    finally:
        if terminals.launcher:
            terminals.launcher.kill()
            terminals.launcher.wait()
