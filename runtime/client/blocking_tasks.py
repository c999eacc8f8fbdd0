"""Handles for code with no event loop. Each method is its async twin's, returning when done."""

import builtins
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from covey.runtime.durable.handles import Batch, Task
from covey.runtime.durable.status import QueueStatus, TaskStatus

if TYPE_CHECKING:
    from covey.runtime.client.blocking import BlockingFleet


class BlockingTask:
    def __init__(self, fleet: "BlockingFleet", task: Task) -> None:
        self._fleet, self._task, self.id = fleet, task, task.id

    def __repr__(self) -> str:
        return repr(self._task)

    def result(self, timeout: float | None = None) -> Any:
        return self._fleet.run(self._task.result(timeout))

    def status(self) -> TaskStatus:
        return self._fleet.run(self._task.status())

    def payload(self) -> Any:
        return self._fleet.run(self._task.payload())

    def follow(self) -> Iterator[TaskStatus]:
        return self._fleet.iterate(self._task.follow())

    def cancel(self) -> bool:
        return self._fleet.run(self._task.cancel())

    def retry(self) -> bool:
        return self._fleet.run(self._task.retry())


class BlockingBatch:
    def __init__(self, fleet: "BlockingFleet", batch: Batch) -> None:
        self._fleet, self._batch, self.prefix = fleet, batch, batch.prefix

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, index: int) -> BlockingTask:
        return BlockingTask(self._fleet, self._batch[index])

    def __iter__(self) -> Iterator[BlockingTask]:
        return (BlockingTask(self._fleet, task) for task in self._batch)

    def results(self, *, return_exceptions: bool = False) -> Iterator[Any]:
        runs = self._fleet.iterate(self._batch.runs(return_exceptions=return_exceptions))
        return (result for run in runs for result in run)


class BlockingTasks:
    def __init__(self, fleet: "BlockingFleet") -> None:
        self._fleet, self._tasks = fleet, fleet.fleet.tasks

    def list(self, **filters: Any) -> Iterator[TaskStatus]:
        return self._fleet.iterate(self._tasks.list(**filters))

    def queues(self) -> builtins.list[QueueStatus]:
        return self._fleet.run(self._tasks.queues())

    def retry(self, *, dry_run: bool = False, **filters: Any) -> int:
        return self._fleet.run(self._tasks.retry(dry_run=dry_run, **filters))

    def cancel(self, *, dry_run: bool = False, **filters: Any) -> int:
        return self._fleet.run(self._tasks.cancel(dry_run=dry_run, **filters))

    def pause(self, role: str) -> None:
        self._fleet.run(self._tasks.pause(role))

    def resume(self, role: str) -> None:
        self._fleet.run(self._tasks.resume(role))

    def configure(self, *, keep: float | None = None, max_bytes: int | None = None) -> None:
        self._fleet.run(self._tasks.configure(keep=keep, max_bytes=max_bytes))
