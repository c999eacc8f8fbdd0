"""Real processes are killed, and a replica in the test's own process takes over."""

import asyncio
import os
import signal

import pytest

from covey.agents.chat import HandedOff, ToolCalled
from covey.runtime import FleetConfig, RoleConfig
from tests.agents import shop
from tests.agents.provider import call
from tests.agents.talking import listen, of
from tests.support import eventually


def process(role, **options):
    return FleetConfig(agents={role: RoleConfig(run=f"tests.agents.shop:{role}", options=options)})


async def test_a_kill_between_and_during_tool_calls_repeats_no_refund(
    start_fleet, provider, journal
):
    options = {**provider.options, "journal": journal.path, "limits": {"concurrency": 1}}
    remaining = call("restock") + call("email")
    provider.script = [call("refund"), asyncio.Future(), remaining, call("email"), "Refunded."]
    async with start_fleet(process("clerk", **options)) as fleet:
        talk = asyncio.create_task(listen(fleet, "clerk", "Refund my order."))
        await eventually(lambda: len(provider.requests) == 2)
        os.kill(fleet.members("clerk")[0].pid, signal.SIGKILL)  # holding the provider's one turn

        (restock,), _ = await journal.wait("restock"), await journal.wait("email")
        async with start_fleet(shop.clerk(options), name=fleet.name):
            os.kill(restock["pid"], signal.SIGKILL)
            events = await talk
    assert events[-1].reply.text == "Refunded." and len(provider.requests) == 5
    assert len(journal.read("refund")) == len(journal.read("email")) == 1
    assert [entry["key"] for entry in journal.read("restock")] == [restock["key"]] * 2
    refunded, restocked, lost, refused = provider.requests[-1].results
    assert (refunded, restocked) == ("refund done", "restock done")
    assert "lost during this call" in lost and "cannot be used again" in refused
    assert [c.attempt for c in of(ToolCalled, events) if c.name == "restock"][-1] == 2


@pytest.mark.heavy
async def test_a_killed_supervisor_goes_on_and_its_worker_does_not_start_again(
    start_fleet, provider, journal
):
    worker_done = asyncio.Future()
    provider.script = [{"next": "clerk"}, call("refund"), worker_done, {"next": "finish"}]
    clerk = shop.clerk({**provider.options, "journal": journal.path})
    async with start_fleet(process("lead", **provider.options)) as fleet:
        async with start_fleet(clerk, name=fleet.name):
            talk = asyncio.create_task(listen(fleet, "lead", "Refund my order."))
            await eventually(lambda: len(provider.requests) == 3)
            (first,) = fleet.members("lead")
            async with start_fleet(shop.lead(provider.options), name=fleet.name):
                os.kill(first.pid, signal.SIGKILL)
                await eventually(lambda: not fleet.view.holds(first))
                worker_done.set_result("Refunded.")
                events = await talk
    assert events[-1].reply.text == "Refunded." and len(provider.requests) == 4
    assert len(journal.read("refund")) == len({event.id for event in of(HandedOff, events)}) == 1
