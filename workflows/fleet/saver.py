"""Threads in JetStream, where any process of the fleet can read or continue them."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from time import monotonic
from typing import Any

from covey.protocol import decode, encode, key_token
from covey.runtime import BlockingFleet, Fleet, Store
from covey.runtime.bus.connection import NoResponders, Unanswered
from covey.runtime.core.services import backoff
from covey.workflows.errors import InvalidGraph
from covey.workflows.fleet import metrics
from covey.workflows.log.records import FORMAT, Record
from covey.workflows.log.savers import Saver
from covey.workflows.log.storage import Driver, Listing, LogEntry

# Members are watched by the fleet. An outside client is given up after this many seconds without
# a connection, which lets it outlast a server restart, or without an answer.
_CLIENT_GONE, _CLIENT_SILENT = 2.0, 30.0


class _Drivers:
    """A process's drivers, and the command by which others ask after them."""

    def __init__(self) -> None:
        self.by_token: dict[str, Driver] = {}

    def __call__(self, question: Any) -> bool:
        token, stop = question
        if (driver := self.by_token.get(token)) and stop:
            driver.stop()
        return driver is not None


class JetStreamSaver(Saver):
    """Keeps threads in JetStream. Each step is one append, stored before the next step starts.

    Args:
        fleet: What `connect` or `launch` returned.
        ttl: The seconds after which an idle thread expires, unless it is paused. None keeps it.

    Raises:
        InvalidGraph: `fleet` is not a fleet, or `ttl` is not above 0.
    """

    fleet: Fleet

    def __init__(self, fleet: Fleet | BlockingFleet, *, ttl: float | None = None) -> None:
        if not isinstance(fleet, Fleet | BlockingFleet):
            raise InvalidGraph(f"{fleet!r:.80} is no fleet. Pass what connect() or launch() gives.")
        super().__init__(ttl=ttl)
        self.fleet = fleet.fleet if isinstance(fleet, BlockingFleet) else fleet
        self.loop, commands = self.fleet.loop, self.fleet.commands
        drivers = commands.get("drives") or _Drivers()
        commands.register("drives", drivers)
        assert isinstance(drivers, _Drivers)
        self.drivers = drivers.by_token

    @property
    def process(self) -> str:
        member = self.fleet.view.members.get(self.fleet.id)
        return f"{self.fleet.id}/{member.incarnation if member else ''}"

    async def _log(self) -> Store:
        return await self.fleet.stores.open("threads", format=FORMAT, history=True)

    async def index(self) -> Store:
        """Which threads there are, and which runs are under way."""
        return await self.fleet.stores.open("runs", format=FORMAT)

    async def append(self, thread_id: str, data: bytes, expect: int | None) -> int:
        return await (await self._log()).put(key_token(thread_id), data, expect=expect)

    async def last(self, thread_id: str) -> LogEntry | None:
        return await (await self._log()).get(key_token(thread_id))

    async def read(
        self, thread_id: str, after: int, *, follow: bool = False
    ) -> AsyncGenerator[LogEntry, None]:
        log = await self._log()
        entries = (log.follow if follow else log.scan)(key_token(thread_id), after=after)
        try:
            async for entry in entries:
                yield entry
        finally:
            await entries.aclose()

    async def purge(self, thread_id: str, through: int) -> None:
        index, key = await self.index(), f"thread.{key_token(thread_id)}"
        listing = await index.get(key)
        await (await self._log()).purge(key_token(thread_id), before=through + 1)
        if listing and not await self.last(thread_id):
            await index.purge(key, before=listing.revision + 1)

    async def put_listing(self, listing: Listing) -> None:
        await (await self.index()).put(f"thread.{key_token(listing.thread_id)}", encode(listing))

    async def listings(self) -> list[Listing]:
        found = [decode(e.value, Listing) async for e in (await self.index()).scan("thread.*")]
        return sorted(found, key=lambda listing: listing.created)

    async def newest_listings(self) -> AsyncGenerator[list[Listing], None]:
        """Every listing, newest first, in batches that are read only when they are asked for."""
        index, seen = await self.index(), set[str]()
        async for after in index.reaching_back("thread.*"):
            entries = index.scan("thread.*", after=after)
            found = {e.key: decode(e.value, Listing) async for e in entries if e.key not in seen}
            seen.update(found)
            yield sorted(found.values(), key=lambda listing: -listing.created)

    async def now(self) -> float:
        index = await self.index()
        await index.put("clock", b"")
        stamp = await index.get("clock")
        assert stamp
        return stamp.time

    def count(self, records: Sequence[Record]) -> None:
        metrics.count(self.fleet.stats, records)

    async def reach(self, token: str, *, stop: bool = False) -> bool:
        peer, incarnation, _ = token.split("/")
        if peer == self.fleet.id:
            return await super().reach(token, stop=stop)
        began = monotonic()
        while True:
            member = self.fleet.view.members.get(peer)
            if member and not (member.alive and member.incarnation == incarnation):
                return False
            try:
                return bool(await self.fleet.command(peer, "drives", (token, stop)))
            except Unanswered as silence:
                if member or not self.fleet.connected:
                    return not member or self.fleet.view.holds(member)
                gone = isinstance(silence, NoResponders)
                if monotonic() - began > (_CLIENT_GONE if gone else _CLIENT_SILENT):
                    return False
                await asyncio.sleep(0.1)

    async def outlive(self, token: str) -> None:
        await super().outlive(token)
        asked = 0
        while await self.reach(token):
            asked += 1
            await asyncio.sleep(backoff(asked, first=0.002, longest=0.1))
