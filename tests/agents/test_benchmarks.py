import json

import pytest
from click.testing import CliRunner

from covey.cli.main import main


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "column"),
    [("supervisor --rounds 1", "p90_ms"), ("conversation --turns 61", "ratio")],
)
def test_a_benchmark_times_each_of_its_cases(command, column):
    timings = json.loads(CliRunner().invoke(main, f"bench {command} --json").stdout)["timings"]
    assert len(timings) == 4 and all(timing[column] > 0 for timing in timings)
