"""Each starting point passes its own test, and answers the commands that `init` suggests."""

import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from covey.cli.fleet import init
from covey.runtime.launcher.starting_points import STARTING_POINTS


def test_each_starting_point_passes_its_test(tmp_path):
    for kind in STARTING_POINTS:
        assert CliRunner().invoke(init, [str(tmp_path / kind), "--kind", kind]).exit_code == 0
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "4 passed" in done.stdout and not done.returncode, done.stdout + done.stderr


@pytest.mark.long
@pytest.mark.parametrize("kind", STARTING_POINTS)
async def test_the_suggested_commands_work(shell, kind):
    commands = shell.run("init", "--kind", kind).stdout.partition("shell:\n")[2].splitlines()
    assert commands
    await shell.start("up")
    for command in commands:
        done = shell.run(*shlex.split(command)[1:])
        assert done.returncode == 0, done.stderr
