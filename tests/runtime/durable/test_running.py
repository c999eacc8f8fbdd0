"""Running tasks: retries, delays, slots, cancelling, pausing and expiry."""

import asyncio
from collections import Counter

import pytest

from covey.protocol import BusError, CallTimeout, InvalidPayload, RemoteError, UnknownTarget
from covey.runtime import Agent, TaskCancelled, UnknownTask, connect
from tests.runtime.durable.clerk import Clerk, drained, listed, stored
from tests.support import eventually


@pytest.fixture
def clerk():
    return Clerk()


@pytest.fixture
async def fleet(start_fleet, clerk):
    async with start_fleet(clerk, concurrency=4) as fleet:
        yield fleet


async def test_exceptions_are_retried_with_growing_pauses(fleet):
    task = await fleet.submit("clerk", "flaky", 2, backoff=0.05)
    assert await task.result() == 3
    first, second, third = (await task.status()).history
    assert second.started - first.ended >= 0.05 and third.started - second.ended >= 0.1
    assert third.failure is None


async def test_a_dead_letter_has_its_history_and_can_be_retried(fleet):
    task = await fleet.submit("clerk", "flaky", 3, retries=1, backoff=0)
    with pytest.raises(RemoteError, match="ValueError: attempt 2") as raised:
        await task.result()
    assert "in flaky" in raised.value.traceback
    status = await task.status()
    assert [attempt.failure.message[:9] for attempt in status.history] == ["attempt 1", "attempt 2"]
    assert status.state == "failed" and await task.retry()
    assert await task.result() == 4 and not await task.retry()


async def test_what_cannot_succeed_or_may_not_repeat_is_tried_once(fleet):
    invalid = await fleet.submit("clerk", "file", {"title": 7})
    once = await fleet.submit("clerk", "flaky_once", 1)
    with pytest.raises(InvalidPayload, match="title"):
        await invalid.result()
    with pytest.raises(RemoteError):
        await once.result()
    assert [(await task.status()).attempts for task in (invalid, once)] == [1, 1]


async def test_each_attempt_has_a_time_limit(fleet, clerk):
    task = await fleet.submit("clerk", "hold", timeout=0.05, retries=1, backoff=0)
    with pytest.raises(CallTimeout, match="ran out of time"):
        await task.result()
    assert clerk.cancelled == [task.id] * 2


async def test_giving_up_on_a_result_leaves_the_task_running(fleet, clerk):
    task = await fleet.submit("clerk", "hold")
    with pytest.raises(CallTimeout, match="carries on"):
        await task.result(timeout=0.05)
    clerk.gate.set()
    assert await task.result() == 1


async def test_a_closed_fleet_leaves_nobody_waiting(fleet, covey_server):
    async with connect(covey_server, fleet=fleet.name) as client:
        task = await client.submit("clerk", "hold")
        waiting = asyncio.ensure_future(task.result())
        await task.status()
    for unanswerable in (waiting, task.status(), *(client.submit("clerk", "echo") for _ in "12")):
        with pytest.raises(BusError, match="closed"):
            await unanswerable


async def test_delayed_tasks_wait_their_time_and_hold_up_nothing(fleet, clerk):
    await fleet.submit_many("clerk", "echo", range(5000), delay=3600)
    soon = await fleet.submit("clerk", "echo", delay=0.2)
    assert await (await fleet.submit("clerk", "echo", "now")).result() == "now"
    await soon.result()
    status = await soon.status()
    assert status.history[0].started >= status.submitted + 0.2
    (queue,) = await fleet.tasks.queues()
    assert (queue.delayed, queue.queued, len(clerk.runs)) == (5000, 0, 2)


async def test_a_worker_takes_only_what_it_has_slots_for(start_fleet, clerk):
    async with start_fleet(clerk, replicas=2, concurrency=3) as fleet:
        batch = await fleet.submit_many("clerk", "hold", [None] * 40)
        await eventually(lambda: clerk.holding == {"clerk-0": 3, "clerk-1": 3})
        (queue,) = await fleet.tasks.queues()
        assert (queue.running, queue.queued, queue.workers) == (6, 34, 2) and queue.oldest_age > 0
        clerk.gate.set()
        assert [result async for result in batch.results()] == [1] * 40


async def test_a_few_tasks_are_spread_over_the_replicas(start_fleet, clerk):
    async with start_fleet(clerk, replicas=3) as fleet:
        await fleet.submit("clerk", "hold")
        await eventually(lambda: clerk.runs)

        async def all_are_pulling():
            return (await fleet.tasks.storage.queue.ensure_consumer("clerk", "hold"))[
                "num_waiting"
            ] == 3

        await eventually(all_are_pulling)
        await fleet.submit_many("clerk", "hold", [None] * 12)
        await eventually(lambda: clerk.holding.total() == 13)
        assert len(+clerk.holding) > 1


async def test_cancelling_stops_a_handler_and_keeps_the_queued_from_starting(fleet, clerk):
    batch = await fleet.submit_many("clerk", "hold", [None] * 6)
    await eventually(lambda: len(clerk.runs) == 4)
    assert await batch[5].cancel() and await batch[0].cancel() and not await batch[0].cancel()
    await eventually(lambda: clerk.cancelled == [batch[0].id])
    clerk.gate.set()
    results = [type(result) async for result in batch.results(return_exceptions=True)]
    assert results == [TaskCancelled, int, int, int, int, TaskCancelled]
    assert batch[5].id not in clerk.runs


async def test_a_paused_role_accepts_tasks_and_starts_none(fleet, clerk):
    await (await fleet.submit("clerk", "echo")).result()
    await fleet.tasks.pause("clerk")
    task = await fleet.submit("clerk", "echo", "later")
    with pytest.raises(CallTimeout):
        await task.result(timeout=0.2)
    assert (await fleet.tasks.queues())[0].paused
    await fleet.tasks.resume("clerk")
    assert await task.result() == "later"


async def test_work_waits_for_a_replica_that_has_the_method(start_fleet, clerk):
    older = Agent("clerk")
    async with start_fleet(older, replicas=0) as fleet:
        batch = await fleet.submit_many("clerk", "echo", range(50))
        async with start_fleet(older, name=fleet.name):
            (queue,) = await fleet.tasks.queues()
            assert (queue.workers, queue.queued) == (0, 50)
            async with start_fleet(clerk, name=fleet.name):
                assert [result async for result in batch.results()] == list(range(50))


async def test_bulk_retry_and_cancel_choose_by_role_error_and_age(fleet):
    batch = await fleet.submit_many("clerk", "flaky", [1, 9] * 20, retries=0)
    _ = [result async for result in batch.results(return_exceptions=True)]
    await fleet.submit_many("clerk", "echo", range(7), delay=600)
    assert await fleet.tasks.retry(error="SHORT", dry_run=True) == 20
    assert await fleet.tasks.retry(older_than=600) == await fleet.tasks.cancel(newer_than=0) == 0
    assert await fleet.tasks.retry(role="clerk", error="short") == 20
    assert await fleet.tasks.cancel(method="echo") == 7
    assert await fleet.tasks.cancel(state="failed", error="long") == 20
    _ = [result async for result in batch.results(return_exceptions=True)]
    assert Counter(status.state for status in await listed(fleet)) == {"done": 20, "cancelled": 27}
    with pytest.raises(UnknownTarget, match="Did you mean 'clerk'"):
        await fleet.tasks.cancel(role="clark")


async def test_finished_tasks_expire_and_unfinished_ones_never_do(fleet, clerk):
    done = await fleet.submit("clerk", "echo", "x" * 5000, id="job-1")
    open = await fleet.submit("clerk", "hold", id="job-2")
    await done.result()
    await fleet.tasks.configure(keep=1)
    await drained(fleet, "blobs")
    with pytest.raises(UnknownTask, match="expired"):
        await done.result()
    await fleet.tasks.configure(keep=3600)
    assert await (await fleet.submit("clerk", "echo", "new", id="job-1")).result() == "new"
    clerk.gate.set()
    assert await open.result() == 1
    await fleet.tasks.configure(keep=1)

    async def only_the_floor_is_left():
        return await stored(fleet, "tasks") + await stored(fleet, "queue") == 1

    await eventually(only_the_floor_is_left)
