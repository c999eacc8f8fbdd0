"""LangGraph's long-term memory, kept by a fleet."""

import asyncio
import heapq
import math
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
import numpy as np
from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    ensure_embeddings,
    get_text_at_path,
    validate_op_namespace,
)

from covey import runtime
from covey.protocol import ConfigError, Conflict, CoveyError, check_name, key_token
from covey.runtime import BlockingFleet, Entry, Fleet
from covey.runtime.core.bridge import on, wait
from covey.runtime.storage.writes import InDoubt
from covey.workflows.fleet.saver import JetStreamSaver
from covey.workflows.langgraph.matching import fits, is_under
from covey.workflows.langgraph.serializer import SafeSerializer
from covey.workflows.log.records import Stored, pack

_FORMAT = 1
_SWEEP_MINUTES = 10
_serializer = SafeSerializer()

Vectors = list[list[float]]


class StoredItem(Stored):
    namespace: tuple[str, ...]
    key: str
    value: tuple[str, bytes]
    created: float
    updated: float
    ttl: float | None  # in seconds from when the entry was written
    vectors: list[bytes]  # of unit length, in 32-bit floats

    def fields(self) -> dict[str, Any]:
        return {
            "namespace": self.namespace,
            "key": self.key,
            "value": _serializer.loads_typed(self.value),
            "created_at": datetime.fromtimestamp(self.created, UTC),
            "updated_at": datetime.fromtimestamp(self.updated, UTC),
        }


_read_item = msgspec.msgpack.Decoder(StoredItem).decode


class _Found(NamedTuple):
    entry: Entry
    item: StoredItem


def _key(namespace: tuple[str, ...], key: str) -> str:
    """No label's token is a bare "=", so a key is never taken for a deeper namespace."""
    return ".".join([*map(key_token, namespace), "=", key_token(key)])


def _unit(vector: list[float]) -> Any:
    array = np.asarray(vector, "<f4")
    return array / (np.linalg.norm(array) or np.float32(1))


class Store(BaseStore):
    """A LangGraph store, which every process of the fleet shares.

    Args:
        fleet: What `connect` or `launch` returned.
        name: Stores with different names share nothing.
        index: For semantic search: `embed`, `dims` and the `fields` to embed.
        ttl: `default_ttl` in minutes, `refresh_on_read` and `sweep_interval_minutes`.

    Raises:
        InvalidGraph: `fleet` is not a fleet.
    """

    supports_ttl = True

    def __init__(
        self,
        fleet: Fleet | BlockingFleet,
        name: str = "langgraph",
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
    ) -> None:
        self._fleet, self._name = JetStreamSaver(fleet).fleet, check_name(name, "store")
        self.index_config, self.ttl_config = index, ttl
        self.embeddings = ensure_embeddings(index.get("embed")) if index else None
        self._swept = -math.inf

    def _texts(self, op: Op) -> list[str]:
        """What `op` needs the vectors of."""
        validate_op_namespace(op)
        if self.index_config and isinstance(op, SearchOp) and op.query:
            return [op.query]
        if not (self.index_config and isinstance(op, PutOp) and op.value) or op.index is False:
            return []
        paths = (self.index_config.get("fields") or ["$"]) if op.index is None else op.index
        return [text for path in paths for text in get_text_at_path(op.value, path)]

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """The blocking form of `abatch`, which describes `ops`."""

        def embed(op: Op) -> Vectors:
            if not ((texts := self._texts(op)) and self.embeddings):
                return []
            if isinstance(op, SearchOp):
                return [self.embeddings.embed_query(texts[0])]
            return self.embeddings.embed_documents(texts)

        ops = list(ops)
        return wait(self._perform(ops, list(map(embed, ops))), self._fleet.loop)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Carry out `ops`. Reads see the store as it was before the batch's writes."""

        async def embed(op: Op) -> Vectors:
            if not ((texts := self._texts(op)) and self.embeddings):
                return []
            if isinstance(op, SearchOp):
                return [await self.embeddings.aembed_query(texts[0])]
            return await self.embeddings.aembed_documents(texts)

        ops = list(ops)
        vectors = await asyncio.gather(*map(embed, ops))
        return await on(self._fleet.loop, self._perform(ops, vectors))

    async def _open(self) -> runtime.Store:
        await self._fleet.work.open()  # This learns the server's time.
        return await self._fleet.store(self._name, format=_FORMAT)

    async def _perform(self, ops: list[Op], vectors: list[Vectors]) -> list[Result]:
        store = await self._open()

        async def read(op: Op, vectors: Vectors) -> Result:
            if isinstance(op, GetOp):
                return await self._get(store, op)
            if isinstance(op, SearchOp):
                return await self._search(store, op, vectors)
            return await self._namespaces(store, op) if isinstance(op, ListNamespacesOp) else None

        results = await asyncio.gather(*map(read, ops, vectors))
        pairs = zip(ops, vectors, strict=True)
        puts = {(op.namespace, op.key): (op, v) for op, v in pairs if isinstance(op, PutOp)}
        await asyncio.gather(*(self._put(store, *put) for put in puts.values()))
        return results

    def _alive(self, entry: Entry | None) -> _Found | None:
        if entry is None:
            return None
        item = _read_item(entry.value)
        age = self._fleet.tasks.storage.age_of(entry.time)
        has_expired = item.ttl is not None and age >= item.ttl
        return None if has_expired else _Found(entry, item)

    async def _scan(self, store: runtime.Store, prefix: Iterable[str]) -> AsyncIterator[_Found]:
        async with aclosing(store.scan(".".join([*map(key_token, prefix), ">"]))) as entries:
            async for entry in entries:
                if found := self._alive(entry):
                    yield found

    async def _renew(self, store: runtime.Store, found: _Found) -> None:
        if found.item.ttl is not None:
            with suppress(Conflict, InDoubt):  # Whoever wrote meanwhile has renewed it.
                await store.put(found.entry.key, found.entry.value, expect=found.entry.revision)

    async def _get(self, store: runtime.Store, op: GetOp) -> Item | None:
        if not (found := self._alive(await store.get(_key(op.namespace, op.key)))):
            return None
        if op.refresh_ttl:
            await self._renew(store, found)
        return Item(**found.item.fields())

    async def _search(self, store: runtime.Store, op: SearchOp, query: Vectors) -> list[SearchItem]:
        wanted, size = _unit(query[0]) if query else None, op.offset + op.limit
        best: dict[str, tuple[float, float, _Found]] = {}

        def top() -> list[tuple[float, float, _Found]]:
            return heapq.nlargest(size, best.values(), key=lambda ranked: ranked[:2])

        async for found in self._scan(store, op.namespace_prefix):
            item, score = found.item, -math.inf
            best.pop(found.entry.key, None)  # It was overwritten during the scan.
            if op.filter and not fits(_serializer.loads_typed(item.value), op.filter):
                continue
            if wanted is not None and item.vectors:
                if len(item.vectors[0]) != wanted.nbytes:
                    raise ConfigError(
                        f"The item {item.key!r} was embedded by a model of another size. "
                        "Put it again, or search with that model."
                    )
                score = max(float(np.frombuffer(v, "<f4") @ wanted) for v in item.vectors)
            best[found.entry.key] = score, item.updated, found
            if len(best) > 2 * size + 64:
                best = {ranked[2].entry.key: ranked for ranked in top()}
        page = top()[op.offset :]
        if op.refresh_ttl:
            await asyncio.gather(*(self._renew(store, found) for *_, found in page))
        return [
            SearchItem(**found.item.fields(), score=score if score > -math.inf else None)
            for score, _, found in page
        ]

    async def _namespaces(
        self, store: runtime.Store, op: ListNamespacesOp
    ) -> list[tuple[str, ...]]:
        conditions = op.match_conditions or ()
        prefix = next((c.path for c in conditions if c.match_type == "prefix"), ())
        namespaces = {
            found.item.namespace[: op.max_depth]
            async for found in self._scan(store, takewhile(lambda label: label != "*", prefix))
            if all(is_under(found.item.namespace, condition) for condition in conditions)
        }
        return sorted(namespaces)[op.offset : op.offset + op.limit]

    async def _put(self, store: runtime.Store, op: PutOp, vectors: Vectors) -> None:
        key, now = _key(op.namespace, op.key), self._fleet.work.now()
        if op.value is None:
            await store.purge(key)
            return
        value, old = _serializer.dumps_typed(dict(op.value)), self._alive(await store.get(key))
        ttl = None if op.ttl is None else op.ttl * 60
        units = [_unit(vector).tobytes() for vector in vectors]
        created = old.item.created if old else now
        await store.put(
            key, pack(StoredItem(op.namespace, op.key, value, created, now, ttl, units))
        )
        minutes = (self.ttl_config or {}).get("sweep_interval_minutes") or _SWEEP_MINUTES
        if ttl is not None and now > self._swept + 60 * minutes:
            self._swept = now
            self._fleet.services.spawn(self._sweep_quietly())

    async def _sweep(self) -> int:
        store, erased = await self._open(), 0
        async with aclosing(store.scan()) as entries:
            async for entry in entries:
                if not self._alive(entry):
                    await store.purge(entry.key, before=entry.revision + 1)
                    erased += 1
        return erased

    async def _sweep_quietly(self) -> None:
        with suppress(CoveyError):  # The next sweep will try again.
            await self._sweep()

    def asweep_ttl(self) -> Coroutine[Any, Any, int]:
        """Erase expired items now, and say how many. Reads never show them in any case."""
        return on(self._fleet.loop, self._sweep())

    def sweep_ttl(self) -> int:
        """The blocking form of `asweep_ttl`."""
        return wait(self._sweep(), self._fleet.loop)
