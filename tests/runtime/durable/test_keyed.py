"""Keyed work on its own, with an inbox that is kept in the test's memory."""

import asyncio
from collections import defaultdict

import pytest

from covey.runtime import Agent
from covey.runtime.durable.keyed import Address, Rest
from covey.runtime.durable.keyed_records import queued
from covey.runtime.durable.keyed_storage import record_key
from covey.runtime.durable.pages import encode_page
from tests.support import eventually


class Mail:
    def __init__(self):
        self.inboxes, self.read = defaultdict(list), defaultdict(list)
        self.tokens, self.running, self.most = defaultdict(list), 0, 0
        self.rest, self.gate = lambda turn: Rest(), asyncio.Event()
        self.gate.set()
        self.agent = Agent("post")
        self.agent.keyed("mail", self.turn)

    async def turn(self, turn, ctx):
        key = turn.address.key
        self.tokens[key].append(turn.token)
        self.running += 1
        self.most = max(self.most, self.running)
        while self.inboxes[key]:
            if self.inboxes[key][0] == "wait":
                async with turn.waiting():
                    self.running -= 1
                    await self.gate.wait()
                self.running += 1
            await asyncio.sleep(0.002)
            self.read[key].append(self.inboxes[key].pop(0))
        self.running -= 1
        return self.rest(turn)

    async def send(self, fleet, key, letter, owner=""):
        async def store():
            self.inboxes[key].append(letter)

        await fleet.work.deliver(Address("mail", key, "post", owner), store)


@pytest.fixture
def mail():
    return Mail()


async def keys(fleet, **filters):
    listed, _ = await fleet.work.page("mail", **filters)
    return sorted(item.address.key for item in listed)


async def all_done(fleet, count):
    async def done():
        return len(await keys(fleet, state="done", limit=1000)) == count

    await eventually(done)


async def test_every_input_is_read_in_order_within_the_slots(start_fleet, mail):
    async with start_fleet(mail.agent, concurrency=2) as fleet:

        async def write(key):
            for letter in range(10):
                await mail.send(fleet, key, letter)

        await asyncio.gather(*map(write, "abcdef"))
        await all_done(fleet, 6)
    assert mail.read == {key: list(range(10)) for key in "abcdef"}
    assert mail.most == 2
    assert all(tokens == sorted(tokens) for tokens in mail.tokens.values())


async def test_a_replica_leases_its_own_input_with_no_ticket(start_fleet, mail):
    @mail.agent.passive
    async def accept(letter: int, ctx) -> None:
        await mail.send(ctx.fleet, "k", letter)

    async with start_fleet(mail.agent) as fleet:
        await asyncio.gather(*(fleet.call("post", "accept", n) for n in range(20)))
        await all_done(fleet, 1)
        assert sorted(mail.read["k"]) == list(range(20))
        assert (await fleet.tasks.storage.queue.ensure())["state"]["last_seq"] == 0


async def test_a_turn_that_waits_holds_no_slot(start_fleet, mail):
    mail.gate.clear()
    async with start_fleet(mail.agent, concurrency=1) as fleet:
        for key in "abc":
            await mail.send(fleet, key, "wait")
        await mail.send(fleet, "d", "quick")
        await all_done(fleet, 1)
        assert await keys(fleet, state="running") == ["a", "b", "c"]
        mail.gate.set()
        await all_done(fleet, 4)
    assert mail.most == 1


async def test_a_paused_role_queues_its_work_and_shows_it(start_fleet, mail):
    async with start_fleet(mail.agent) as fleet:
        await fleet.tasks.pause("post")
        for key in "abc":
            await mail.send(fleet, key, 1)
        (queue,) = await fleet.tasks.queues()
        assert (queue.method, queue.queued, queue.running, queue.paused) == ("mail", 3, 0, True)
        assert [task async for task in fleet.tasks.list(role="post")] == []
        await fleet.tasks.resume("post")
        await all_done(fleet, 3)


async def test_pages_are_filtered_and_follow_each_other(start_fleet, mail):
    mail.rest = lambda turn: Rest("paused" if turn.address.key.endswith("7") else "done")
    async with start_fleet(mail.agent) as fleet:
        for n in range(30):
            await mail.send(fleet, f"Straße.{n}", n, owner="ann@x" if n < 10 else "bob")
        await all_done(fleet, 27)
        await eventually(lambda: len(mail.read) == 30)
        assert await keys(fleet, owner="ann@x", prefix="Straße.1") == ["Straße.1"]
        assert await keys(fleet, role="other") == []
        found, cursor = [], ""
        while cursor or not found:
            page, cursor = await fleet.work.page("mail", state="done", cursor=cursor, limit=4)
            found += [item.address.key for item in page]
        assert len(found) == len(set(found)) == 27


async def test_work_that_changes_state_while_it_is_listed_is_not_left_out(start_fleet, mail):
    async with start_fleet(mail.agent) as fleet:
        for key in "abc":
            await mail.send(fleet, key, 0)

        async def write():
            for letter in range(40):
                await mail.send(fleet, "b", letter)
                await all_done(fleet, 3)

        writing = asyncio.ensure_future(write())
        while not writing.done():
            assert await keys(fleet) == ["a", "b", "c"]
        await writing


async def test_an_alarm_brings_a_turn_that_can_erase_the_work(start_fleet, mail):
    async with start_fleet(mail.agent) as fleet:
        await fleet.work.open()
        due, rung = fleet.work.now() + 0.3, []

        def rest(turn):
            if fleet.work.now() < due:
                return Rest(alarm=due)
            rung.append(turn.address.key)
            return Rest(None)

        async def gone():
            return rung and not await keys(fleet)

        mail.rest = rest
        await mail.send(fleet, "k", 1)
        await eventually(gone)


async def test_work_that_no_role_serves_is_listed_and_falls_due(start_fleet, mail):
    async with start_fleet(mail.agent) as fleet:
        await fleet.work.open()
        address = Address("mail", "mine", "")
        await fleet.work.note(address, "running")
        assert await keys(fleet, state="running") == ["mine"]
        await fleet.work.note(address, "done", alarm=fleet.work.now() + 0.1)

        async def due():
            return [found async for found in fleet.work.due("mail")]

        assert await eventually(due) == [address]
        await fleet.work.erase(address)
        assert await keys(fleet) == []


async def test_a_turn_that_raises_is_run_again(start_fleet, mail):
    faults = [ConnectionError(), ConnectionError()]

    def rest(turn):
        if faults:
            raise faults.pop()
        return Rest()

    mail.rest = rest
    async with start_fleet(mail.agent) as fleet:
        await mail.send(fleet, "k", 1)
        await all_done(fleet, 1)
    assert len(mail.tokens["k"]) == 3


async def test_index_entries_that_a_crash_brings_back_are_not_counted(start_fleet, mail):
    async with start_fleet(mail.agent) as fleet:
        await fleet.tasks.pause("post")
        await mail.send(fleet, "a", "wait")
        store = fleet.tasks.storage.keyed.store
        entries = [entry async for entry in store.scan("index.>")]
        mail.gate.clear()
        await fleet.tasks.resume("post")
        await eventually(lambda: mail.tokens)
        entries += [entry async for entry in store.scan("index.*.*.running.held.>")]
        mail.gate.set()
        await all_done(fleet, 1)
        assert len(entries) == 2
        for entry in entries:
            await store.put(entry.key + "x", entry.value)
        (queue,) = await fleet.tasks.queues()
        assert (queue.queued, queue.running, queue.oldest_age) == (0, 0, 0)


@pytest.mark.parametrize("state", ["queued", "running"])
async def test_a_record_that_a_server_crash_brings_back_strands_no_input(start_fleet, mail, state):
    """The crash is simulated, by writing an erased key's earlier record again."""
    turns = []
    mail.rest = lambda turn: turns.append(turn) or Rest(None)
    async with start_fleet(mail.agent) as fleet:
        await mail.send(fleet, "k", 1)
        await eventually(lambda: turns and turns[-1].settled.done())
        old = turns[-1].record
        old = old if state == "running" else queued(old)
        await fleet.tasks.storage.keyed.store.put(
            record_key("mail/k"), encode_page({"mail/k": old})
        )
        await mail.send(fleet, "k", 2)
        await eventually(lambda: mail.read["k"] == [1, 2])
