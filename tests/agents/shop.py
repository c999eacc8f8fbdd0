"""Roles for tests that kill real processes. The options name the provider and the journal."""

import asyncio

from covey.agents import ModelAgent, Supervisor, idempotency_key
from tests.support import Journal


def clerk(options):
    journal = Journal(options.pop("journal"))
    agent = ModelAgent("clerk", **options)

    async def effect(name, hangs=False):
        journal.write(name, key=idempotency_key())
        if hangs and len(journal.read(name)) == 1:
            await asyncio.Future()
        return f"{name} done"

    @agent.tool
    async def refund() -> str:
        return await effect("refund")

    @agent.tool
    async def restock() -> str:
        return await effect("restock", hangs=True)

    @agent.tool(at_most_once=True)
    async def email() -> str:
        return await effect("email", hangs=True)

    return agent


def lead(options):
    return Supervisor("lead", workers="clerk", **options)
