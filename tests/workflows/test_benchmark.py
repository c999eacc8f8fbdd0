import json

import pytest
from click.testing import CliRunner

from covey.cli.main import main


@pytest.mark.long
def test_the_benchmark_reports_every_case():
    options = ["--rounds", "1", "--steps", "50", "--tasks", "200", "--json"]
    report = json.loads(CliRunner().invoke(main, ["bench", "workflows", *options]).output)
    assert len(report["comparisons"]) == 18
    assert all(case["covey"] > 0 < case["langgraph"] for case in report["comparisons"])
    assert 1 < report["growth"][0]["value"] < 5


@pytest.mark.long
def test_the_checkpointers_are_compared():
    options = ["--rounds", "1", "--threads", "2", "--steps", "2", "--appends", "80", "--json"]
    report = json.loads(CliRunner().invoke(main, ["bench", "checkpointers", *options]).output)
    ours, sqlite = report["savers"]
    assert 0.08 < ours["stored_mb"] < sqlite["stored_mb"]
