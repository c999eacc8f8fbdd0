"""Turns through lost messages, moves and backups."""

import asyncio
import json
from random import Random

import pytest
from click.testing import CliRunner

from covey.bench.harness import scratch_server
from covey.cli.main import main
from covey.runtime import Agent
from covey.runtime.backup import backup, restore
from covey.runtime.backup.copying import StreamCopy
from covey.runtime.calls.ordering import CallOrder
from covey.runtime.durable.actors.books import LATE, Books
from covey.runtime.testing import FleetStarter
from tests.support import eventually


def notes():
    agent = Agent("notes", actor=list[int])

    @agent.handler
    async def add(number: int, ctx) -> int:
        ctx.actor.append(number)
        return len(ctx.actor)

    @agent.handler
    async def forward(number: int, ctx) -> None:
        ctx.actor.append(number)
        ctx.send("notes", "add", number, key="copy")

    return agent


@pytest.mark.parametrize("seed", range(30))
def test_calls_run_once_and_in_order_however_they_are_lost_repeated_or_given_up(seed):
    chance, order, books, actor = Random(seed), CallOrder("me"), Books(), ("role", "key")
    open, wire, ran, answered = {}, [], [], []
    for _ in range(300):
        action = chance.choice(["call", "resend", "resend", "deliver", "deliver", "give up"])
        if action == "call":
            wire.append(place := order.first(actor))
            open[place[1]] = place
        elif action == "resend" and open:
            wire.append(order.again(actor, chance.choice([*open.values()])))
        elif action == "give up" and open:
            order.close(actor, open.pop(chance.choice([*open])))
        elif action == "deliver" and wire:
            place = chance.choice(wire)
            if books.judge(place) == "run":
                ran.append(place[1])
                books.record(place, b"%d" % place[1], deadline=0)
            if books.judge(place) == "repeat" and place[1] in open and chance.random() < 0.5:
                assert books.answer_to(place) == b"%d" % place[1]
                order.close(actor, open.pop(place[1]))
                answered.append(place[1])
    assert answered and ran == sorted(set(ran))
    assert not books.forget_callers(now=LATE - 1) and books.forget_callers(now=LATE)


async def test_a_resent_turn_is_answered_from_its_record_even_after_a_delete(start_fleet):
    async with start_fleet(notes(), replicas=0) as fleet:
        receive, lost = fleet.caller.on_response, []
        fleet.caller.on_response = lambda call, response: lost.append(response)
        async with start_fleet(notes(), name=fleet.name) as other:
            calls = [asyncio.ensure_future(fleet.call("notes", "add", n, key="k")) for n in (1, 2)]
            await eventually(lambda: len(lost) >= 2)
            assert await other.actors.delete("notes", "k")
            fleet.commands.register("awaiting", lambda _: 0)  # The replica leaves with the answers.
        fleet.caller.on_response = receive
        async with start_fleet(notes(), name=fleet.name):
            assert await asyncio.gather(*calls) == [1, 2]
            assert await fleet.call("notes", "add", 3, key="k") == 1


async def test_calls_keep_their_order_while_replicas_come_and_go(start_fleet):
    async def keep_adding(key):
        calls = []
        while not done.is_set():
            calls.append(asyncio.ensure_future(fleet.call("notes", "add", len(calls), key=key)))
            await asyncio.sleep(0.005)
        assert await asyncio.gather(*calls) == list(range(1, len(calls) + 1))

    done = asyncio.Event()
    async with start_fleet(notes()) as fleet, asyncio.TaskGroup() as group:
        for key in "abcdef":
            group.create_task(keep_adding(key))
        async with start_fleet(notes(), replicas=2, name=fleet.name):
            await asyncio.gather(*(fleet.call("notes", "add", 0, key=key) for key in "uvwxyz"))
        done.set()


async def test_a_backup_never_parts_a_turn_from_its_sends(
    start_fleet, covey_server, tmp_path, monkeypatch
):
    async def state(fleet, key):
        return (await fleet.actors.get("notes", key)).state

    async def is_copied(fleet):
        return (await state(fleet, "copy"))[1:] == await state(fleet, "source")

    async def add_then_forward(copy, stream):
        """A turn and its send both commit between every two streams."""
        await add(copy, stream)
        await fleet.call("notes", "forward", next(numbers), key="source")
        await eventually(lambda: is_copied(fleet))

    add, numbers = StreamCopy.add, iter(range(100))
    monkeypatch.setattr(StreamCopy, "add", add_then_forward)
    async with start_fleet(notes()) as fleet:
        await fleet.call("notes", "add", -1, key="copy")
        await backup(tmp_path / "fleet.zip", covey_server, fleet=fleet.name)
    async with scratch_server(sync=False) as server:
        await restore(tmp_path / "fleet.zip", server.access)
        async with FleetStarter(server.access)(notes(), name=fleet.name) as restored:

            async def is_idle():
                return not any(q.queued or q.running for q in await restored.tasks.queues())

            await eventually(is_idle)
            assert len(await state(restored, "source")) > 3 and await is_copied(restored)


async def test_a_task_that_is_submitted_again_after_a_restore_gets_no_second_turn(
    start_fleet, covey_server, tmp_path, monkeypatch
):
    async def submit(fleet, number):
        return await (await fleet.submit("notes", "add", number, key="k", id=f"n{number}")).result()

    async def add_then_submit(copy, stream):
        await add(copy, stream)
        counts.append(await submit(fleet, len(counts)))

    add = StreamCopy.add
    monkeypatch.setattr(StreamCopy, "add", add_then_submit)
    async with start_fleet(notes()) as fleet:
        counts = [await submit(fleet, 0)]
        await backup(tmp_path / "fleet.zip", covey_server, fleet=fleet.name)
    async with scratch_server(sync=False) as server:
        await restore(tmp_path / "fleet.zip", server.access)
        async with FleetStarter(server.access)(notes(), name=fleet.name) as restored:
            numbers = list(range(len(counts)))
            assert [await submit(restored, number) for number in numbers] == counts
            assert (await restored.actors.get("notes", "k")).state == numbers


def test_the_command_lists_shows_and_deletes(start_fleet):
    def covey(*words):
        return CliRunner().invoke(main, [*words, "--url", fleet.url, "--fleet", fleet.name])

    with start_fleet(notes()) as fleet:
        assert covey("submit", "notes", "add", "7", "--key", "k", "--wait").output == "1\n"
        assert "\nk " in covey("actors", "list", "notes").output
        assert json.loads(covey("actors", "show", "notes", "k").output) == [7]
        assert covey("actors", "delete", "notes", "k").output == "Deleted k.\n"
        gone = covey("actors", "show", "notes", "k")
        assert gone.exit_code == 1 and "notes has no actor 'k'" in gone.output
