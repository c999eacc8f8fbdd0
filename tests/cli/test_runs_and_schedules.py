"""`covey runs` and `covey schedules`, against agents in the test's own process."""

import json
from typing import TypedDict

import pytest
from click.testing import CliRunner

from covey.cli.main import main
from covey.runtime import Agent
from covey.workflows import START, RunHandle, Runs, StateGraph, wait_for


class Order(TypedDict, total=False):
    name: str
    paid: int


@pytest.fixture
def began():
    return []


@pytest.fixture
def fleet(start_fleet, began):
    reports = Agent("reports")

    @reports.handler
    async def build(region: str) -> str:
        return f"the report for {region}"

    async def take(state):
        began.append(state["name"])
        return {"paid": wait_for("paid")} if state["name"] == "unpaid" else {}

    orders = StateGraph(Order).add_node("take", take).add_edge(START, "take").compile()
    with start_fleet(orders.as_agent("orders"), reports, concurrency=1) as fleet:
        yield fleet


@pytest.fixture
def covey(fleet):
    def covey(line, status=0):
        environment = {"COVEY_URL": fleet.url, "COVEY_FLEET": fleet.name}
        result = CliRunner().invoke(main, line, env=environment, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return covey


def start(covey, name, options=""):
    order = json.dumps({"name": name})
    line = f"runs start orders '{order}' --thread {name} --json --no-wait {options}"
    return RunHandle(name, json.loads(covey(line))["run_id"])


def test_runs_start_by_priority_and_tenant(covey, fleet, began):
    covey("pause orders")
    started = [start(covey, f"big{n}", "--tenant big") for n in range(3)]
    started += [start(covey, "small", "--tenant small"), start(covey, "urgent", "--priority 1")]
    covey("resume orders")
    for run in started:
        Runs(fleet).wait(run)
    assert began[0] == "urgent" and "small" in began[1:3]
    assert "priority" in covey("runs start orders {} --priority 1001", status=1)


def test_a_signal_is_sent_once_for_each_key(covey, fleet):
    run = start(covey, "unpaid")
    sent = [covey(f"runs signal unpaid paid {n} --idempotency-key k --json") for n in (5, 6)]
    assert [json.loads(each)["sent"] for each in sent] == [True, False]
    assert Runs(fleet).wait(run).values["paid"] == 5
    assert "no thread" in covey("runs signal nobody paid", status=1)


def test_a_waiting_run_shows_what_it_waits_for(covey, fleet):
    start(covey, "unpaid")
    fleet.skip(0)
    assert "waits   take: signal paid\n" in covey("runs show unpaid")


def test_top_shows_waiting_runs_tenants_and_schedules(covey, fleet):
    start(covey, "unpaid")
    fleet.skip(0)
    covey("pause reports")
    for tenant in ("big", "big", "small"):
        fleet.submit("reports", "build", "eu", tenant=tenant)
    fleet.schedules.set("daily", "reports.build", "eu", every="1d")
    rows = {line.split()[0]: line.split() for line in covey("top").splitlines() if line.strip()}
    (orders,) = (name for name in rows if name.startswith("orders."))
    runs, tasks = (
        dict(zip(rows["QUEUE"], rows[name], strict=True)) for name in (orders, "reports.build")
    )
    assert (runs["WAITING"], tasks["QUEUED"], tasks["TENANTS"]) == ("1", "3", "2")
    assert rows["daily"][1] == "reports.build"


def test_schedules_are_listed_paused_triggered_and_deleted(covey, fleet):
    assert "There is no schedule" in covey("schedules")
    fleet.schedules.set("daily", "reports.build", "eu", every="1d")
    covey("schedules pause daily")
    assert "paused" in covey("schedules").splitlines()[1]
    assert fleet.task(covey("schedules trigger daily").strip()).result() == "the report for eu"
    assert "next ticks" in covey("schedules resume daily")
    (listed,) = json.loads(covey("schedules --json"))
    assert (listed["call"], listed["paused"]) == ("reports.build", False)
    assert "daily" in covey("schedules pause daly", status=1)
    covey("schedules delete daily")
    assert json.loads(covey("schedules list --json")) == []
