"""A small kind of keyed work: each key has an inbox, and stores a value for each input in it."""

import asyncio
import json
import zlib

from covey.runtime.durable.keyed import Address, Rest

KIND, KEYS = "ledger", "abcd"
SHARED_TOKEN = "was given a fencing token that another lease had"
OVERLAP = "had two turns at once, though neither's holder was lost"


async def stores(fleet):
    return await fleet.store("inboxes", history=True), await fleet.store("ledgers")


async def ledger(fleet, key):
    """The value of each input that has been dealt with, and the revision that holds them."""
    entry = await (await stores(fleet))[1].get(key)
    return (json.loads(entry.value), entry.revision) if entry else ({}, 0)


async def deliver(fleet, role, key, name, delay):
    """An input with a delay waits for the key's alarm."""
    inboxes, _ = await stores(fleet)
    await fleet.work.open()
    data = json.dumps([name, fleet.work.now() + delay if delay else 0]).encode()
    tenant = "a" if zlib.crc32(name.encode()) % 3 == 0 else ""
    await fleet.work.deliver(
        Address(KIND, key, role, tenant=tenant), lambda: inboxes.put(key, data)
    )


async def result(fleet, key, name):
    while name not in (done := (await ledger(fleet, key))[0]):
        await asyncio.sleep(0.5)
    return done[name]


class Ledgers:
    """Runs every replica's turns, and so can see whether their leases exclude each other."""

    def __init__(self, step, is_alive):
        self._step, self._is_alive = step, is_alive
        self._leases, self._active = {}, []
        self.violations = {}

    async def turn(self, turn, ctx):
        key, claim = turn.address.key, turn.record.claim
        if self._leases.setdefault((key, turn.token), claim) != claim:
            self.violations.setdefault(SHARED_TOKEN, []).append(key)
        rivals = [other for held, other in self._active if held == key]
        if self._is_alive(claim) and any(map(self._is_alive, rivals)):
            self.violations.setdefault(OVERLAP, []).append(key)
        self._active.append((key, claim))
        try:
            return await self._read_inbox(turn, ctx.fleet, key)
        finally:
            self._active.remove((key, claim))

    async def _read_inbox(self, turn, fleet, key):
        inboxes, ledgers = await stores(fleet)
        (done, revision), later = await ledger(fleet, key), []
        for name, due in [json.loads(entry.value) async for entry in inboxes.scan(key)]:
            if name in done:
                continue
            if due > fleet.work.now():
                later.append(due)
                continue
            if turn.stopping:
                return Rest(more=True)
            done[name] = await self._step(name)
            revision = await ledgers.put(key, json.dumps(done).encode(), expect=revision)
            await turn.progressed()
        return Rest("paused", alarm=min(later)) if later else Rest()
