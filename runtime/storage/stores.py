"""A process's stores, and the names that keep users' stores apart from covey's own."""

from contextlib import aclosing
from functools import partial
from itertools import takewhile
from typing import Any

from covey.protocol import ConfigError, Conflict, StorageFull, Subjects, check_name
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.direct import StoredMessage
from covey.runtime.storage.budgets import Budgets, kind_of
from covey.runtime.storage.entries import TOMBSTONE, check_pattern
from covey.runtime.storage.store import Store, as_bytes

# covey 0.1 gave plain names to its own stores and to users' alike, and both keep them. So this
# list is closed: a later store of covey's gets a prefix, as does a user's that is named like these.
_FIRST_STORES = frozenset(
    [
        "blobs",
        "credibility",
        "decisions",
        "events",
        "providers",
        "queue",
        "runs",
        "tasks",
        "threads",
        "vertices",
        "view",
    ]
)
# Accepted work can write any amount to these. It adds only a little to the others.
_GROWING_STORES = ("blobs", "threads", "vertices")


def _is_reserved(name: str) -> bool:
    return name in _FIRST_STORES or name.startswith("graph-")


def own_name(name: str) -> str:
    """What one of covey's stores is called on the server. No user's name has a tilde."""
    return name if _is_reserved(check_name(name, "store")) else f"own~{name}"


def users_name(name: str) -> str:
    """What a user's store is called on the server."""
    return f"user~{name}" if _is_reserved(check_name(name, "store")) else name


class _BudgetedStore(Store):
    """A store whose writes are refused before they can fill the server."""

    def __init__(self, budgets: Budgets, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._kind = kind_of(self.name)
        # A user's write is new work. covey admits its own work before it begins to write.
        self._charge = budgets.admit if self._kind == "stores" else budgets.spend

    async def put(self, key: str, value: bytes, **options: Any) -> int:
        value = value if type(value) is bytes else as_bytes(value)
        await self._charge(self._kind, len(value))
        return await super().put(key, value, **options)


class _UsersStore(_BudgetedStore):
    """Keeps a tombstone for each erased key, so that no crash brings back a replaced value."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._discards.lasting = True

    async def count(self, pattern: str = ">") -> int:
        if self.history:
            return await super().count(pattern)
        await self._discards.stored(check_pattern(pattern))
        pages = self._reader.pages(self._values + pattern)
        return sum([TOMBSTONE not in found.headers async for page in pages for found in page])

    async def purge(self, pattern: str, *, before: int | None = None) -> None:
        if self.history:
            await super().purge(pattern, before=before)
            return
        # What is written from here on counts as written after the purge.
        end = (await self._reader.info())["state"]["last_seq"] + 1 if before is None else before
        async with aclosing(self._reader.pages(self._values + check_pattern(pattern))) as pages:
            async for page in pages:
                await self._bury([m for m in page if m.sequence < end])
                if page[-1].sequence >= end:
                    break
        await self._parts.collect()
        await self._drop_oldest_tombstones()

    async def _bury(self, messages: list[StoredMessage]) -> None:
        doomed = {m.subject.removeprefix(self._values): m for m in messages}
        doomed = {key: m for key, m in doomed.items() if TOMBSTONE not in m.headers}
        writes = [self._discards.add(key, m.sequence) for key, m in doomed.items()]
        await self._discards.stored(">")
        for (key, message), write in zip(doomed.items(), writes, strict=True):
            error = write.exception()
            if isinstance(error, StorageFull):
                await self._purge(key, message.sequence + 1)
            elif error and not isinstance(error, Conflict):  # The other write came after this.
                raise error

    async def _drop_oldest_tombstones(self) -> None:
        """One with nothing else before it is not needed, since `trim` takes what it replaced."""
        passed = 0
        async with aclosing(self._reader.pages(self._subjects.stored(self.name, "*.>"))) as pages:
            async for page in pages:
                tombstones = list(takewhile(lambda found: TOMBSTONE in found.headers, page))
                passed = tombstones[-1].sequence if tombstones else passed
                if len(tombstones) < len(page):
                    break
        await jetstream.purge(self._connection, self.stream, "", passed + 1)


class Stores:
    """One `Store` for each name, so that all who use it in a process share reads and writes."""

    def __init__(self, connection: Connection, subjects: Subjects, budgets: Budgets) -> None:
        self._connection, self._subjects, self._budgets = connection, subjects, budgets
        self._stores: dict[tuple[str, int], Store] = {}
        self._opened: set[Store] = set()

    def get(self, name: str, *, format: int = 1, history: bool = False) -> Store:
        """One of covey's own stores. Its `ensure` creates the stream."""
        return self._named(own_name(name), format, history)

    async def open(self, name: str, *, format: int = 1, history: bool = False) -> Store:
        """One of covey's own stores, created on first use."""
        return await self._open(self.get(name, format=format, history=history))

    async def open_for_user(self, name: str, *, format: int, history: bool) -> Store:
        """A user's store, created on first use."""
        store = await self._open(self._named(users_name(name), format, history))
        if history and not store.history:
            raise ConfigError(
                f"The store {name!r} was created without history, so a write replaces its key. "
                "Open it without `history`, or use another name."
            )
        return store

    def _named(self, name: str, format: int, history: bool) -> Store:
        if (name, format) not in self._stores:
            is_users = not _is_reserved(name) and not name.startswith("own~")
            grows = name in _GROWING_STORES or is_users
            budgeted = _UsersStore if is_users else _BudgetedStore
            make = partial(budgeted, self._budgets) if grows else Store
            store = make(self._connection, self._subjects, name, format=format, history=history)
            self._stores[name, format] = store
        return self._stores[name, format]

    async def _open(self, store: Store) -> Store:
        if store not in self._opened:
            await store.ensure()
            self._opened.add(store)
        return store
