"""`covey submit`, `covey tasks` and `covey pause`, against agents in the test's own process."""

import csv
import json
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from covey.cli.main import main
from covey.runtime import Agent


@dataclass
class Sum:
    name: str
    total: int
    parts: int = 1


@pytest.fixture
def runs():
    return []


@pytest.fixture
def covey(start_fleet, runs, tmp_path, monkeypatch):
    clerk = Agent("clerk")

    @clerk.handler
    async def split(bill: Sum):
        runs.append(bill.name)
        return f"{bill.name}:{bill.total // bill.parts}"

    monkeypatch.chdir(tmp_path)
    with start_fleet(clerk, Agent("idle"), replicas={"idle": 0}) as fleet:

        def covey(line, status=0):
            environment = {"COVEY_URL": fleet.url, "COVEY_FLEET": fleet.name}
            result = CliRunner().invoke(main, line, env=environment, catch_exceptions=False)
            assert result.exit_code == status, result.output
            return result.output

        yield covey


def test_a_file_is_run_once_however_often_and_however_it_is_saved(covey, runs, tmp_path):
    (tmp_path / "a.csv").write_text("name,total,parts\n007,10,2\n=b,9,\n")
    (tmp_path / "b.csv").write_bytes(
        b"\xef\xbb\xbfBills\r\n\r\nName;Total;Parts\r\n007;10;2\r\n=b;9;\r\n"
    )
    covey("submit clerk split --from a.csv")
    covey("submit clerk split --from b.csv --results out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["line"], row["result"]) for row in csv.DictReader(file)]
    assert rows == [("4", "007:5"), ("5", "'=b:9")] and runs == ["007", "=b"]


def test_a_column_is_judged_whole_and_added_rows_change_no_earlier_one(covey, runs, tmp_path):
    (file := tmp_path / "in.csv").write_text("Report;Bills\nname;total\n01/02/2026;1.250\n")
    assert "two ways" in covey("submit clerk split --from in.csv", 1) and not runs
    covey("submit clerk split --from in.csv --decimal comma --results out.csv")
    assert (written := (tmp_path / "out.csv").read_bytes()).count(b"\xef\xbb\xbf") == 1
    assert written.startswith(b"\xef\xbb\xbf") and b"01/02/2026:1250" in written
    for added in ("", "14.03.2026,2\n"):
        file.write_text(f"name,total\n01.02.2026,1\n{added}")
        covey("submit clerk split --from in.csv --id-column name --wait")
    assert runs == ["01/02/2026", "01.02.2026", "14.03.2026"]


def test_failures_are_reported_shown_and_retried(covey, runs, tmp_path):
    bills = [{"name": "good", "total": 4}, {"name": "bad", "total": 4, "parts": 0}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, bills)))
    said = covey("submit clerk split --from in.jsonl --id-column name --retries 0 --results o", 1)
    good, bad = map(json.loads, (tmp_path / "o").read_text().splitlines())
    assert "1 gave no result" in said and good["result"] == "good:4" and "Zero" in bad["error"]
    assert "bill.total // bill.parts" in covey("tasks show bad")
    assert json.loads(covey("tasks show good --json"))["result"] == "good:4"
    assert covey("tasks retry --error zerodiv --newer-than 1h --dry-run") == "1 would be retried\n"
    covey("pause clerk")
    assert covey("tasks retry bad") == "1 retried\n" and "paused" in covey("tasks list")
    assert covey("tasks cancel --role clerk") == "1 cancelled\n"
    covey("resume clerk")
    assert runs == ["good", "bad"]


def test_a_queue_with_no_live_worker_is_shown(covey):
    id = covey("submit idle anything 1 --delay 0s").strip()
    listing = covey("tasks list --state queued")
    assert "no live worker" in listing and id in listing
    now = json.loads(covey("tasks configure --keep 2d --max-bytes 5MB --budget threads=1GB --json"))
    assert (now["keep"], now["max_bytes"]) == (172_800, 5_000_000)
    assert now["budgets"]["threads"] == {"used": 0, "budget": 10**9}
    assert "1,000,000,000" in covey("tasks configure")


def test_mistakes_store_and_change_nothing(covey, runs, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"name": "a", "total": 1}\n{oops\n')
    (tmp_path / "in.csv").write_text("name,total\na,1\n")
    assert "line 2" in covey("submit clerk split --from in.jsonl", 1)
    assert "input file" in covey("submit clerk split --from in.csv --results in.csv", 2)
    assert "elsewhere" in covey("submit clerk split --from in.csv --results no/out.csv", 1)
    (tmp_path / "unfit.csv").write_text("name,total\n" + "a,1\n" * 5000 + "b,lots\n")
    assert "line 5002" in (said := covey("submit clerk split --from unfit.csv", 1))
    assert "total" in said and "name" in covey("submit clerk split {}", 1)
    (tmp_path / "twice.csv").write_text("name,total\na,1\nb,2\na,3\n")
    assert "line 4" in covey("submit clerk split --from twice.csv --id-column name", 1)
    for nothing in ("", "--prefix=", "--error=", "--tenant="):
        assert "--all" in covey(f"tasks cancel {nothing}", 2)
    assert json.loads(covey("tasks list --json"))["tasks"] == []


def test_a_tenants_tasks_are_paged_and_rescheduled(covey):
    submit = "submit idle anything 1 --delay 1h --tenant acme --priority 2 --json --id"
    made = [json.loads(covey(f"{submit} {id}"))["created"] for id in ["a1", "a2", "a3", "b1", "a1"]]
    assert made == [True, True, True, True, False]
    first = json.loads(covey("tasks list --prefix a --limit 2 --json"))
    rest = json.loads(covey(f"tasks list --prefix a --limit 1 --json --cursor {first['cursor']}"))
    assert [task["id"] for task in first["tasks"] + rest["tasks"]] == ["a1", "a2", "a3"]
    assert (first["more"], rest["more"]) == (True, False)
    assert covey("tasks reschedule --tenant acme --prefix a --delay 0s") == "3 rescheduled\n"
    shown = json.loads(covey("tasks show a2 --json"))
    assert (shown["state"], shown["priority"], shown["tenant"]) == ("queued", 2, "acme")
