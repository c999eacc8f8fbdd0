"""Every kind of durable work, through every event. `kinds` lists the kinds."""

import asyncio
import os
import secrets
import signal

import pytest

from covey.bench.harness import scratch_server
from covey.protocol import CoveyError, StorageFull
from covey.runtime import ReplicaRange
from covey.runtime.backup import backup, restore
from covey.runtime.launcher.server import private_server
from tests.durable.stage import Subject, each
from tests.support import eventually, member, replaced


async def test_work_whose_replica_is_killed_goes_on_from_its_last_stored_step(stage):
    async def story(it):
        os.kill((await it.begin()).pid, signal.SIGKILL)
        await it.reaches("held", 2)
        await it.finish(held=2)

    async with stage.processes() as subjects:
        await each(subjects, story)


async def test_a_frozen_replica_loses_its_work_and_stores_nothing_when_it_wakes(stage):
    async def story(it):
        frozen = await it.begin()
        await it.fleet.scale(it.role, 2)
        os.kill(frozen.pid, signal.SIGSTOP)
        try:
            assert await it.reaches("held", 2) != frozen.pid
            it.release(frozen.pid)  # It wakes with a result, while the new owner still has none.
        finally:
            os.kill(frozen.pid, signal.SIGCONT)
        await replaced(it.fleet, frozen)
        await it.finish(held=2)

    async with stage.processes() as subjects:
        await each(subjects, story)


async def test_a_drain_waits_for_running_code_and_repeats_none(stage):
    async def story(it):
        leaving = await it.begin()
        draining = asyncio.ensure_future(it.fleet.drain(leaving.id))
        await eventually(lambda: member(it.fleet, leaving.id).state == "draining")
        it.release()
        await draining
        await it.fleet.scale(it.role, 1)
        await it.finish(held=1)

    async with stage.processes() as subjects:
        await each(subjects, story)


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_a_roll_that_cuts_work_short_is_neither_an_attempt_nor_a_crash(stage):
    rolls = 6  # Together they move the work more often than any limit on attempts or crashes.

    async def story(it):
        await it.begin()
        for _ in range(rolls):
            await it.fleet.restart(it.role)
            await eventually(lambda: it.pids("held")[-1] in it.ready_pids())
        # A roll may move work to a spare replica and back, but no process does a step twice.
        tried_by = set(it.pids("held"))
        assert len(tried_by) > rolls
        await it.finish(held=len(tried_by))

    async with stage.processes(drain_timeout=0.1) as subjects:
        await each(subjects, story, within=270)


async def test_work_is_accepted_with_no_replica_and_done_when_one_comes(stage):
    async with stage.embedded(replicas=0) as subjects:
        await each(subjects, lambda it: it.kind.start(it.job))
        async with stage.embedded():
            await each(subjects, lambda it: it.finish(held=1))


@pytest.mark.long
async def test_a_role_at_zero_wakes_for_work_stays_up_for_it_and_then_stops(stage):
    async def story(it):
        await it.begin()
        await asyncio.sleep(2.5)  # Long enough to be stopped, if it were taken for spare.
        assert [m.state for m in it.fleet.members(it.role)] == ["ready"]
        await it.finish(held=1)
        await eventually(lambda: not it.fleet.members(it.role))

    async with stage.processes(replicas=ReplicaRange(max=1, cooldown=1.5)) as subjects:
        await each(subjects, story)


async def test_a_paused_role_accepts_work_and_starts_none_until_it_is_resumed(stage):
    async def story(it):
        async def is_queued():
            queues = await it.fleet.tasks.queues()
            return any(q.role == it.role and q.paused and q.queued for q in queues)

        await it.fleet.tasks.pause(it.role)
        await it.kind.start(it.job)
        await eventually(is_queued)
        await asyncio.sleep(0.3)  # Nothing is to happen, so there is no condition to wait for.
        assert it.pids("first") == it.pids("held") == []
        await it.fleet.tasks.resume(it.role)
        await it.finish(held=1)

    async with stage.embedded() as subjects:
        await each(subjects, story)


@pytest.mark.long
async def test_work_that_kills_its_replicas_fails_and_its_neighbours_finish(stage):
    async def story(it):
        # A neighbour outlasts the poison, so it finishes only in a process that is free of it.
        neighbours = [it.new_job(f"neighbour{n}", lingers=0.5) for n in range(4)]
        poison = it.new_job("poison", fate="poison")
        for job in neighbours:
            await it.kind.start(job)
            await it.reaches("held", job=job)
        await it.kind.start(poison)
        await it.reaches("held", job=poison)
        it.release()
        for job in neighbours:
            assert await it.kind.result(job) in it.pids("let go", job)
        with pytest.raises(CoveyError):
            await it.kind.result(poison)
        await it.kind.start(it.job)
        await it.finish(held=1)

    async with stage.processes() as subjects:
        await each(subjects, story)


async def test_a_full_store_refuses_new_work_while_results_and_deletes_go_on(stage, tmp_path):
    failed = {}

    def bulky(it, name, **options):
        return it.new_job(name, padding=secrets.token_hex(200_000), **options)

    async def has_failed(it, job):
        with pytest.raises(it.kind.failure):
            await it.kind.result(job)

    async def fill(it):
        """Work that fails stays stored, with its input."""
        failed[it] = []
        with pytest.raises(StorageFull):
            for number in range(200):
                await it.kind.start(job := bulky(it, f"filler{number:03}", fate="fails"))
                # An actor's job goes on by a send, which waits if others take the last room.
                if it.kind.role != "actor":
                    await has_failed(it, job)
                failed[it].append(job)

    async def make_room(it):
        await it.finish(held=1)
        for job in failed[it]:
            await it.kind.discard(job)

    async def use_room(it):
        async def is_done():
            try:
                await it.kind.start(job)
                return await it.kind.result(job)
            except StorageFull:
                return None

        for filler in failed[it] if it.kind.role == "actor" else ():
            await has_failed(it, filler)
        job = bulky(it, "afterwards")
        assert await eventually(is_done) == os.getpid()

    small = {"jetstream": {"store_dir": str(tmp_path / "store"), "max_file_store": 48 << 20}}
    async with (
        private_server(tmp_path, settings=small) as server,
        stage.embedded(server.access) as subjects,
    ):
        for story in (Subject.begin, fill, make_room, use_room):
            await each(subjects, story)


async def test_work_that_ends_while_the_server_is_down_is_stored_when_it_is_back(stage):
    async def end_step(it):
        it.release()
        await it.reaches("let go")

    async with scratch_server() as server, stage.embedded(server.access) as subjects:
        await each(subjects, Subject.begin)
        server.child.signal(signal.SIGKILL)
        await server.child.wait()
        await each(subjects, end_step)
        await server.restart()
        await each(subjects, lambda it: it.finish(held=1))


async def test_work_that_is_under_way_in_a_backup_finishes_where_it_is_restored(stage, tmp_path):
    async with stage.embedded() as subjects:
        await each(subjects, Subject.begin)
        await backup(tmp_path / "fleet.zip", stage.access, fleet=stage.name)
        await each(subjects, lambda it: it.finish(held=1))
    async with scratch_server(sync=False) as server:
        await restore(tmp_path / "fleet.zip", server.access)
        async with stage.embedded(server.access) as subjects:
            await each(subjects, lambda it: it.finish(held=2))
