import json
import socket

import pytest
from click.testing import CliRunner

from covey.cli.main import main


def test_restate_is_not_started_where_there_is_more_than_loopback(tmp_path, monkeypatch):
    stand_in = tmp_path / "restate-server"
    stand_in.write_text('#!/bin/sh\ntouch "$0.started"\n')
    stand_in.chmod(0o700)
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    result = CliRunner().invoke(main, ["bench", "durable", "speed", "--restate", str(stand_in)])
    assert result.exit_code == 1 and "nothing but loopback, and this one has eth0" in result.output
    assert list(tmp_path.iterdir()) == [stand_in]


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_benchmark_reports_every_part():
    sizes = "--rounds 1 --seconds 0.1 --running 50 --waiters 50 --paused 200 --idle 0.5 --json"
    sizes += " --actors 200 --timers 100"
    result = CliRunner().invoke(main, ["bench", "durable", *sizes.split()], catch_exceptions=False)
    report = json.loads(result.output)
    assert [case["in_flight"] for case in report["speed"] if case["covey"]] == [256, 64, 1, 128, 1]
    assert all(case["ratio"] > 0 for case in report["cluster"])
    parts = ("adoption", "waiters", "paused", "failover", "timers", "actors")
    assert [len(report[part]) for part in parts] == [1, 2, 7, 1, 3, 2]


@pytest.mark.long
def test_tasks_are_timed_in_every_part():
    options = "bench tasks --rounds 1 --seconds 0.05 --tasks 1000 --json"
    report = json.loads(CliRunner().invoke(main, options, catch_exceptions=False).stdout)
    parts = ("backlog", "delayed", "tenants", "failover")
    assert [len(report[part]) for part in parts] == [2, 2, 2, 2]
    assert all(row["vs_submit"] > 0 for row in report["throughput"])
