"""`fleet.tasks`: where tasks are listed, retried, cancelled and paused."""

import asyncio
import builtins
import contextlib
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
)
from typing import Any

from msgspec.structs import replace

from covey.protocol import BusError, ConfigError, CoveyError, UnknownTarget, encode
from covey.protocol.errors import check_limit
from covey.protocol.members import TURN
from covey.runtime.durable import records as changes
from covey.runtime.durable.errors import UnknownTask
from covey.runtime.durable.finding import TaskFinder
from covey.runtime.durable.keyed import KeyedWork
from covey.runtime.durable.keyed_records import ACTORS
from covey.runtime.durable.pages import Records
from covey.runtime.durable.records import LONGEST_WAIT, TaskOptions, WorkRecord
from covey.runtime.durable.status import (
    SETTLED,
    STATES,
    Filter,
    QueueCounter,
    QueueStatus,
    SettledCounter,
    State,
    TaskStatus,
    status_of,
)
from covey.runtime.durable.storage import SHORTEST_KEEP, WorkStorage
from covey.runtime.durable.submitting import Submitter, check_id
from covey.runtime.durable.watching import RecordWatcher
from covey.runtime.membership.node import Node
from covey.runtime.storage.budgets import check_budget

_BULK, _RECENT = 1024, 2000
_ASKED_BYTES = 64 * 1024


class Tasks:
    """The filters are `ids`, `prefix`, `role`, `method`, `state`, `tenant`, `error` and two ages.

    The ages are `older_than` and `newer_than`, in seconds since submission.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self.storage = WorkStorage(node)
        self.submitter, self.watcher = Submitter(self.storage), RecordWatcher(self.storage)
        self.work, self._finder = KeyedWork(self.storage), TaskFinder(self.storage)
        self._counter, self._settled = QueueCounter(), SettledCounter()
        self._counting = asyncio.Lock()

    async def list(self, /, **filters: Any) -> AsyncGenerator[TaskStatus, None]:
        """The matching tasks, roughly oldest first."""
        async with contextlib.aclosing(self._matching(Filter(**filters))) as pages:
            async for records in pages:
                for id, record in records.items():
                    yield self.status_of(id, record)

    async def page(
        self, /, *, cursor: str = "", limit: int = 50, latest: bool = False, **filters: Any
    ) -> tuple[builtins.list[TaskStatus], str]:
        """Up to `limit` matching tasks from `cursor` on, and the next page's cursor, if any.

        They come roughly oldest first or, with `latest`, latest change first. A task that changes
        between two pages may be on both or, with `latest`, move to the first.
        """
        check_limit(limit)
        filter, (position, _, last) = Filter(**filters), cursor.partition("/")
        if filter.role is not None:
            self._check_role(filter.role)
        await self.storage.open()
        found: dict[str, TaskStatus] = {}
        find = self._finder.latest if latest else self._finder.candidates
        async with contextlib.aclosing(find(filter, position)) as candidates:
            async for at, records in candidates:
                admitted = self._admitted(filter, records)
                ids = sorted({*admitted, last}, key=lambda id: (len(id), id), reverse=latest)
                for id in ids[ids.index(last) + 1 :] if at == position else ids:
                    if record := admitted.get(id):
                        found[id] = self.status_of(id, record)
                    if len(found) >= limit:
                        return [*found.values()], f"{at}/{id}"
        return [*found.values()], ""

    async def newest(self, /, limit: int, **filters: Any) -> builtins.list[TaskStatus]:
        """The newest matching tasks first, chosen among at least the 2,000 that changed last."""
        check_limit(limit)
        filter, table = Filter(**filters), self.storage.table
        if filter.role is not None:
            self._check_role(filter.role)
        await self.storage.open()
        if filter.prefix and (named := await table.with_prefix(filter.prefix)) is not None:
            found = [task for _, some in named for task in self._admitted(filter, some).items()]
            return [self.status_of(*task) for task in sorted(found, key=_age, reverse=True)[:limit]]
        async for after in table.store.reaching_back("*"):
            best, read = Records(), 0
            async for _, records in table.scan(after=after):
                read += len(records)
                best |= self._admitted(filter, records)
                if len(best) > limit:
                    best = dict(sorted(best.items(), key=_age)[-limit:])
            if len(best) == limit and read >= _RECENT:
                break
        return [self.status_of(*task) for task in sorted(best.items(), key=_age, reverse=True)]

    async def queues(self) -> builtins.list[QueueStatus]:
        """Every queue's depth. The first call reads all tasks; later ones, only what changed."""
        if not self.storage.settings.queues:
            return []
        await self._count_changes(self._counter)
        queues = self._counter.queues(self._node.registry.view, now=self.storage.now())
        roles = dict.fromkeys(queue.role for queue in queues)
        flows = {role: await self.storage.queue.flows(role) for role in roles}
        for queue in queues:
            tenants = {flow.tenant for flow in flows[queue.role] if flow.method == queue.method}
            queue.tenants = len(tenants - {""})
            if queue.method.startswith(TURN):
                queue.method = queue.method.removeprefix(TURN)
                await self.work.count(queue.method, queue)
                if queue.method == ACTORS + queue.role:  # A loaded actor is mostly idle.
                    queue.method, queue.loaded, queue.running = "actors", queue.running, 0
        return queues

    async def counts(self, role: str | None = None) -> dict[State, int]:
        """How many tasks a `role`, or the fleet, has in each state. It reads as `queues` does."""
        if role is not None:
            self._check_role(role)
        if self.storage.settings.queues:
            await self._count_changes(self._counter, self._settled)
        view, now = self._node.registry.view, self.storage.now()
        queues = [q for q in self._counter.queues(view, now=now) if role in (None, q.role)]
        settled = self._settled.counts(expired_before=now - view.tasks.keep)
        return {
            state: sum(n for (of, its), n in settled.items() if its == state and role in (None, of))
            if state in SETTLED
            else sum(getattr(queue, state) for queue in queues)
            for state in STATES
        }

    async def retry(self, /, *, dry_run: bool = False, **filters: Any) -> int:
        """Queue the matching dead letters again, and return how many."""
        filter = Filter(**{**filters, "state": filters.get("state") or "failed"})
        return await self._in_bulk(filter, _is_dead, None if dry_run else self._requeue)

    async def cancel(self, /, *, dry_run: bool = False, **filters: Any) -> int:
        """Cancel the matching unfinished tasks, or with state="failed" discard dead letters."""
        wanted = _is_dead if filters.get("state") == "failed" else _is_open

        async def cancel(records: Records) -> int:
            return await self._withdraw([*records], wanted)

        return await self._in_bulk(Filter(**filters), wanted, None if dry_run else cancel)

    async def reschedule(self, /, delay: float, *, dry_run: bool = False, **filters: Any) -> int:
        """Make the matching delayed or queued tasks due in `delay` seconds, and return how many.

        Args:
            delay: Seconds from now.
            dry_run: Only count them.
            **filters: Which tasks.
        """
        delay = TaskOptions.of({"delay": delay}).delay
        await self.storage.open()
        due = self.storage.now() + delay

        async def move(records: Records) -> int:
            moved = 0
            while records:
                planned = {id: changes.rescheduled(r, due=due) for id, r in records.items()}
                after = await self.storage.write(planned, records)
                moved += sum(record.due == due for record in after.values())
                records = {id: r for id, r in after.items() if r.due != due and _is_waiting(r)}
            return moved

        def wanted(record: WorkRecord) -> bool:
            return _is_waiting(record) and record.due != due

        return await self._in_bulk(Filter(**filters), wanted, None if dry_run else move)

    async def pause(self, role: str) -> None:
        """Start no more of a `role`'s tasks and runs. Running ones finish, and others queue."""
        self._check_role(role)
        await self._node.registry.update_tasks(lambda old: replace(old, paused=old.paused | {role}))

    async def resume(self, role: str) -> None:
        self._check_role(role)
        await self._node.registry.update_tasks(lambda old: replace(old, paused=old.paused - {role}))

    async def configure(
        self,
        *,
        keep: float | None = None,
        max_bytes: int | None = None,
        budgets: Mapping[str, int] | None = None,
    ) -> None:
        """Set, for the whole fleet, how long finished tasks are kept and how much may be stored.

        Args:
            keep: How many seconds a finished task is kept.
            max_bytes: The budget for tasks.
            budgets: Bytes for each kind of data that is named: "tasks", "threads", "actors",
                "votes", "memory", "vertices" or "stores".

        Raises:
            ConfigError: A kind is unknown, or a value is out of range.
        """
        if keep is not None and not SHORTEST_KEEP <= keep <= LONGEST_WAIT:
            raise ConfigError(f"`keep` is {keep}. Give {SHORTEST_KEEP:g} second to ten years.")
        given = {**({} if max_bytes is None else {"tasks": max_bytes}), **(budgets or {})}
        sizes = {kind: check_budget(kind, size) for kind, size in given.items()}
        tasks = sizes.pop("tasks", 0)
        await self._node.registry.update_tasks(
            lambda old: replace(
                old,
                keep=keep or old.keep,
                max_bytes=tasks or old.max_bytes,
                budgets=old.budgets | sizes,
            )
        )

    async def budgets(self) -> dict[str, tuple[int, int]]:
        """For each kind of data, the bytes that it has stored and its budget."""
        return await self._node.budgets.report()

    async def misfit(
        self, role: str, method: str, payloads: Iterable[Any], *, cells: bool = False
    ) -> tuple[int, str] | None:
        """The index of the first payload that the handler's annotation refuses, and why.

        A replica is asked. If none answers, or a payload is large, it is left to its task to fail.
        """
        workers, done = self._node.registry.view.workers(role, method), 0
        texts = (
            data.decode() if len(data) < _ASKED_BYTES else None for data in map(encode, payloads)
        )
        with contextlib.suppress(BusError):
            while workers and (some := _up_to(_ASKED_BYTES, texts)):
                if found := await self._node.command(
                    workers[0].id, "misfit", (method, some, cells)
                ):
                    return done + found[0], found[1]
                done += len(some)
        return None

    async def reissue(self) -> int:
        """Give every unfinished task a new ticket, as restored tasks need. Returns how many."""

        async def post(records: Records) -> int:
            await self.storage.queue.post(records, now=self.storage.now())
            return len(records)

        return await self._in_bulk(Filter(), _is_open, post)

    async def reindex(self) -> None:
        """List every finished task in the index, as tasks from before it existed need."""
        await self.storage.open()
        finished = Records()
        async for _, records in self.storage.table.scan():
            finished |= records
            if len(finished) >= _BULK:
                await self.storage.index.add(finished)
                finished = {}
        await self.storage.index.add(finished)

    async def read(self, ids: Collection[str]) -> Records:
        """These tasks' records, by key."""
        await self.storage.open()
        homes = await self.storage.table.read(map(check_id, ids))
        keys = {id: home.alias_of for id, home in homes.items() if home.alias_of}
        records = {id: home for id, home in homes.items() if id not in keys}
        records |= await self.storage.table.read(keys.values())
        for id in ids:
            if keys.get(id, id) not in records:
                raise UnknownTask(id)
        return records

    def status_of(self, key: str, record: WorkRecord) -> TaskStatus:
        return status_of(key, record, self._node.registry.view, now=self.storage.now())

    async def _count_changes(self, *counters: QueueCounter | SettledCounter) -> None:
        await self.storage.open()
        async with self._counting:
            after = min(counter.revision for counter in counters)
            async for page, records in self.storage.table.scan(after=after):
                for counter in counters:
                    if page.revision > counter.revision:
                        counter.note(page.key, page.revision, [*records.values()])

    async def _requeue(self, records: Records) -> int:
        now = self.storage.now()
        planned = {id: changes.retried(record, now=now) for id, record in records.items()}
        after = await self.storage.write(planned, records)
        return sum(record.turn > records[id].turn for id, record in after.items())

    async def _withdraw(self, ids: builtins.list[str], wanted: Callable[[WorkRecord], bool]) -> int:
        now, before = self.storage.now(), Records()

        def cancel(id: str, record: WorkRecord | None) -> WorkRecord | None:
            if not record or not wanted(record):
                return None
            before[id] = record
            return changes.cancelled(record, now=now)

        found = await self.storage.table.read(ids)
        await self.storage.index.add(
            {id: changes.cancelled(r, now=now) for id, r in found.items() if wanted(r)}
        )
        after = await self.storage.table.change(ids, cancel)
        gone = [r for id, r in before.items() if id in after and after[id].state == "cancelled"]
        await self.storage.erase(record.payload for record in gone)
        owners = {record.claim.member for record in gone if record.claim}
        await asyncio.gather(*(self._nudge(owner, [*before]) for owner in sorted(owners)))
        return len(gone)

    async def _nudge(self, owner: str, ids: builtins.list[str]) -> None:
        with contextlib.suppress(CoveyError):  # it also checks by itself, a little later
            await self._node.command(owner, "check_leases", ids)

    async def _in_bulk(
        self,
        filter: Filter,
        wanted: Callable[[WorkRecord], bool],
        act: Callable[[Records], Awaitable[int]] | None,
    ) -> int:
        count, chosen = 0, Records()
        async for records in self._matching(filter):
            chosen.update((id, record) for id, record in records.items() if wanted(record))
            if len(chosen) >= _BULK:
                count += await act(chosen) if act else len(chosen)
                chosen = {}
        return count + (await act(chosen) if act else len(chosen))

    async def _matching(self, filter: Filter) -> AsyncGenerator[Records, None]:
        if filter.role is not None:
            self._check_role(filter.role)
        await self.storage.open()
        if filter.ids is not None:
            yield self._admitted(filter, await self.read(filter.ids))
            return
        seen = set[str]()
        async with contextlib.aclosing(self._finder.candidates(filter, seen=seen)) as candidates:
            async for _, records in candidates:
                yield self._admitted(filter, records)

    def _admitted(self, filter: Filter, records: Records) -> Records:
        view, now = self._node.registry.view, self.storage.now()
        return {id: r for id, r in records.items() if filter.admits(id, r, view, now=now)}

    def _check_role(self, role: str) -> None:
        view = self._node.registry.view
        if role not in (known := {*view.roles, *view.tasks.queues, *view.tasks.paused}):
            raise UnknownTarget(role, known)


def _up_to(size: int, texts: Iterator[str | None]) -> builtins.list[str | None]:
    taken = []
    for text in texts:
        taken.append(text)
        if (size := size - len(text or "") - 16) < 0:
            break
    return taken


def _age(task: tuple[str, WorkRecord]) -> tuple[float, int, str]:
    """Tasks that were submitted together have keys that count up."""
    key, record = task
    return record.submitted, len(key), key


def _is_open(record: WorkRecord) -> bool:
    return not record.finished


def _is_waiting(record: WorkRecord) -> bool:
    return record.state == "queued"


def _is_dead(record: WorkRecord) -> bool:
    return record.state == "failed"
