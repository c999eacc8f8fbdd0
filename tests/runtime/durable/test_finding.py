"""Listing tasks, and the order in which they are taken."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.protocol import ConfigError
from covey.runtime import Agent, Context, connect
from covey.runtime.durable.pages import RecordTable
from covey.runtime.durable.records import may_hold, place
from covey.runtime.durable.table import TaskTable
from tests.support import eventually


@pytest.fixture
def started():
    return []


@pytest.fixture
async def fleet(start_fleet, started):
    agent = Agent("w")

    @agent.handler
    async def work(n: int, ctx: Context) -> int:
        started.append((n, ctx.attempt))
        if n < 0 and ctx.attempt == 1:
            raise ValueError("once")
        return n

    @agent.handler
    async def slow(n: int, ctx: Context) -> int:
        await asyncio.sleep(0.02)
        return await work(n, ctx)

    async with start_fleet(agent, concurrency=4) as fleet:
        yield fleet


async def test_a_retry_goes_before_the_backlog(fleet, started):
    await fleet.tasks.pause("w")
    await fleet.submit_many("w", "slow", [-1, *range(20_000)], backoff=0.05)
    await fleet.tasks.resume("w")
    await eventually(lambda: (-1, 2) in started)
    await fleet.tasks.pause("w")
    assert started.index((-1, 2)) < 2000


async def test_a_rare_state_is_listed_without_reading_the_other_tasks(fleet, monkeypatch):
    batch = await fleet.submit_many("w", "work", range(640))
    assert len([result async for result in batch.results()]) == 640
    dead = await fleet.submit("w", "work", -1, retries=0, id="dead")
    await fleet.submit("w", "work", 1, delay=1000, id="late")
    await asyncio.gather(dead.result(), return_exceptions=True)
    read, page = [], RecordTable.page
    monkeypatch.setattr(RecordTable, "page", lambda self, key: read.append(key) or page(self, key))
    assert [task.id async for task in fleet.tasks.list(state="failed")] == ["dead"]
    assert [task.id async for task in fleet.tasks.list(state="delayed")] == ["late"]
    assert read == ["dead", "late"]


@pytest.mark.parametrize("filters", [{}, {"role": "w"}, {"prefix": "a"}])
async def test_pages_give_each_task_once(fleet, filters):
    done = await fleet.submit_many("w", "work", range(70), prefix="a")
    assert len([result async for result in done.results()]) == 70
    await fleet.submit_many("w", "work", range(20), id=lambda n: f"a{n * 997}x", delay=1000)
    await fleet.submit_many("w", "work", range(40), prefix="aa", delay=1000)
    found, cursor = [], ""
    while cursor or not found:
        page, cursor = await fleet.tasks.page(cursor=cursor, limit=9, **filters)
        found += [task.id for task in page]
    assert len(set(found)) == 130
    with pytest.raises(ConfigError, match="not a cursor"):
        await fleet.tasks.page(cursor="nonsense")


async def test_every_listing_obeys_ids_and_refuses_an_empty_page(fleet):
    await fleet.submit_many("w", "work", range(9), prefix="a", delay=1000)
    await fleet.submit_many("w", "work", range(9), id=lambda n: f"b{n}x", delay=1000)
    ids = ["a-3", "b5x"]
    listings = [
        [task async for task in fleet.tasks.list(ids=ids)],
        (await fleet.tasks.page(ids=ids))[0],
        (await fleet.tasks.page(ids=ids, latest=True))[0],
        await fleet.tasks.newest(50, ids=ids),
    ]
    assert [sorted(task.id for task in listed) for listed in listings] == [ids] * 4
    for listing in (fleet.tasks.page, fleet.tasks.newest):
        with pytest.raises(ConfigError, match="The limit is 0"):
            await listing(limit=0)


async def test_a_clients_lease_is_lost_when_it_leaves(fleet, covey_server):
    async with connect(covey_server, fleet=fleet.name) as client:
        holder = client.leases.holder
        assert await fleet.leases.is_held(holder)
    await fleet.leases.until_lost(holder)
    assert not await fleet.leases.is_held(holder)


@given(st.text("ab-019", min_size=1, max_size=24), st.integers(1, 24))
def test_a_page_may_hold_every_prefix_of_its_ids(id, length):
    assert may_hold(place(id)[0], id[:length])


async def test_a_rare_prefix_is_listed_without_reading_the_other_tasks(fleet, monkeypatch):
    await fleet.tasks.pause("w")
    await fleet.submit_many("w", "work", range(9000), prefix="row")
    names = [f"{name}-{n}x" for name in ("ada", "bob") for n in range(20)]
    await fleet.submit_many("w", "work", range(40), id=names.__getitem__)
    await fleet.submit("w", "work", 1, id="ada@example.org")
    monkeypatch.delattr(TaskTable, "scan")
    monkeypatch.delattr(TaskTable, "backwards")
    for prefix, ids in {
        "row-777": ["row-777", *(f"row-777{n}" for n in range(10))],
        "ada": [*names[:20], "ada@example.org"],
        "nobody": [],
    }.items():
        assert sorted([task.id async for task in fleet.tasks.list(prefix=prefix)]) == sorted(ids)
        for latest in (False, True):
            found, cursor = await fleet.tasks.page(prefix=prefix, limit=7, latest=latest)
            while cursor:
                more, cursor = await fleet.tasks.page(
                    prefix=prefix, limit=7, latest=latest, cursor=cursor, role="w"
                )
                found += more
            assert sorted(task.id for task in found) == sorted(ids)
