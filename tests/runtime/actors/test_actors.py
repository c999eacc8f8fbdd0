"""Actors' turns, timers and sends, on replicas in this process."""

import asyncio
from dataclasses import dataclass, field

import pytest

from covey.protocol import (
    ActorMismatch,
    ConfigError,
    InvalidPayload,
    RemoteError,
    StorageFull,
    UnknownActor,
)
from covey.runtime import Agent, Context
from covey.runtime.durable.actors import host, metrics, outbox
from covey.runtime.worker.misfits import actor_misfits
from tests.support import eventually


@dataclass
class Case:
    messages: list[str] = field(default_factory=list)


class Desk:
    """A support agent and a mailer, with what a test needs to steer them."""

    def __init__(self):
        self.support, self.mailer = support, mailer = Agent("support", actor=Case), Agent("mailer")
        self.mailed, self.gate, self.entered = [], asyncio.Event(), []

        @support.handler
        async def say(text: str, ctx: Context[Case]) -> int:
            ctx.actor.messages.append(text)
            if text.startswith("mail"):
                ctx.send("mailer", "mail", text)
            if text.startswith("hold"):
                self.entered.append(text)
                await self.gate.wait()
            if text.endswith("!") and not self.gate.is_set():
                self.entered.append(text)
                raise ValueError(text)
            return len(ctx.actor.messages)

        @support.handler
        def remind(when: tuple[str, float | None], ctx: Context[Case]) -> None:
            text, after = when
            if after is None:
                ctx.cancel_timer("reminder")
            else:
                ctx.set_timer("reminder", text, after=after, method="say")

        @support.handler(read_only=True)
        async def read(ctx: Context[Case]) -> list[str]:
            return ctx.actor.messages

        @support.handler
        async def spoil(ctx: Context[Case]) -> None:
            ctx.actor.messages.append(7)

        @support.handler
        async def ask(keys: list[str], ctx: Context[Case]) -> None:
            await asyncio.sleep(0.05)
            if keys:
                await ctx.fleet.call("support", "ask", keys[1:], key=keys[0])

        @support.handler
        async def await_task(what: tuple[str, str | None, str, bool], ctx: Context[Case]):
            method, text, key, many = what
            if many:
                batch = await ctx.fleet.submit_many("support", method, [text], key=key)
                return [result async for result in batch.results()]
            return await (await ctx.fleet.submit("support", method, text, key=key)).result()

        @support.handler
        async def spell(text: str, ctx: Context[Case]):
            for letter in text:
                ctx.actor.messages.append(letter)
                yield letter

        @mailer.handler
        async def mail(text: str) -> None:
            self.mailed.append(text)


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
async def fleet(start_fleet, desk):
    async with start_fleet(desk.support, desk.mailer, replicas={"support": 2}) as fleet:
        yield fleet
        desk.gate.set()


def say(fleet, text, key="k", **options):
    return fleet.call("support", "say", text, key=key, **options)


def read(fleet, key="k"):
    return fleet.call("support", "read", key=key)


async def has(fleet, messages, key="k"):
    async def matches():
        return await read(fleet, key) == messages

    await eventually(matches)


async def test_turns_run_in_order_and_one_that_fails_changes_nothing(fleet, desk):
    keys = ["k", "", "a.b *>/é\n", "x" * 1024]
    counts = await asyncio.gather(*(say(fleet, str(n), key) for n in range(50) for key in keys))
    assert counts == [n + 1 for n in range(50) for _ in keys]
    with pytest.raises(RemoteError, match="mail!"):
        await say(fleet, "mail!")
    with pytest.raises(InvalidPayload, match="cannot be stored"):
        await fleet.call("support", "spoil", key="k")
    assert [c async for c in fleet.stream("support", "spell", "ab", key="k")] == ["a", "b"]
    assert await say(fleet, "mail") == 53
    await eventually(lambda: desk.mailed == ["mail"])
    for keyless in (fleet.call, fleet.submit):
        with pytest.raises(ConfigError, match="key="):
            await keyless("support", "say", "hello")


async def test_a_reader_runs_beside_a_turn_and_a_timed_out_turn_is_undone(fleet, desk):
    await say(fleet, "one")
    held = asyncio.ensure_future(say(fleet, "hold"))
    await eventually(lambda: desk.entered)
    behind = asyncio.ensure_future(say(fleet, "two"))
    assert await read(fleet) == ["one"]
    assert await say(fleet, "free", "other") == 1
    held.cancel()
    assert await behind == 2


async def test_tasks_on_a_key_keep_their_order_across_replicas(fleet):
    texts = [str(n) for n in range(50)]
    tasks = [await fleet.submit("support", "say", text, key="k") for text in texts[:10]]
    tasks += await asyncio.gather(*(fleet.submit("support", "say", t, key="k") for t in texts[10:]))
    assert [await task.result() for task in tasks] == list(range(1, 51))
    assert await read(fleet) == texts


async def test_timers_fire_once_and_can_be_moved_and_cancelled(fleet, monkeypatch):
    monkeypatch.setattr(host, "IDLE_AFTER", 0)
    for key, after in [("k", 60), ("k", 3 * 86400), ("no", 60), ("no", None), ("soon", 0.05)]:
        await fleet.call("support", "remind", ("rang", after), key=key)
    await has(fleet, ["rang"], "soon")

    async def is_at_rest():
        return not any(queue.loaded for queue in await fleet.tasks.queues())

    await eventually(is_at_rest)
    await fleet.skip(86400)
    assert await say(fleet, "first") == 1
    await fleet.skip(2 * 86400)
    await has(fleet, ["first", "rang"])
    assert await read(fleet, "no") == []
    assert (await fleet.actors.get("support", "k")).timers == {}


async def test_a_skip_waits_for_sends_that_are_not_yet_tasks(fleet, desk, monkeypatch):
    async def slow(*arguments):
        await asyncio.sleep(0.3)
        return await deliver(*arguments)

    deliver = outbox.deliver
    monkeypatch.setattr(outbox, "deliver", slow)
    await say(fleet, "mail me")
    await fleet.skip(60)
    assert desk.mailed == ["mail me"]


async def test_a_timer_that_raises_is_retried_and_then_is_a_dead_letter(fleet, desk):
    async def dead_letters():
        await fleet.skip(5)
        return [task async for task in fleet.tasks.list(state="failed")]

    await fleet.call("support", "remind", ("oh!", 0), key="k")
    (dead,) = await eventually(dead_letters)
    assert desk.entered == ["oh!"] * 4
    desk.gate.set()
    await fleet.tasks.retry(ids=[dead.id])
    await has(fleet, ["oh!"])
    assert (await fleet.actors.get("support", "k")).timers == {}


async def test_loads_turns_sends_and_timers_are_counted(start_fleet, desk):
    tables = []
    desk.support.on_start(lambda ctx: tables.append(ctx.fleet.stats.table))
    async with start_fleet(desk.support, desk.mailer) as fleet:
        await say(fleet, "mail me")
        await fleet.call("support", "remind", ("rang", 0), key="k")
        await has(fleet, ["mail me", "rang"])
        (table,) = tables
        await eventually(lambda: (table[metrics.TURNS][()], table[metrics.SENDS][()]) == ([3], [1]))
    assert table[metrics.LOADS][()] == [1]
    assert sum(table[metrics.LATENESS][()][:-1]) == 1


async def test_a_cycle_of_keys_is_a_deadlock(fleet):
    def ask(key, *others):
        return fleet.call("support", "ask", others, key=key)

    calls = ask("a", "a"), ask("b", "c", "d", "b"), ask("x", "y"), ask("y", "x")
    own, ring, *crossed = await asyncio.gather(*calls, return_exceptions=True)
    assert "Deadlock" in str(own) and "support['a'] -> support['a']" in str(own)
    assert "Deadlock" in str(ring)
    assert sorted("Deadlock" in str(outcome) for outcome in crossed) == [False, True]


async def test_awaiting_a_task_on_the_turns_own_key_is_a_deadlock(fleet):
    def await_task(*what):
        return fleet.call("support", "await_task", what, key="k")

    assert await await_task("read", None, "k", False) == []
    assert await await_task("say", "free", "other", False) == 1
    for many in (False, True):
        with pytest.raises(RemoteError, match=r"Deadlock.*support\['k'\]"):
            await await_task("say", "later", "k", many)
    await has(fleet, ["later", "later"])


async def test_actors_are_listed_read_and_deleted(fleet):
    for key in ("case-1", "case-2", "case-3", "other"):
        await say(fleet, key, key)
    with pytest.raises(RemoteError):
        await say(fleet, "no!", "case-never")
    first, cursor = await fleet.actors.page("support", prefix="case-", limit=2)
    rest, end = await fleet.actors.page("support", prefix="case-", cursor=cursor)
    assert ([a.key for a in first + rest], end) == (["case-1", "case-2", "case-3"], "")
    assert (await fleet.actors.get("support", "other", returns=Case)).state == Case(["other"])
    await fleet.call("support", "remind", ("rang", 60), key="other")
    assert [await fleet.actors.delete("support", "other") for _ in range(2)] == [True, False]
    with pytest.raises(UnknownActor):
        await fleet.actors.get("support", "other")
    assert len([actor async for actor in fleet.actors.list("support")]) == 3
    assert await say(fleet, "anew", "other") == 1
    assert (await fleet.actors.get("support", "other")).timers == {}


async def test_the_bytes_written_follow_what_changed(fleet, monkeypatch):
    store, written = type(fleet.actors.storage.store), []
    put = store.put

    async def counted(self, key, value, **options):
        written.append(len(value))
        return await put(self, key, value, **options)

    texts = ["x" * 200_000, *(f"message {n}" for n in range(100))]
    await say(fleet, texts[0])
    monkeypatch.setattr(store, "put", counted)
    for text in texts[1:]:
        await say(fleet, text)
    assert 0 < sum(written) < 100_000
    assert (await fleet.actors.get("support", "k")).state == {"messages": texts}
    await fleet.actors.delete("support", "k")
    assert await fleet.actors.storage.store.count("part.>") == 0


async def test_a_full_budget_refuses_growth_but_not_deletion(fleet):
    await say(fleet, "x" * 5000)
    await fleet.tasks.configure(budgets={"actors": 4000})
    await asyncio.gather(
        *(fleet.command(m.id, "see_view", fleet.view.sequence) for m in fleet.members())
    )
    with pytest.raises(StorageFull, match="actors"):
        await say(fleet, "more")
    assert len(await read(fleet)) == 1
    assert await fleet.actors.delete("support", "k")
    assert await say(fleet, "fits") == 1


async def test_a_changed_class_may_gain_fields_but_not_drop_data(start_fleet, desk):
    @dataclass
    class Wider(Case):
        closed: bool = False

    @dataclass
    class Narrower:
        closed: bool = False

    def serving(kind):
        async def close(ctx):
            ctx.actor.closed = True

        agent = Agent("support", actor=kind)
        agent.handler(close)
        return agent

    async with start_fleet(desk.support, replicas=0) as fleet:
        async with start_fleet(desk.support, name=fleet.name):
            await asyncio.gather(say(fleet, "kept"), say(fleet, "gone", "other"))
        assert await fleet.actors.delete("support", "other")  # It needs no replica.
        (misfit,) = [m async for m in actor_misfits(Narrower, {}, fleet, "support")]
        assert misfit.id == "k" and "$.messages" in misfit.problem
        async with start_fleet(serving(Narrower), name=fleet.name):
            await fleet.until(lambda view: view.roles["support"][0].offers("close"))
            with pytest.raises(ActorMismatch, match=r"\$\.messages"):
                await fleet.call("support", "close", key="k")
        async with start_fleet(serving(Wider), name=fleet.name):
            await fleet.call("support", "close", key="k")
        assert (await fleet.actors.get("support", "k", returns=Wider)).state == Wider(
            ["kept"], True
        )
