"""The counts beside the console's lists."""

import asyncio
from dataclasses import dataclass

import pytest

from covey.protocol import RemoteError
from covey.runtime import Agent, Context
from covey.runtime.durable.keyed import Address
from covey.workflows.fleet.saver import KIND
from tests.gateway import desk
from tests.gateway.visitors import bearer, refusal, visiting
from tests.support import eventually


async def counted(http, url):
    return (await http.get(url, headers=bearer("operator"))).raise_for_status().json()


async def test_tasks_are_counted_in_every_state_until_they_expire(fleet, http):
    async def counts(query=""):
        return {k: n for k, n in (await counted(http, f"/v1/task-counts{query}")).items() if n}

    assert await counts() == {}
    for number in (40, 45):  # The second batch adds to a page that has been counted.
        batch = await fleet.submit_many("desk", "echo", range(number), prefix="n")
        assert len([result async for result in batch.results()]) == number
        assert await counts() == {"done": number}
    await fleet.submit("desk", "echo", delay=9**7)
    for id in ("dead", "discarded"):
        with pytest.raises(RemoteError):
            await (await fleet.submit("desk", "fail", "no", id=id, retries=0)).result()
    await fleet.tasks.cancel(ids=["discarded"], state="failed")
    assert await counts("?role=desk") == {"delayed": 1, "done": 45, "failed": 1, "cancelled": 1}
    assert await counts("?role=orders") == {}
    assert refusal(await http.get("/v1/task-counts"))[0] == 403
    await fleet.skip(8 * 86_400)
    assert await counts() == {"delayed": 1}


async def test_threads_that_another_process_has_just_moved_are_counted_once(start_fleet):
    threads = [Address(KIND, f"t-{number}", "") for number in range(300)]
    async with start_fleet(desk.desk) as fleet, start_fleet(Agent("b"), name=fleet.name) as other:
        await asyncio.gather(*(other.work.note(at, "failed") for at in threads))
        await asyncio.gather(*(other.work.note(at, "done") for at in threads[:50]))
        assert await other.work.tally(KIND, "failed") == 250  # Its erasures are now stored.
        async with visiting(fleet) as http:
            counts = await counted(http, "/v1/thread-counts")
        assert (counts["failed"], counts["done"]) == (250, 50)


@dataclass
class Seen:
    times: int = 0


async def test_actors_are_counted_in_use_and_at_rest_without_reading_those_at_rest(
    start_fleet, monkeypatch
):
    agent = Agent("seen", actor=Seen)

    @agent.handler
    async def see(ctx: Context[Seen]) -> None:
        ctx.actor.times += 1

    @agent.handler(read_only=True)
    async def peek(ctx: Context[Seen]) -> int:
        return ctx.actor.times

    async with start_fleet(desk.desk) as fleet, visiting(fleet) as http:
        async with start_fleet(agent, name=fleet.name):
            await asyncio.gather(*(fleet.call("seen", "see", key=key) for key in "abcd"))
            await http.post("/v1/call/seen/see?key=own")
            await fleet.call("seen", "peek", key="nobody")
            await fleet.actors.delete("seen", "a")
            assert await counted(http, "/v1/actor-counts/seen") == 4
            assert (await http.get("/v1/actor-counts/seen")).json() == 1
        await eventually(lambda: not fleet.members("seen"))
        await fleet.actors.delete("seen", "b")
        monkeypatch.setattr(fleet.actors.storage, "heads", None)
        assert await counted(http, "/v1/actor-counts/seen") == 3
