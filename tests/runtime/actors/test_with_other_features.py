"""Actors together with tenants' caps, plain roles, a hub, a roll and a crash of the server."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace

from covey.protocol import ConfigError
from covey.runtime import Agent, Context, RoleConfig, relay
from covey.runtime.calls.balance import pinned
from covey.runtime.durable.actors import host
from covey.runtime.durable.actors.storage import address_for
from covey.runtime.durable.keyed_storage import record_key
from covey.runtime.durable.pages import encode_page
from covey.runtime.launcher.config import FleetConfig
from covey.topologies import Star
from tests.support import eventually, observed

notes, plain = Agent("notes", actor=list[str]), Agent("plain")


@notes.handler
async def add(text: str, ctx: Context[list[str]]) -> list[str]:
    ctx.actor.append(text)
    return ctx.actor


@notes.handler
async def forward(ctx: Context[list[str]]) -> None:
    ctx.send("plain", "echo", "hello", key="k")


@plain.handler
async def echo(text: str) -> str:
    return text


async def test_a_task_that_waits_for_an_earlier_one_leaves_it_the_tenants_cap(start_fleet):
    role = RoleConfig(run=f"{__name__}:notes", tenant_concurrency=1)
    async with start_fleet(FleetConfig(agents={"notes": role}, metrics=False)) as fleet:
        await fleet.tasks.pause("notes")
        for priority, text in enumerate("abc"):
            last = await fleet.submit("notes", "add", text, key="k", tenant="t", priority=priority)
        await fleet.tasks.resume("notes")
        async with asyncio.timeout(15):
            assert await last.result() == ["a", "b", "c"]
            again = await fleet.submit("notes", "add", "d", key="other", tenant="t")
            assert await again.result() == ["d"]


async def test_a_task_with_a_key_is_refused_by_a_role_without_actors(start_fleet):
    async with start_fleet(notes, plain) as fleet:
        assert await fleet.call("plain", "echo", "hello", key="k") == "hello"
        with pytest.raises(ConfigError, match="has no actors"):
            await fleet.submit("plain", "echo", "hello", key="k")
        with pytest.raises(ConfigError, match="has no actors"):
            await fleet.submit_many("plain", "echo", ["hello"], key="k")
        with pytest.raises(ConfigError, match="has no actors"):
            await fleet.schedules.set("often", "plain.echo", "hello", every="1h", key="k")
        with pytest.raises(Exception, match="has no actors"):
            await fleet.call("notes", "forward", key="k")


async def test_calls_to_actors_take_the_topologys_edges(start_fleet):
    topology, keys = Star(hub="relay"), "abcdefgh"
    async with start_fleet(notes, relay, replicas={"notes": 2}, topology=topology) as fleet:
        async with observed(fleet) as seen:
            for key in keys:
                assert await fleet.call("notes", "add", key, key=key) == [key]
        owners = {pinned(fleet.members("notes"), key).id for key in keys}
    edges = {frozenset((sender, receiver)) for sender, receiver, _ in seen}
    assert edges == {frozenset(("relay-0", end)) for end in (fleet.id, *owners)}


async def test_a_lease_that_a_server_crash_brings_back_blocks_no_call(start_fleet, monkeypatch):
    """The crash is simulated, by writing the earlier record again."""
    async with start_fleet(notes) as fleet:
        keyed, id = fleet.tasks.storage.keyed, address_for("notes", "k").id
        await fleet.call("notes", "add", "a", key="k")
        leased = await keyed.table.read([id])
        monkeypatch.setattr(host, "IDLE_AFTER", 0)

        async def at_rest():
            return (await keyed.table.read([id]))[id].finished

        await eventually(at_rest)
        await keyed.store.put(record_key(id), encode_page(leased))
        assert await fleet.call("notes", "add", "b", key="k", timeout=5) == ["a", "b"]


TALLY = """
from dataclasses import dataclass, field
from covey.runtime import Agent

@dataclass
class Tally:
    numbers: list[int] = field(default_factory=list)
    {field}

tally = Agent("tally", actor=Tally)

@tally.handler
async def add(number: int, ctx) -> None:
    ctx.actor.numbers.append(number)
    ctx.set_timer("ring", after=0)

@tally.handler
async def ring(ctx) -> None:
    pass

@tally.handler(read_only=True)
async def numbers(ctx) -> list[int]:
    return ctx.actor.numbers
"""


async def test_old_replicas_leave_an_actor_that_gained_a_field_to_the_new(start_fleet, tmp_path):
    def running(module, field):
        (tmp_path / f"{module}.py").write_text(TALLY.format(field=field))
        path = tmp_path / f"{module}.toml"
        path.write_text(f'metrics = false\n[agents.tally]\nrun = "{module}:tally"\n')
        return path

    async with start_fleet(running("wider", "visits: int = 0")) as fleet:
        [new] = fleet.members("tally")
        ids = [replace(new, id=f"tally-{n}") for n in range(2)]
        key = next(k for k in map(str, itertools.count()) if pinned(ids, k).id != new.id)
        await fleet.call("tally", "add", 0, key=key)
        async with start_fleet(running("narrower", ""), name=fleet.name):
            await fleet.until(lambda view: len(view.workers("tally", "add")) == 2)
            assert pinned(fleet.members("tally"), key).code_version != new.code_version
            await asyncio.gather(*(fleet.call("tally", "add", n, key=key) for n in range(1, 6)))
            for number in range(6, 10):
                await (await fleet.submit("tally", "add", number, key=key, retries=0)).result()
            assert await fleet.call("tally", "numbers", key=key) == list(range(10))
