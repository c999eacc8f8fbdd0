"""What an operator sees of served runs, and is told about mistakes."""

import asyncio
from datetime import datetime
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

import pytest

from covey.protocol import ConfigError
from covey.runtime.observability.inspection import inspect
from covey.workflows import Dag, InvalidAnswer, Runs, interrupt
from tests.support import eventually
from tests.workflows.graphs import chain


def approval():
    return chain(approve=lambda state: {"log": [interrupt("Pay?")]}).compile().as_agent("g")


async def test_inspection_shows_the_line_that_a_node_is_on(start_fleet):
    arrived = asyncio.Event()

    async def slow(state):
        arrived.set()
        await asyncio.sleep(60)

    async with start_fleet(chain(slow=slow).compile().as_agent("g")) as fleet:
        await Runs(fleet).start("g", {}, thread_id="t")
        await eventually(arrived.is_set)
        found = await inspect(fleet.view, fleet.command, "g-0")
        await Runs(fleet).cancel("t")
    assert "in slow: await asyncio.sleep(60)" in "".join(found.work[0].stack)


async def test_an_input_keeps_its_zone_whether_or_not_it_is_queued(start_fleet):
    class Meeting(TypedDict, total=False):
        at: datetime
        note: Any
        zone: str

    graph = chain(state=Meeting, a=lambda state: {"zone": str(state["at"].tzinfo)}).compile()
    at = datetime(2030, 1, 1, 9, tzinfo=ZoneInfo("Europe/Berlin"))
    async with start_fleet(graph.as_agent("g")) as fleet:
        runs = Runs(fleet)
        await fleet.tasks.pause("g")
        both = [await runs.start("g", {"at": at, "note": at}, thread_id="t") for _ in range(2)]
        await fleet.tasks.resume("g")
        for run in both:
            values = (await runs.wait(run)).values
            assert (values["zone"], values["note"]) == ("Europe/Berlin", at.isoformat())


async def test_a_dag_s_input_keeps_its_zone(start_fleet):
    def zone(at: datetime, note) -> list[str]:
        return [str(at.tzinfo), note]

    at = datetime(2030, 1, 1, 9, tzinfo=ZoneInfo("Europe/Berlin"))
    async with start_fleet(Dag().add_task("zone", zone).compile().as_agent("g")) as fleet:
        runs = Runs(fleet)
        await fleet.tasks.pause("g")
        both = [await runs.start("g", {"at": at, "note": at}, thread_id="t") for _ in range(2)]
        await fleet.tasks.resume("g")
        for run in both:
            outputs = (await runs.wait(run)).values["outputs"]
            assert outputs == {"zone": ["Europe/Berlin", at.isoformat()]}


async def test_a_misspelt_status_is_refused(start_fleet):
    async with start_fleet() as fleet:
        with pytest.raises(ConfigError, match="Did you mean 'cancelled'"):
            await Runs(fleet).threads(status="canceled")


async def test_of_two_queued_answers_the_first_wins_and_the_second_is_told(start_fleet):
    async with start_fleet(approval()) as fleet:
        runs = Runs(fleet)
        await runs.wait(await runs.start("g", {}, thread_id="t"))
        await fleet.tasks.pause("g")
        first = await runs.resume("t", "yes. Go on")
        with pytest.raises(InvalidAnswer, match=r'already answered with "yes\. Go on"'):
            await runs.resume("t", "no")
        await fleet.tasks.resume("g")
        assert (await runs.wait(first)).values["log"] == ["yes. Go on"]
        assert (await runs.summary("t")).status == "done"
