"""Stores new tasks. Those submitted together share a ticket and a write."""

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from covey.protocol import ConfigError, CoveyError, InvalidName, Method, StorageFull
from covey.protocol.limits import MAX_KEY, MIB
from covey.protocol.members import REDUCER, TOPIC, TURN
from covey.protocol.names import check_unicode
from covey.runtime.bus.jetstream import closed
from covey.runtime.calls.ordering import needs_key
from covey.runtime.core.job import current_job
from covey.runtime.durable.errors import TaskIdInUse
from covey.runtime.durable.expiry import Sweeper
from covey.runtime.durable.pages import Records
from covey.runtime.durable.records import PAGE, TaskOptions, WorkRecord, alias, digest, place
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.membership.view import View

_AT_ONCE = 16
_BATCH_BYTES = 4 * MIB
# What a record takes besides its payload, once it has a history.
_RECORD_BYTES = 200
# Ids on this many pages are given neighbouring keys: one write for each page, in place of three.
_SCATTERED = 4
# A process remembers its last task for this many actors.
_MOST_ACTORS = 100_000


@dataclass(slots=True, eq=False)
class SubmitBatch:
    """Tasks that are stored together. `stored` then holds the error of each that was refused."""

    role: str
    method: str
    options: TaskOptions
    trace: str
    first_number: int  # of a new page for the ids that we choose, where no worker writes yet
    stored: asyncio.Future[dict[str, CoveyError]]
    payloads: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    named: bool = False  # by the caller, so some may exist already
    keys: dict[str, str] = field(default_factory=dict)  # of the ids that are aliases
    follows: "SubmitBatch | None" = None  # the batch before it on its actor, until it is stored
    after: str = ""  # the key of the last task on its actor: before it, and then in it
    created: set[str] = field(default_factory=set)  # the ids that had no task before


def check_id(id: str) -> str:
    if not isinstance(id, str) or not 0 < len(id) <= MAX_KEY:
        raise InvalidName(f"{id!r:.80} is not a task's id. Give text of 1 to {MAX_KEY} characters.")
    return check_unicode(id, "a task's id")


def _as_offered(view: View, role: str, method: str) -> list[Method]:
    """The handler, as each replica that is ready describes it."""
    workers = view.workers(role, method)
    if method.startswith((TOPIC, REDUCER, TURN)):
        raise ConfigError(f"{method!r} is not a handler, so it cannot be a task. Name a handler.")
    return [member.methods[method] for member in workers]


def check_target(view: View, role: str, method: str, options: TaskOptions) -> None:
    offered = _as_offered(view, role, method)
    if role not in view.roles:
        raise ConfigError(f"{role} is one member, and a task goes to a role. Name its role.")
    if offered and all(handler.streams for handler in offered):
        raise ConfigError(f"{role}.{method} yields chunks. Use `stream`.")
    if options.key is None and offered and all(handler.actor for handler in offered):
        raise needs_key(role, method)


def check_keyed(view: View, role: str, method: str, key: str | None) -> None:
    """Refuse a key that would do nothing. Work that was already accepted is not checked again."""
    offered = _as_offered(view, role, method) if key is not None else ()
    if offered and not any(handler.actor for handler in offered):
        raise ConfigError(
            f"{role} has no actors, so any replica may take its tasks. Leave out `key`, use "
            f"`call` to reach one replica by key, or start it with `Agent({role!r}, actor=...)`."
        )


class Submitter:
    def __init__(self, storage: WorkStorage) -> None:
        self._storage, self._services = storage, storage.node.services
        self._open: dict[tuple[str, str, TaskOptions, str, bool], SubmitBatch] = {}
        self._prefix, self._pages = self._services.system.token(8), itertools.count(0, PAGE)
        self._limiter = asyncio.Semaphore(_AT_ONCE)
        self._sweeper = Sweeper(storage)
        # For each actor, the latest batch, or once that is stored, the key of its last task.
        self._latest: OrderedDict[tuple[str, str], SubmitBatch | str] = OrderedDict()

    def add(
        self,
        role: str,
        method: str,
        payload: bytes,
        options: TaskOptions,
        id: str | None,
        named: bool,
    ) -> tuple[str, SubmitBatch]:
        """Put a task in a batch that is stored on the next turn of the loop. Returns its id too."""
        job = current_job.get()
        tracer = self._storage.node.tracer
        trace = tracer.current() if tracer else job.request.trace if job else ""
        key = role, method, options, trace, id is None
        batch = self._open.get(key)
        if (
            batch is None
            or len(batch.payloads) >= PAGE
            or (_is_ordered(options) and self._latest.get((role, options.key or "")) is not batch)
            or batch.size >= _BATCH_BYTES
            or (id is not None and (id in batch.payloads or _begins_page(id, batch)))
        ):
            batch = self._open[key] = self._new_batch(*key[:4])
        if id is None:
            id = f"{self._prefix}-{batch.first_number + len(batch.payloads)}"
        batch.payloads[id] = payload
        batch.size += len(payload) + _RECORD_BYTES
        batch.named |= named
        return id, batch

    def _new_batch(self, role: str, method: str, options: TaskOptions, trace: str) -> SubmitBatch:
        check_target(self._storage.node.registry.view, role, method, options)
        batch = SubmitBatch(
            role, method, options, trace, next(self._pages), self._services.loop.create_future()
        )

        def ended(storing: asyncio.Task[dict[str, CoveyError]]) -> None:
            self._open.clear()  # for a batch that was cancelled before it began
            cut_short = storing.cancelled() or storing.exception()
            batch.stored.set_result(
                dict.fromkeys(batch.payloads, closed()) if cut_short else storing.result()
            )

        if _is_ordered(options):
            self._line_up(batch, (role, options.key or ""))
        self._services.spawn(self._store(batch)).add_done_callback(ended)
        return batch

    def _line_up(self, batch: SubmitBatch, actor: tuple[str, str]) -> None:
        """Each task on an actor names the one before it, since the queue keeps no order."""
        if isinstance(latest := self._latest.pop(actor, ""), str):
            batch.after = latest
        else:
            batch.follows = latest
        self._latest[actor] = batch
        if len(self._latest) > _MOST_ACTORS:
            self._latest.popitem(last=False)

        def stored(_: object) -> None:
            if self._latest.get(actor) is batch:
                self._latest[actor] = batch.after

        batch.stored.add_done_callback(stored)

    async def _store(self, batch: SubmitBatch) -> dict[str, CoveyError]:
        self._open.clear()
        if before := batch.follows:
            await asyncio.shield(before.stored)
            batch.after, batch.follows = before.after, None
        async with self._limiter:
            try:
                return await self._write(batch)
            except CoveyError as error:
                return dict.fromkeys(batch.payloads, error)

    async def _write(self, batch: SubmitBatch) -> dict[str, CoveyError]:
        await self._storage.open_queue(batch.role, batch.method)
        began = self._services.clock.monotonic()
        found = await self._find(batch) if batch.named else {}
        new = {id: payload for id, payload in batch.payloads.items() if id not in found}
        refused: dict[str, CoveyError] = {}
        try:
            if new:
                await self._admit(sum(map(len, new.values())) + _RECORD_BYTES * len(new))
                found |= await self._create(batch, new)
                batch.created |= new.keys() - found.keys()
        except StorageFull as error:
            refused = dict.fromkeys(new, error)
        is_late = self._services.clock.monotonic() - began > self._storage.settings.keep / 2
        if is_late and not await self._renew(batch.keys, new):
            return await self._write(batch)
        for id, record in found.items():
            if record.alias_of:  # another client made it one meanwhile
                return await self._write(batch)
            work = batch.role, batch.method, digest(batch.payloads[id])
            is_same = (record.role, record.method, record.digest) == work
            if not is_same or record.options.key != batch.options.key:
                refused[id] = TaskIdInUse(id, record.role, record.method)
        return refused

    async def _admit(self, size: int) -> None:
        # With no worker up, nobody else erases the tasks that have expired.
        await self._storage.node.budgets.admit("tasks", size, reclaim=self._sweeper.sweep)

    async def _find(self, batch: SubmitBatch) -> Records:
        """Settle each id's key, and return the tasks that exist, by id."""
        table, ours = self._storage.table, Records()
        if len({place(id)[0] for id in batch.payloads}) >= _SCATTERED:
            with contextlib.suppress(StorageFull):
                await self._admit(batch.size)
                numbers = enumerate(batch.payloads, batch.first_number)
                ours = {id: alias(f"{self._prefix}-{number}") for number, id in numbers}
        homes = await (table.create(ours) if ours else table.read(batch.payloads))
        batch.keys = {id: home.alias_of for id, home in homes.items() if home.alias_of}
        theirs = {id: key for id, key in batch.keys.items() if homes[id] != ours.get(id)}
        records = await table.read(theirs.values())
        if not await self._renew(theirs, [id for id, key in theirs.items() if key not in records]):
            return await self._find(batch)
        found = {id: home for id, home in homes.items() if not home.alias_of}
        return found | {id: records[key] for id, key in theirs.items() if key in records}

    async def _renew(self, keys: dict[str, str], ids: Iterable[str]) -> bool:
        """Write aliases again, so that no sweep takes them. False if one has become another's."""
        aliases = {id: alias(keys[id]) for id in ids if id in keys}
        homes = await self._storage.table.change(aliases, lambda id, old: old or aliases[id])
        return homes == aliases

    async def _create(self, batch: SubmitBatch, payloads: dict[str, bytes]) -> Records:
        """Returns, by id, what another client stored first."""
        storage, ids = self._storage, {batch.keys.get(id, id): id for id in payloads}
        blobs = await storage.set_aside({key: payloads[id] for key, id in ids.items()})
        now = storage.now()
        due = now + batch.options.delay if batch.options.delay else 0.0
        planned = {
            key: WorkRecord(
                batch.role,
                batch.method,
                digest(payloads[id]),
                now,
                blobs.get(key, payloads[id]),
                batch.options,
                batch.trace,
                due=due,
                id="" if id == key else id,
            )
            for key, id in ids.items()
        }
        if _is_ordered(batch.options):
            for key, record in planned.items():
                planned[key], batch.after = replace(record, after=batch.after), key
        records = await storage.write(planned, {})
        await storage.erase(blob for key, blob in blobs.items() if records[key].payload != blob)
        return {ids[key]: record for key, record in records.items() if record is not planned[key]}


def _is_ordered(options: TaskOptions) -> bool:
    return options.key is not None and not options.delay


def _begins_page(id: str, batch: SubmitBatch) -> bool:
    return place(id)[1] == 0 and place(next(reversed(batch.payloads)))[1] == PAGE - 1
