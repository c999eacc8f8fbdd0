"""Chores that a role's first replicas do for all: recalls, delayed tickets and expiry.

Each is safe to do twice. The second replica does them a little later, in case the first is blocked.
"""

import asyncio
import math

from covey.runtime.bus.transport import BusMessage
from covey.runtime.durable.audit import Auditor
from covey.runtime.durable.expiry import Sweeper
from covey.runtime.durable.storage import WorkStorage, persistently, within
from covey.runtime.membership.view import View

_KEEPERS, _STAND_BY = 2, 1.0
# A recalled ticket may go to the lost worker's open pull, or to one that has not heard the news.
_RECALL_PAUSES = (0.0, 0.05, 0.15, 1.0)
_RELIST_EVERY, _AUDIT_EVERY = 30.0, 5.0
_SWEEP_EVERY = (1.0, 600.0)


class Maintenance:
    def __init__(self, storage: WorkStorage, role: str) -> None:
        self._storage, self._node, self._role = storage, storage.node, role
        self._view = self._node.registry.view
        self._shelves: set[int] = set()
        self._listed_at = -math.inf
        self._shelved, self._lost, self._configured = (asyncio.Event() for _ in range(3))

    async def run(self) -> None:
        registry, connection = self._node.registry, self._node.connection
        registry.on_change(self._view_changed)
        connection.on_reconnect(self._catch_up)
        while True:
            await registry.until(lambda view: self._rank() < _KEEPERS)
            notices = await connection.subscribe(
                self._storage.queue.shelved(self._role), self._noted
            )
            self._catch_up()
            async with asyncio.TaskGroup() as group:
                chores = [
                    group.create_task(do())
                    for do in (self._recall, self._unshelve, self._sweep, self._audit)
                ]
                await registry.until(lambda view: self._rank() >= _KEEPERS)
                for chore in chores:
                    chore.cancel()
            await connection.unsubscribe(notices)

    def _rank(self) -> int:
        members = self._node.registry.view.roles.get(self._role, ())
        ready = [member.id for member in members if member.state == "ready"]
        return ready.index(self._node.me) if self._node.me in ready else _KEEPERS

    def _view_changed(self, view: View) -> None:
        before, self._view = self._view, view
        if any(before.members[id].role == self._role for id in view.lost_since(before)):
            self._lost.set()
            self._shelved.set()
        if view.tasks.keep != before.tasks.keep:
            self._configured.set()

    def _catch_up(self) -> None:
        self._listed_at = -math.inf
        self._shelved.set()
        self._lost.set()

    def _noted(self, notice: BusMessage) -> None:
        self._shelves.add(int(notice.subject.rpartition(".")[2]))
        self._shelved.set()

    async def _recall(self) -> None:
        while await self._lost.wait():
            self._lost.clear()
            for pause in _RECALL_PAUSES[-1 if self._rank() else 0 :]:
                if await within(pause, self._lost):
                    break
                for method in self._storage.settings.queues.get(self._role, ()):
                    await persistently(self._storage.queue.recall, self._role, method)

    async def _unshelve(self) -> None:
        storage, moving = self._storage, set[int]()

        async def move(shelf: int) -> None:
            await persistently(lambda: storage.queue.unshelve(self._role, shelf, now=storage.now()))
            moving.remove(shelf)
            self._shelved.set()

        # Side by side, so that a crowded shelf holds up no other.
        async with asyncio.TaskGroup() as movers:
            while True:
                self._shelved.clear()
                if storage.now() > self._listed_at + _RELIST_EVERY:
                    self._listed_at = storage.now()
                    listed = await persistently(storage.queue.shelves, self._role)
                    self._shelves |= listed
                now, pause = storage.now() - self._rank() * _STAND_BY, _RELIST_EVERY
                for shelf in self._shelves - moving:
                    if shelf / 1000 <= now:
                        self._shelves.remove(shelf)
                        moving.add(shelf)
                        movers.create_task(move(shelf))
                    else:
                        pause = min(pause, shelf / 1000 - now)
                await within(pause, self._shelved)

    async def _sweep(self) -> None:
        sweeper, (soonest, latest) = Sweeper(self._storage), _SWEEP_EVERY
        while True:
            self._configured.clear()
            pause = self._storage.settings.keep
            if self._is_sweeper():
                pause = await persistently(sweeper.sweep) - self._storage.now()
            await within(min(max(pause, soonest), latest), self._configured)

    async def _audit(self) -> None:
        auditor = Auditor(self._storage, self._role)
        while True:
            await asyncio.sleep(_AUDIT_EVERY)
            if self._node.connection.copies > 1 and not self._rank():
                await persistently(auditor.audit)

    def _is_sweeper(self) -> bool:
        view = self._node.registry.view
        workers = (m for m in view.alive if m.state == "ready" and m.role in view.tasks.queues)
        return next((member.id for member in workers), None) == self._node.me
