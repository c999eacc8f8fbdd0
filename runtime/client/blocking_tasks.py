"""Durable tasks for code with no event loop. Each method is made from its async twin."""

from collections.abc import Iterator
from typing import Any

from covey.runtime.core.bridge import Blocking, blocks, wait
from covey.runtime.core.results import Result
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.handles import Batch, Task
from covey.runtime.durable.schedules import Schedules


class BlockingTask(Blocking[Task[Result]]):
    """A `Task` whose methods return when they are done."""

    def __repr__(self) -> str:
        return repr(self._twin)

    @property
    def id(self) -> str:
        return self._twin.id

    @property
    def created(self) -> bool:
        return self._twin.created

    def result(self, timeout: float | None = None) -> Result:
        """As `Task.result`: wait up to `timeout` seconds, and return what the handler returned."""
        return wait(self._twin.result(timeout), self._loop)

    status = blocks(Task.status)
    payload = blocks(Task.payload)
    follow = blocks(Task.follow)
    cancel = blocks(Task.cancel)
    retry = blocks(Task.retry)
    reschedule = blocks(Task.reschedule)


class BlockingBatch(Blocking[Batch]):
    """A `Batch` whose methods return when they are done."""

    def __len__(self) -> int:
        return len(self._twin)

    def __getitem__(self, index: int) -> BlockingTask:
        return BlockingTask(self._twin[index], self._loop)

    def __iter__(self) -> Iterator[BlockingTask]:
        return (BlockingTask(task, self._loop) for task in self._twin)

    @property
    def prefix(self) -> str:
        return self._twin.prefix

    runs = blocks(Batch.runs)

    def results(self, *, return_exceptions: bool = False) -> Iterator[Any]:
        """As `Batch.results`. Those that are at hand together cost one thread switch."""
        return (result for run in self.runs(return_exceptions=return_exceptions) for result in run)


class BlockingTasks(Blocking[Tasks]):
    """`Fleet.tasks`, with methods that return when they are done."""

    list = blocks(Tasks.list)
    page = blocks(Tasks.page)
    newest = blocks(Tasks.newest)
    queues = blocks(Tasks.queues)
    counts = blocks(Tasks.counts)
    retry = blocks(Tasks.retry)
    cancel = blocks(Tasks.cancel)
    reschedule = blocks(Tasks.reschedule)
    pause = blocks(Tasks.pause)
    resume = blocks(Tasks.resume)
    configure = blocks(Tasks.configure)
    budgets = blocks(Tasks.budgets)


class BlockingSchedules(Blocking[Schedules]):
    """`Fleet.schedules`, with methods that return when they are done."""

    set = blocks(Schedules.set)
    get = blocks(Schedules.get)
    list = blocks(Schedules.list)
    pause = blocks(Schedules.pause)
    resume = blocks(Schedules.resume)
    trigger = blocks(Schedules.trigger, BlockingTask)
    delete = blocks(Schedules.delete)
