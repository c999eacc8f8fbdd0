import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.scenario import simulate

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("seed", range(8))
def test_every_guarantee_holds(seed):
    outcome = simulate(seed)
    assert not outcome.violations, f"Replay it with `python -m tests.simulation --replay {seed}`."


@pytest.mark.heavy
def test_a_seed_gives_the_same_trace_twice_and_in_another_process():
    first, other, again = simulate(4), simulate(7), simulate(4)
    assert first.trace == again.trace
    assert first.digest != other.digest
    assert first.seen["repeated"], "The faults of this seed no longer interrupt any work."
    replay = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--replay", "4"],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )
    assert f"\ndigest {first.digest}\n" in replay.stdout, replay.stderr
