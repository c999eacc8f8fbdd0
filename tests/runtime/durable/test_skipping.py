"""A test moves its fleet's clock forward."""

from datetime import timedelta

import pytest

from covey.protocol import ConfigError
from covey.runtime import Agent, connect

DAY = 86_400


async def test_a_skip_runs_the_tasks_that_fell_due_and_no_others(start_fleet, covey_server):
    agent, ran = Agent("a"), []

    @agent.handler
    async def note(text: str) -> str:
        ran.append(text)
        return text

    async with start_fleet(agent) as fleet:
        due = await fleet.submit("a", "note", "due", delay=2 * DAY)
        later = await fleet.submit("a", "note", "later", delay=4 * DAY)
        await fleet.skip(timedelta(days=3))
        assert await due.result(10) == "due"
        assert await (await fleet.submit("a", "note", "new")).result(10) == "new"
        assert ran == ["due", "new"]
        await fleet.skip(DAY)
        assert await later.result(10) == "later"
        with pytest.raises(ConfigError, match="0 or more"):
            await fleet.skip(-1)
        async with connect(covey_server, fleet=fleet.name) as other:
            with pytest.raises(ConfigError, match="Only a test"):
                await other.skip(1)


async def test_a_tenants_new_ticket_is_not_taken_for_an_abandoned_one(start_fleet):
    agent = Agent("desk")

    @agent.handler
    async def echo(number: int) -> int:
        return number

    async with start_fleet(agent) as fleet:
        await fleet.skip(timedelta(days=1))
        # A ticket is stored before its record, and a worker often reads it in between.
        for number in range(40):
            task = await fleet.submit(echo, number, tenant="acme")
            assert await task.result(timeout=10) == number
