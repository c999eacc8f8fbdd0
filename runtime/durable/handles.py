"""What `submit` and `submit_many` return."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import groupby
from typing import Any, Generic

from covey.protocol import CallTimeout, CoveyError, Deadlock, InvalidPayload, decode, encode
from covey.protocol.limits import MAX_KEY, MIB
from covey.protocol.payloads import Decode
from covey.runtime.core.job import current_job
from covey.runtime.core.results import Result
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.errors import UnknownTask
from covey.runtime.durable.pages import Records
from covey.runtime.durable.records import TaskOptions, WorkRecord, place
from covey.runtime.durable.status import TaskStatus
from covey.runtime.durable.submitting import SubmitBatch, check_id, check_keyed

# How far bulk submission runs ahead of the server, and `results` ahead of its reader.
_BATCHES_AHEAD, _BYTES_AHEAD, _PAGES_AHEAD = 16, 32 * MIB, 16
_LONGEST_NUMBER = 20


class Task(Generic[Result]):
    """A stored task. Dropping the handle, or giving up on its result, leaves the task as it is.

    `Fleet.submit` and `Fleet.task` make one.

    Args:
        tasks: The fleet's tasks.
        id: The task's id.
        key: Where its record is.
        read: Decodes its result.
        created: Whether the submission that gave this handle made the task, rather than found it.
    """

    __slots__ = ("_key", "_read", "_tasks", "created", "id")

    def __init__(
        self, tasks: Tasks, id: str, key: str, read: Decode, created: bool = False
    ) -> None:
        self._tasks, self.id, self._key, self._read = tasks, id, key, read
        self.created = created

    def __repr__(self) -> str:
        return f"Task({self.id!r})"

    async def result(self, timeout: float | None = None) -> Result:
        """Wait until the task has finished, and return what its handler returned.

        Args:
            timeout: How many seconds to wait. The task carries on after that.

        Raises:
            CallTimeout: The task has not finished yet.
            Deadlock: An actor's turn awaits a task that needs the key which that turn holds.
            RemoteError: It is a dead letter. This, or another error, is what a call would raise.
            TaskCancelled: It was cancelled.
            UnknownTask: It has expired.
        """
        record = self._tasks.storage.table.done(self._key)
        if record is None:
            try:
                record = await asyncio.wait_for(self._until(_awaiting(self._tasks)), timeout)
            except TimeoutError:
                raise CallTimeout(
                    f"The task {self.id!r} has not finished yet, and carries on. Wait again."
                ) from None
        return await _outcome(self._tasks, self.id, record, self._read)  # type: ignore[no-any-return]

    async def status(self) -> TaskStatus:
        """Read where the task stands now. Raises UnknownTask if it has expired."""
        return self._tasks.status_of(self.id, await self._record())

    async def payload(self) -> Any:
        """What was submitted; None once the task is done or cancelled, when that is erased."""
        data = await self._tasks.storage.load((await self._record()).payload)
        return decode(data) if data else None

    async def follow(self) -> AsyncGenerator[TaskStatus, None]:
        """The status now and as it changes, until the task finishes. A brief one may be missed."""
        record = await self._record()
        yield self._tasks.status_of(self.id, record)
        while not record.finished:
            record = await self._until(record.__ne__)
            yield self._tasks.status_of(self.id, record)

    async def cancel(self) -> bool:
        """Cancel it, and its handler if it is running. False if it had already finished."""
        return bool(await self._tasks.cancel(ids=[self.id]))

    async def retry(self) -> bool:
        """Queue a dead letter again, with all its retries. False if it is not one."""
        return bool(await self._tasks.retry(ids=[self.id]))

    async def reschedule(self, delay: float) -> bool:
        """Make it due `delay` seconds from now. False if it is running or has finished."""
        return bool(await self._tasks.reschedule(delay, ids=[self.id]))

    async def _record(self) -> WorkRecord:
        (record,) = (await self._tasks.read([self.id])).values()
        return record

    async def _until(self, satisfied: Callable[[WorkRecord], object]) -> WorkRecord:
        if record := (await self._tasks.watcher.until([self._key], satisfied)).get(self._key):
            return record
        raise UnknownTask(self.id)


class Batch:
    """Tasks that were submitted together, in order. Numbered ones take a byte each at most.

    `Fleet.submit_many` makes one.

    Args:
        tasks: The fleet's tasks.
        prefix: What the ids of numbered tasks begin with.
        ids: Each task's number or id.
        keys: Where the record of an id is, if not under that id.
        read: Decodes a result.
        created: For each task, whether it was made rather than found. With None, all were.
    """

    def __init__(
        self,
        tasks: Tasks,
        prefix: str,
        ids: Sequence[int | str],
        keys: dict[str, str],
        read: Decode,
        created: Sequence[int] | None = None,
    ) -> None:
        self._created = created
        self._tasks, self.prefix, self._ids, self._keys, self._read = tasks, prefix, ids, keys, read

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Task:
        name = self._ids[index]
        created = self._created is None or bool(self._created[index])
        return Task(self._tasks, self._id(name), self._key(name), self._read, created)

    def __iter__(self) -> Iterator[Task]:
        return (self[index] for index in range(len(self)))

    async def results(self, *, return_exceptions: bool = False) -> AsyncGenerator[Any, None]:
        """Yield each result, in order.

        Args:
            return_exceptions: Yield a task's error in its place. Otherwise the first is raised.
        """
        async with aclosing(self.runs(return_exceptions=return_exceptions)) as runs:
            async for run in runs:
                for result in run:
                    yield result

    async def runs(self, *, return_exceptions: bool = False) -> AsyncGenerator[list[Any], None]:
        """As `results`, with its `return_exceptions`, in lists of those that arrive together."""
        until, ends_wait, count = self._tasks.watcher.until, _awaiting(self._tasks), 0
        pages = (list(on) for _, on in groupby(map(self._key, self._ids), lambda k: place(k)[0]))
        ahead: deque[tuple[list[str], asyncio.Future[Records]]] = deque()
        try:
            while True:
                while len(ahead) < _PAGES_AHEAD and (keys := next(pages, None)):
                    ahead.append((keys, until(keys, ends_wait)))
                if not ahead:
                    return
                keys, first_finished = ahead.popleft()
                id, run = self._id(self._ids[count]), []
                try:
                    records = await first_finished
                    run.append(await _outcome(self._tasks, id, records.get(keys[0]), self._read))
                except CoveyError as error:
                    if not return_exceptions:
                        raise
                    run.append(error)
                else:
                    run += self._at_hand(keys[1:], records)
                if rest := keys[len(run) :]:
                    ahead.appendleft((rest, until(rest, ends_wait)))
                count += len(run)
                yield run
        finally:
            for _, unread in ahead:
                if not unread.cancel():
                    unread.exception()

    def _at_hand(self, keys: list[str], records: Records) -> Iterator[Any]:
        """The leading results that need no wait and raise nothing."""
        with suppress(InvalidPayload):
            for record in map(records.get, keys):
                if not record or record.state != "done" or not isinstance(record.result, bytes):
                    return
                yield self._read(record.result)

    def _id(self, name: int | str) -> str:
        return name if isinstance(name, str) else f"{self.prefix}-{name}"

    def _key(self, name: int | str) -> str:
        return self._keys.get(id := self._id(name), id)


async def find(tasks: Tasks, id: str, read: Decode) -> Task:
    (key,) = await tasks.read([id])
    return Task(tasks, id, key, read)


async def submit(
    tasks: Tasks,
    role: str,
    method: str,
    payload: Any,
    id: str | None,
    read: Decode,
    options: TaskOptions,
) -> Task:
    check_keyed(tasks.storage.node.registry.view, role, method, options.key)
    named = id is not None and bool(check_id(id))
    id, batch = tasks.submitter.add(role, method, encode(payload, whole=True), options, id, named)
    if error := (await asyncio.shield(batch.stored)).get(id):
        raise error.with_traceback(None)
    return Task(tasks, id, batch.keys.get(id, id), read, not named or id in batch.created)


async def submit_many(
    tasks: Tasks,
    role: str,
    method: str,
    payloads: Iterable[Any] | AsyncIterable[Any],
    prefix: str | None,
    id_of: Callable[[Any], str] | None,
    read: Decode,
    options: TaskOptions,
) -> Batch:
    check_keyed(tasks.storage.node.registry.view, role, method, options.key)
    named = prefix is not None or id_of is not None
    prefix = tasks.storage.node.services.system.token(8) if prefix is None else check_id(prefix)
    batches: deque[SubmitBatch] = deque()
    ids: list[str] = []
    keys: dict[str, str] = {}
    count = 0
    created, unconfirmed = bytearray(), deque[tuple[str, SubmitBatch]]()

    def add(payload: Any) -> bool:
        """Whether it is time to wait for the server."""
        nonlocal count
        if id_of:
            ids.append(check_id(id_of(payload)))
        elif len(prefix) > MAX_KEY - _LONGEST_NUMBER:
            check_id(f"{prefix}-{count}")
        id = ids[-1] if id_of else f"{prefix}-{count}"
        _, batch = tasks.submitter.add(
            role, method, encode(payload, whole=True), options, id, named
        )
        count += 1
        if named:
            unconfirmed.append((id, batch))
        if batches and batches[-1] is batch:
            return False
        batches.append(batch)
        return len(batches) > _BATCHES_AHEAD or sum(batch.size for batch in batches) > _BYTES_AHEAD

    async def confirm(most: int) -> None:
        while len(batches) > most:
            batch = batches.popleft()
            for error in (await asyncio.shield(batch.stored)).values():
                raise error
            keys.update(batch.keys)
            while unconfirmed and unconfirmed[0][1] is batch:
                created.append(unconfirmed.popleft()[0] in batch.created)

    try:
        if isinstance(payloads, AsyncIterable):
            async for payload in payloads:
                if add(payload):
                    await confirm(len(batches) // 2)
        else:
            for payload in payloads:
                if add(payload):
                    await confirm(len(batches) // 2)
        await confirm(0)
    except Exception as error:
        if count and not id_of:
            error.add_note(f"Some tasks may be stored. To go on, repeat with prefix={prefix!r}.")
        raise
    return Batch(
        tasks, prefix, ids if id_of else range(count), keys, read, created if named else None
    )


async def _outcome(tasks: Tasks, id: str, record: WorkRecord | None, read: Decode) -> Any:
    if record and not record.finished:
        raise Deadlock(
            f"The task {id!r} needs {record.role}[{record.options.key!r}], which the turn that "
            "awaits it holds. Do not wait for it, or use a handler that is `read_only`."
        )
    if record and record.state != "done":
        raise record.error(id)
    if not record or (result := await tasks.storage.load(record.result)) is None:
        raise UnknownTask(id)
    return read(result)


def _awaiting(tasks: Tasks) -> Callable[[WorkRecord], bool]:
    """A wait ends when its task has finished, or if the task needs the key that is held here."""
    if not (job := current_job.get()) or not job.turn:
        return _is_finished
    node, turn = tasks.storage.node, job.turn
    member = node.registry.view.members.get(node.me)
    own = member and member.role, job.request.key

    def ends_wait(record: WorkRecord) -> bool:
        is_own = not job.done and (record.role, record.options.key) == own
        return _is_finished(record) or (is_own and turn.holds_up(record.method))

    return ends_wait


def _is_finished(record: WorkRecord) -> bool:
    return bool(record.finished)
