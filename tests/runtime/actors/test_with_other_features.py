"""Actors together with tenants' caps, plain roles and a crash of the server."""

import asyncio

import pytest

from covey.protocol import ConfigError
from covey.runtime import Agent, Context, RoleConfig
from covey.runtime.durable.actors import host
from covey.runtime.durable.actors.storage import address_for
from covey.runtime.durable.keyed_storage import record_key
from covey.runtime.durable.pages import encode_page
from covey.runtime.launcher.config import FleetConfig
from tests.support import eventually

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
