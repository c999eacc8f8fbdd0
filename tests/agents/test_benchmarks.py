import json

import pytest
from click.testing import CliRunner

from covey.cli.main import main


@pytest.mark.parametrize(
    "command",
    [
        "planner --tools 100 --rounds 3",
        pytest.param("supervisor --rounds 1", marks=pytest.mark.long),
    ],
)
def test_a_benchmark_times_each_of_its_cases(command):
    done = CliRunner().invoke(main, ["bench", *command.split(), "--json"])
    timings = json.loads(done.stdout)["timings"]
    assert len(timings) > 3 and all(timing["p90_ms"] > 0 for timing in timings)
