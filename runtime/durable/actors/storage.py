"""How actors are stored. Each has a head, and a commit is one compare-and-set of that head.

A small actor is all in its head. A large one is a chain of immutable parts, which begins with a
snapshot and goes on with differences. Its head names the last part and holds the newest
differences, so the bytes that are written follow what changed.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec
from msgspec import Struct

from covey.protocol import BusError, Conflict, CoveyError, key_token
from covey.protocol.splice import Splice, splice
from covey.runtime.core.waiting import is_set_within
from covey.runtime.durable.keyed_records import ACTORS, Address, spell, spell_prefix
from covey.runtime.membership.node import Node
from covey.runtime.storage.store import Entry, Store

STORE, FORMAT = "actors", 1

_LARGEST_HEAD = 1024
# A new snapshot is written once the differences outweigh the actor by this much.
_SLACK = 64 * 1024
# Each backup that is under way has one of these keys, and writes it again and again.
BACKUPS, _BACKUP_LASTS = "backup.*", 60.0

Difference = tuple[Splice, Splice]  # Of the state, and of the books.


class ActorHead(Struct, array_like=True, gc=False):
    """The head of a deleted actor stays, or a crash of the server could bring back an older one."""

    key: str
    size: int  # Of the state. An actor with none does not exist.
    state: bytes
    books: bytes
    part: str = ""
    changes: tuple[Difference, ...] = ()
    logged: int = 0  # The size of the parts since the snapshot.


class _Part(Struct, array_like=True, gc=False):
    previous: str
    changes: tuple[Difference, ...]


class StoredActor(Struct, gc=False):
    """An actor as it was committed."""

    head: ActorHead
    revision: int
    state: bytes
    books: bytes


_encode = msgspec.msgpack.Encoder().encode
read_head = msgspec.msgpack.Decoder(ActorHead).decode
_read_part = msgspec.msgpack.Decoder(_Part).decode


def address_for(role: str, key: str) -> Address:
    return Address(ACTORS + role, key, role)


def head_key(role: str, key: str) -> str:
    return f"head.{role}.{spell(key)}.{key_token(key)}"


class ActorStorage:
    def __init__(self, node: Node) -> None:
        self._node, self.store = node, node.stores.get(STORE, format=FORMAT)
        self._opened = False
        node.connection.on_reconnect(self._forget_stream)

    async def open(self) -> None:
        if not self._opened:
            await self.store.ensure()
            self._opened = True

    async def read(self, role: str, key: str, known: StoredActor | None = None) -> StoredActor:
        """The latest commit. One that is already `known` is not put together again."""
        broken = 0
        while entry := await self.store.get(head_key(role, key)):
            if known and known.revision >= entry.revision:
                return known
            if whole := await self._join(role, entry):
                return whole
            if entry.revision == broken:  # Otherwise a new snapshot has replaced the parts.
                raise CoveyError(
                    f"The server has lost a part of the actor {key!r:.80} of {role}. "
                    "Restore a backup."
                )
            broken = entry.revision
        return StoredActor(ActorHead(key, 0, b"", b""), 0, b"", b"")

    async def take_over(self, role: str, key: str) -> StoredActor:
        """As `read`. The head is written again, which fences out an owner that was given up on."""
        while True:
            stored = await self.read(role, key)
            with contextlib.suppress(Conflict):
                head = _encode(stored.head)
                revision = await self.store.put(head_key(role, key), head, expect=stored.revision)
                return StoredActor(stored.head, revision, stored.state, stored.books)

    async def whole(self, role: str, entry: Entry) -> StoredActor:
        """The actor whose head this is, or a later commit of it."""
        return await self._join(role, entry) or await self.read(role, read_head(entry.value).key)

    async def write(
        self, role: str, name: str, old: StoredActor, state: bytes, books: bytes
    ) -> StoredActor:
        """Commit the head that is called `name`. Raises Conflict unless `old` is the latest."""
        if len(state) + len(books) <= _LARGEST_HEAD:
            head, unused = ActorHead(old.head.key, len(state), state, books), 0
        else:
            head, unused = await self._extend(role, old, state, books)
        revision = await self.store.put(name, _encode(head), expect=old.revision)
        if old.head.part and (unused or not head.part):
            await self.free_parts(role, head.key, before=unused or revision)
        return StoredActor(head, revision, state, books)

    async def free_parts(self, role: str, key: str, *, before: int) -> None:
        with contextlib.suppress(BusError):  # The next snapshot frees them.
            await self.store.purge(f"{_parts_of(role, key)}.*", before=before)

    def heads(self, role: str, prefix: str = "", *, after: int = 0) -> AsyncGenerator[Entry, None]:
        """It may give more than those whose keys begin with `prefix`."""
        pattern = ".".join(filter(None, ["head", role, spell_prefix(prefix), ">"]))
        return self.store.scan(pattern, after=after)

    async def is_backed_up_now(self, *, now: float) -> bool:
        """While this is so, an actor must keep what ties it to tasks. See `backing_up`."""
        entry = await self.store.get(BACKUPS)
        return entry is not None and now < entry.time + _BACKUP_LASTS

    async def _extend(
        self, role: str, old: StoredActor, state: bytes, books: bytes
    ) -> tuple[ActorHead, int]:
        """The next head of a large actor, and the revision of its snapshot if that is new."""
        key, previous, logged = old.head.key, old.head.part, old.head.logged
        if previous and logged < len(state) + len(books) + _SLACK:
            changes = (*old.head.changes, (splice(old.state, state), splice(old.books, books)))
            data = _encode(_Part(previous, changes))
            if len(data) <= _LARGEST_HEAD:
                return ActorHead(key, len(state), b"", b"", previous, changes, logged), 0
            logged += len(data)
        else:
            data, logged = _encode(_Part("", ((Splice(state), Splice(books)),))), 0
        part = next(self._node.ids)
        await self._node.budgets.spend("actors", len(data))
        revision = await self.store.put(f"{_parts_of(role, key)}.{part}", data)
        return ActorHead(key, len(state), b"", b"", part, (), logged), 0 if logged else revision

    async def _join(self, role: str, entry: Entry) -> StoredActor | None:
        head = read_head(entry.value)
        if not head.part:
            return StoredActor(head, entry.revision, head.state, head.books)
        found = self.store.scan(f"{_parts_of(role, head.key)}.*")
        parts = {part.key.rpartition(".")[2]: part.value async for part in found}
        chain = [_Part(head.part, head.changes)]
        while name := chain[-1].previous:
            if name not in parts:
                return None
            chain.append(_read_part(parts.pop(name)))
        state, books = bytearray(), bytearray()
        for part in reversed(chain):
            for of_state, of_books in part.changes:
                of_state.apply(state)
                of_books.apply(books)
        return StoredActor(head, entry.revision, bytes(state), bytes(books))

    def _forget_stream(self) -> None:
        self._opened = False  # The server may have come back empty.


def _parts_of(role: str, key: str) -> str:
    return f"part.{role}.{key_token(key)}"


@contextlib.asynccontextmanager
async def backing_up(store: Store, id: str) -> AsyncIterator[None]:
    """Inside the block, actors keep the sends that they deliver and the answers to their tasks.

    So a copy of the actors agrees with any copy of the tasks that was made earlier in the block.
    """
    key, over = BACKUPS.replace("*", id), asyncio.Event()

    async def renew() -> None:
        while not await is_set_within(_BACKUP_LASTS / 6, over):
            await store.put(key, b"")

    await store.put(key, b"")
    renewing = asyncio.ensure_future(renew())
    try:
        yield
    finally:
        over.set()
        await renewing
        await store.purge(key)
