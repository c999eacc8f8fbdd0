"""`fleet.actors`: where actors are listed, read and deleted, whether or not a replica is up."""

import asyncio
import builtins
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from msgspec import Struct

from covey.protocol import ConfigError, Conflict, UnknownActor, UnknownTarget, decode
from covey.protocol.errors import check_limit
from covey.protocol.members import DELETE_ACTOR, TURN
from covey.runtime.calls.ordering import check_key
from covey.runtime.durable.actors.books import read_books, write_books
from covey.runtime.durable.actors.storage import (
    ActorStorage,
    address_for,
    head_key,
    read_head,
)
from covey.runtime.durable.keyed import KeyedWork
from covey.runtime.durable.keyed_records import ACTORS
from covey.runtime.membership.node import Node


class ActorSummary(Struct, frozen=True):
    """One actor in a listing.

    Attributes:
        key: The key that names it.
        size: The size of its state, in bytes of JSON.
        changed: When it last committed, in Unix time by the server's clock.
    """

    key: str
    size: int
    changed: float


class ActorSnapshot(Struct, frozen=True):
    """An actor as it last committed.

    Attributes:
        key: The key that names it.
        state: Its state.
        timers: When each of its timers is due, in Unix time by the server's clock.
        unsent: How many of its sends are still in its outbox.
    """

    key: str
    state: Any
    timers: dict[str, float]
    unsent: int


class Actors:
    """A fleet's actors. `Fleet.actors` is one.

    Args:
        node: This process's place in the fleet.
        work: The fleet's keyed work.
        call: Makes a call, as `Fleet.call` does.
    """

    def __init__(self, node: Node, work: KeyedWork, call: Callable[..., Awaitable[Any]]) -> None:
        self._node, self._work, self._call = node, work, call
        self.storage = ActorStorage(node)

    def roles(self) -> builtins.list[str]:
        """The roles that have actors."""
        queues = self._node.registry.view.tasks.queues
        return sorted(role for role in queues if TURN + ACTORS + role in queues[role])

    async def list(self, role: str, *, prefix: str = "") -> AsyncGenerator[ActorSummary, None]:
        """A `role`'s actors whose keys begin with `prefix`, the longest unchanged first."""
        seen = set[str]()
        async with contextlib.aclosing(self._listed(role, prefix, 0)) as listed:
            async for _, actor in listed:
                if actor.key not in seen:
                    seen.add(actor.key)
                    yield actor

    async def page(
        self, role: str, *, prefix: str = "", cursor: str = "", limit: int = 50
    ) -> tuple[builtins.list[ActorSummary], str]:
        """A page of `list`, and the next page's cursor, if any. An actor that changes may recur.

        Args:
            role: The role whose actors are listed.
            prefix: What their keys begin with.
            cursor: What the page before came with.
            limit: The most that the page holds.
        """
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
            raise ConfigError(f"{cursor!r:.80} is not a cursor. Give the one a page came with.")
        check_limit(limit)
        found, last = dict[str, ActorSummary](), 0
        async with contextlib.aclosing(self._listed(role, prefix, int(cursor or 0))) as listed:
            async for revision, actor in listed:
                if len(found) == limit:
                    return [*found.values()], str(last)
                found[actor.key], last = actor, revision
        return [*found.values()], ""

    async def count(self, role: str, *, prefix: str = "") -> int:
        """How many actors a `role` has. Only those in use are read, or all with a `prefix`."""
        if prefix:
            return sum([1 async for _ in self.list(role, prefix=prefix)])
        await self._open(role)
        # An actor comes to rest as "done" only if it has a state. One in use may have none.
        kind, cursor, in_use = ACTORS + role, "", set[str]()
        resting = await self._work.tally(kind, "done")
        while True:
            page, cursor = await self._work.page(kind, state="running", cursor=cursor, limit=1024)
            names = (head_key(role, each.address.key) for each in page)
            heads = await asyncio.gather(*map(self.storage.store.get, names))
            in_use |= {head.key for head in heads if head and read_head(head.value).size}
            if not cursor:
                return resting + len(in_use)

    async def get(self, role: str, key: str, *, returns: Any = Any) -> ActorSnapshot:
        """Read an actor. Every turn that has been answered is included.

        Args:
            role: The actor's role.
            key: The actor's key.
            returns: The type that its state is read as.

        Raises:
            UnknownActor: No turn has committed on this key, or the actor was deleted.
        """
        await self._open(role)
        stored = await self.storage.read(role, check_key(key))
        if not stored.state:
            raise UnknownActor(role, key)
        books = read_books(stored.books)
        timers = {name: timer.due for name, timer in books.timers.items()}
        return ActorSnapshot(key, decode(stored.state, returns), timers, len(books.outbox))

    async def delete(self, role: str, key: str) -> bool:
        """Erase the state and timers of a `role`'s `key`, as a turn. False if it had none."""
        await self._open(role)
        name = head_key(role, check_key(key))
        while not self._node.registry.view.workers(role, DELETE_ACTOR):
            stored = await self.storage.read(role, key)
            if not stored.state:
                return False
            books = read_books(stored.books)
            books.timers.clear()
            # Its next owner drops what is left. One that has it now is fenced out by the write.
            await self._work.wake(address_for(role, key))
            with contextlib.suppress(Conflict):
                await self.storage.write(role, name, stored, b"", write_books(books))
                return True
        return bool(await self._call(role, DELETE_ACTOR, key=key))

    async def _listed(
        self, role: str, prefix: str, after: int
    ) -> AsyncGenerator[tuple[int, ActorSummary], None]:
        await self._open(role)
        heads = self.storage.heads(role, check_key(prefix), after=after)
        async with contextlib.aclosing(heads):
            async for entry in heads:
                head = read_head(entry.value)
                if head.size and head.key.startswith(prefix):
                    yield entry.revision, ActorSummary(head.key, head.size, entry.time)

    async def _open(self, role: str) -> None:
        if role not in (roles := self.roles()):
            if role not in (known := self._node.registry.view.roles):
                raise UnknownTarget(role, {*known, *roles})
            raise ConfigError(f"{role} has no actors. Start it with `Agent({role!r}, actor=...)`.")
        await self.storage.open()
