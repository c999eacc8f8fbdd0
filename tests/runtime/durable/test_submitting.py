"""Submitting tasks and collecting their results: ids, batches and limits."""

import asyncio
import contextlib
import itertools
import random
import uuid

import pytest
from msgspec import Raw

from covey.protocol import (
    ConfigError,
    InvalidName,
    InvalidPayload,
    LimitExceeded,
    RemoteError,
    StorageFull,
    UnknownMethod,
    UnknownTarget,
)
from covey.protocol.limits import MAX_KEY, MAX_PAYLOAD, MIB
from covey.runtime import Agent, TaskCancelled, TaskIdInUse, UnknownTask, connect
from covey.runtime.durable import expiry
from covey.runtime.durable.audit import Auditor
from covey.runtime.durable.maintenance import Maintenance
from covey.runtime.durable.records import KEPT_ATTEMPTS, LONGEST_WAIT, WorkRecord
from tests.runtime.durable.clerk import Clerk, Doc, drained, listed, stored
from tests.support import eventually


@pytest.fixture
def clerk():
    return Clerk()


@pytest.fixture
async def fleet(start_fleet, clerk):
    async with start_fleet(clerk, concurrency=4) as fleet:
        yield fleet


async def test_a_result_waits_for_any_process_to_collect_it(fleet, covey_server):
    async with connect(covey_server, fleet=fleet.name) as passer_by:
        id = (await passer_by.submit("clerk", "file", Doc("Emma", 474))).id
    task = await fleet.task(id, returns=Doc)
    assert await task.result() == Doc("Emma", 474)
    status = await task.status()
    assert (status.state, status.attempts, status.member) == ("done", 1, "clerk-0")
    await drained(fleet, "queue")
    with pytest.raises(UnknownTask, match="never submitted"):
        await fleet.task("nothing")


async def test_an_id_names_one_piece_of_work(fleet, clerk):
    same = [{"a": 1, "b": 2}, {"b": 2, "a": 1}]
    tasks = await asyncio.gather(*(fleet.submit("clerk", "echo", p, id="a b.*/é") for p in same))
    assert [await task.result() for task in tasks] == same
    await (await fleet.submit("clerk", "echo", same[0], id="a b.*/é")).result()
    for method, payload in [("echo", {"a": 2}), ("file", same[0])]:
        with pytest.raises(TaskIdInUse, match=r"clerk\.echo"):
            await fleet.submit("clerk", method, payload, id="a b.*/é")
    assert clerk.runs == {"a b.*/é": 1}


def unrelated(count):
    return [str(uuid.UUID(int=random.Random(n).getrandbits(128))) for n in range(count)]


@pytest.mark.parametrize(
    ("ids", "rival_retries"),
    [
        ([f"race-{n}" for n in range(100)], itertools.repeat(3)),
        (unrelated(100), itertools.repeat(3)),
        (unrelated(100), itertools.count()),  # which share no lot, and so get no aliases
    ],
    ids=["numbered", "unrelated", "unrelated, against lone ones"],
)
async def test_of_two_clients_racing_for_ids_one_wins_each(
    fleet, clerk, covey_server, ids, rival_retries
):
    async with connect(covey_server, fleet=fleet.name) as rival:
        mine, theirs = await asyncio.gather(
            *(
                asyncio.gather(
                    *(
                        client.submit("clerk", "echo", client.id, id=id, retries=next(retries))
                        for id in ids
                    ),
                    return_exceptions=True,
                )
                for client, retries in [(fleet, itertools.repeat(3)), (rival, rival_retries)]
            )
        )
        for a, b in zip(mine, theirs, strict=True):
            assert isinstance(a, TaskIdInUse) != isinstance(b, TaskIdInUse)
            winner, task = (rival, b) if isinstance(a, TaskIdInUse) else (fleet, a)
            assert await task.result() == winner.id
    assert clerk.runs == dict.fromkeys(ids, 1)


async def test_bulk_submission_keeps_order_and_is_safe_to_repeat(start_fleet, clerk):
    async with start_fleet(clerk, replicas=3, concurrency=20) as fleet:
        await fleet.submit_many("clerk", "echo", range(150), prefix="run")
        batch = await fleet.submit_many("clerk", "echo", iter(range(1000)), prefix="run")
        assert [result async for result in batch.results()] == list(range(1000))
        assert (len(batch), batch[-1].id) == (1000, "run-999")
        named = await fleet.submit_many("clerk", "echo", [*"abca"], id=str.upper)
        assert [result async for result in named.results()] == [*"abca"]
        assert len(clerk.runs) == clerk.runs.total() == 1003
        await drained(fleet, "queue")


async def test_unrelated_ids_share_pages_and_are_known_only_by_their_own_names(fleet, clerk):
    ids = unrelated(64)
    await fleet.submit("clerk", "echo", ids[0], id=ids[0])
    for _ in range(2):
        batch = await fleet.submit_many("clerk", "echo", ids, id=str)
        assert [result async for result in batch.results()] == [task.id for task in batch] == ids
    assert await (await fleet.task(ids[9])).result() == ids[9]
    assert await (await fleet.submit("clerk", "echo", ids[9], id=ids[9])).result() == ids[9]
    assert sorted(status.id for status in await listed(fleet)) == sorted(ids)
    assert clerk.runs == dict.fromkeys(ids, 1)
    assert len([page async for _, page in fleet.tasks.storage.table.scan() if page]) == 3

    held = await fleet.submit_many("clerk", "echo", [*"wxyz"], id=str, delay=600)
    assert await held[1].cancel() and (await held[1].status()).id == "x"
    with pytest.raises(TaskCancelled, match="'x'"):
        await held[1].result()


async def test_unrelated_ids_leave_nothing_behind(fleet):
    batch = await fleet.submit_many("clerk", "echo", unrelated(100), id=str)
    assert len([result async for result in batch.results()]) == 100
    await fleet.tasks.configure(keep=1)

    async def only_the_floor_is_left():
        return await stored(fleet, "tasks") == 1

    await eventually(only_the_floor_is_left)


@pytest.mark.parametrize("swept", [False, True], ids=["before a sweep", "after a sweep"])
async def test_an_expired_id_can_be_used_again(fleet, clerk, monkeypatch, swept):
    # What is stored depends on whether a sweep comes first, so only this test may sweep.
    monkeypatch.setattr(Maintenance, "_is_sweeper", lambda _: False)
    ids, sweeper = unrelated(8), expiry.Sweeper(fleet.tasks.storage)
    batch = await fleet.submit_many("clerk", "echo", ids, id=str)
    await batch[-1].result()
    await fleet.tasks.configure(keep=1)

    async def has_expired():
        return not await listed(fleet)

    async def a_sweep_leaves(count):
        await sweeper.sweep()
        return await stored(fleet, "tasks") == count

    await eventually(has_expired)
    if swept:
        await eventually(lambda: a_sweep_leaves(1))  # the floor
    with pytest.raises(UnknownTask, match=ids[0]):
        await batch[0].result()
    again = await fleet.submit("clerk", "hold", id=ids[0])
    monkeypatch.setattr(expiry, "_SETTLED_AFTER", 0)

    # The floor and the task's page are left, and its old alias unless that was swept away.
    await eventually(lambda: a_sweep_leaves(2 if swept else 3))
    await fleet.tasks.configure(keep=3600)
    clerk.gate.set()
    assert await (await fleet.task(ids[0])).result() == await again.result() == 1


async def test_cancelled_tasks_free_their_room_though_no_worker_ever_comes(
    start_fleet, clerk, monkeypatch
):
    monkeypatch.setattr(expiry, "_SETTLED_AFTER", 0)
    async with start_fleet(clerk, replicas=0) as fleet:
        await fleet.tasks.configure(max_bytes=30_000)
        wanted = await fleet.submit("clerk", "hold")
        with pytest.raises(StorageFull):
            for _ in range(200):
                await (await fleet.submit("clerk", "echo")).cancel()
        await fleet.tasks.configure(keep=1)

        async def one_ticket_is_left():
            with contextlib.suppress(StorageFull):  # a client that finds no room sweeps
                await fleet.submit("clerk", "echo", "x" * 30_000)
            return await stored(fleet, "queue") == 1

        await eventually(one_ticket_is_left)
        await fleet.tasks.configure(keep=3600)
        async with start_fleet(clerk, name=fleet.name):
            clerk.gate.set()
            assert await wanted.result() == 1


async def test_raw_json_that_python_cannot_read_is_still_a_payload(fleet):
    task = await fleet.submit("clerk", "echo", Raw(b"[1e999]"), id="huge")
    with pytest.raises(InvalidPayload):
        await task.result()


async def test_an_audit_gives_a_ticket_to_a_task_that_has_none_and_to_no_other(fleet, clerk):
    storage = fleet.tasks.storage
    await fleet.submit("clerk", "hold")
    await fleet.submit("clerk", "echo", delay=600)
    await eventually(lambda: clerk.runs)
    stranded = WorkRecord("clerk", "echo", b"", storage.now(), b"7")
    await storage.table.change(["stranded"], lambda id, old: stranded)
    auditor = Auditor(storage, "clerk")
    await auditor.audit()
    assert await stored(fleet, "queue") == 2  # its ticket may only be late
    await auditor.audit()
    assert await (await fleet.task("stranded")).result() == 7 and clerk.runs.total() == 2


async def test_a_batch_raises_or_yields_its_errors_in_place(fleet):
    batch = await fleet.submit_many("clerk", "flaky", [0, 1, 0, 0], retries=0)
    results = [result async for result in batch.results(return_exceptions=True)]
    assert [type(result) for result in results] == [int, RemoteError, int, int]
    strict = batch.results()
    assert await anext(strict) == 1
    with pytest.raises(RemoteError):
        await anext(strict)


def test_blocking_handles_do_the_same(start_fleet, clerk):
    with start_fleet(clerk) as fleet:
        task = fleet.submit("clerk", "flaky", 1, retries=0)
        assert [status.state for status in task.follow()][-1] == "failed"
        assert fleet.tasks.retry(role="clerk") == 1
        assert fleet.task(task.id).result() == 2
        batch = fleet.submit_many("clerk", "echo", (n for n in range(100)))
        assert list(batch.results()) == list(range(100)) and not batch[0].cancel()
        assert len(list(fleet.tasks.list(state="done"))) == 101


async def test_large_values_are_carried_and_then_erased(fleet):
    large = "é" * MIB + "\n"
    task = await fleet.submit("clerk", "file", {"title": "t", "pages": 1, "unread": large})
    assert await task.result() == {"title": "t", "pages": 1}
    await drained(fleet, "blobs")
    assert await (await fleet.submit("clerk", "echo", large)).result() == large
    with pytest.raises(LimitExceeded):
        await fleet.submit("clerk", "echo", "x" * MAX_PAYLOAD)


@pytest.mark.parametrize(
    ("option", "most", "too_much"),
    [
        ("id", "é" * MAX_KEY, "é" * (MAX_KEY + 1)),
        ("retries", 1_000_000, 1_000_001),
        ("delay", LONGEST_WAIT, LONGEST_WAIT + 1),
        ("backoff", LONGEST_WAIT, LONGEST_WAIT + 1),
        ("timeout", LONGEST_WAIT, LONGEST_WAIT + 1),
    ],
    ids=lambda value: str(value)[:8],
)
async def test_each_option_works_at_its_limit_and_is_refused_past_it(fleet, option, most, too_much):
    with pytest.raises((ConfigError, InvalidName), match=option):
        await fleet.submit("clerk", "echo", **{option: too_much})
    task = await fleet.task((await fleet.submit("clerk", "echo", 7, **{option: most})).id)
    assert await task.cancel() if option == "delay" else await task.result() == 7


@pytest.mark.parametrize("option", ["id", "tenant"])
async def test_a_name_that_is_not_unicode_fails_only_its_own_task(fleet, option):
    with pytest.raises(InvalidName, match="half a character"):
        await fleet.submit("clerk", "echo", **{option: "caf\udce9.txt"})
    assert await (await fleet.submit("clerk", "echo", 7, **{option: "café.txt"})).result() == 7


async def test_a_long_history_keeps_its_last_attempts(fleet):
    task = await fleet.submit("clerk", "flaky", KEPT_ATTEMPTS, retries=KEPT_ATTEMPTS, backoff=0)
    assert await task.result() == KEPT_ATTEMPTS + 1
    history = (await task.status()).history
    assert len(history) == KEPT_ATTEMPTS and history[0].failure.message.startswith("attempt 2 ")


@pytest.mark.long
async def test_the_largest_payload_comes_back_as_a_result(fleet):
    largest = "x" * (MAX_PAYLOAD - len('""'))
    assert len(await (await fleet.submit("clerk", "echo", largest)).result()) == len(largest)


async def test_a_full_store_refuses_new_work_and_still_drains_and_cancels(fleet, clerk):
    await fleet.tasks.configure(max_bytes=200_000)
    with pytest.raises(StorageFull, match="200,000") as refusal:
        await fleet.submit_many("clerk", "hold", ["x" * 1000] * 1000, prefix="p")
    assert "prefix='p'" in refusal.value.__notes__[0]
    assert await (await fleet.submit("clerk", "hold", "x" * 1000, id="p-9")).cancel()
    clerk.gate.set()
    await drained(fleet, "queue")
    assert {status.state for status in await listed(fleet)} == {"done", "cancelled"}
    assert await (await fleet.submit("clerk", "echo", "room again")).result() == "room again"


@pytest.mark.parametrize(
    ("target", "method", "options", "error"),
    [
        ("clark", "echo", {}, UnknownTarget),
        ("clerk", "ecco", {}, UnknownMethod),
        ("clerk-0", "echo", {}, ConfigError),
        ("clerk", "chunks", {}, ConfigError),
        ("clerk", "echo", {"retries": -1}, ConfigError),
        ("clerk", "echo", {"delay": float("nan")}, ConfigError),
        ("clerk", "echo", {"retrys": 1}, ConfigError),
        ("clerk", "echo", {"id": ""}, InvalidName),
        ("clerk", "echo", {"id": 7}, InvalidName),
    ],
)
async def test_mistakes_are_refused_at_once(fleet, target, method, options, error):
    with pytest.raises(error):
        await fleet.submit(target, method, **options)
    assert await fleet.tasks.queues() == []


@pytest.mark.parametrize("key", [None, "k"])
async def test_only_a_handler_can_be_a_task(start_fleet, key):
    agent = Agent("a")
    agent.on("news")(lambda payload: None)
    agent.reducer(lambda a, b: a + b, name="add")
    async with start_fleet(agent) as fleet:
        for method in ("on:news", "reduce:add", "turn:x"):
            with pytest.raises(ConfigError, match="not a handler"):
                await fleet.submit("a", method, key=key)
