"""The service as real processes, with the days skipped."""

import time
from datetime import timedelta
from pathlib import Path

import pytest

from covey.workflows import Runs


@pytest.fixture
def fleet(start_fleet):
    with start_fleet(Path(__file__).with_name("fleet.toml")) as fleet:
        yield fleet


def wait_for_tasks(fleet, method, count, state="done"):
    """The desk's tasks of one method in the order that they finished, once there are enough."""
    deadline = time.monotonic() + 30
    while len(done := list(fleet.tasks.list(role="desk", method=method, state=state))) < count:
        assert time.monotonic() < deadline, done
        time.sleep(0.05)
    return sorted(done, key=lambda task: task.finished or 0)


def results(fleet, method, count):
    return [fleet.task(task.id).result() for task in wait_for_tasks(fleet, method, count)]


def test_paying_customers_go_first_and_the_silent_are_reminded(fleet):
    fleet.tasks.pause("desk")
    fleet.call("customers", "subscribe", key="acme")
    for customer in ("globex", "acme"):
        fleet.call("customers", "write", "It is broken.", key=customer)
    wait_for_tasks(fleet, "answer", 2, "queued")
    fleet.tasks.resume("desk")
    assert [task.tenant for task in wait_for_tasks(fleet, "answer", 2)] == ["acme", "globex"]
    wait_for_tasks(fleet, "mail", 2)

    fleet.skip(timedelta(days=2))
    assert sorted(results(fleet, "report", 1)[-1]) == ["acme", "globex"]
    fleet.call("customers", "write", "It is still broken.", key="acme")
    wait_for_tasks(fleet, "mail", 3)
    fleet.skip(timedelta(days=2))
    assert results(fleet, "mail", 4)[3:] == [{"customer": "globex", "text": "Did that solve it?"}]


def test_a_refund_needs_an_approval_in_time_and_then_the_webhook(fleet):
    runs = Runs(fleet)
    for order in ("1", "2"):
        fleet.call("customers", "ask_for_refund", order, key="acme")
    fleet.skip(timedelta(days=1))
    approved = runs.resume("refund-1", True)
    fleet.skip(timedelta(days=1))
    assert [each["text"] for each in results(fleet, "mail", 1)] == ["Your refund was not approved."]

    runs.signal("refund-1", "paid", "tx-9", idempotency_key="event-1")
    assert runs.wait(approved).status == "done"
    assert results(fleet, "mail", 2)[1]["text"] == "Your refund is paid, as tx-9."
