"""Each starting point passes its own test."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from covey.cli.fleet import init
from covey.runtime.launcher.starting_points import STARTING_POINTS


@pytest.mark.heavy
def test_each_starting_point_passes_its_test(tmp_path):
    for kind in STARTING_POINTS:
        assert CliRunner().invoke(init, [str(tmp_path / kind), "--kind", kind]).exit_code == 0
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "4 passed" in done.stdout and not done.returncode, done.stdout + done.stderr
