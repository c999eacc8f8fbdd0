"""What a role's first replicas do for all: recovery after a death, timers and expiry.

Each is safe to do twice. The second replica does them a little later, in case the first is blocked.
"""

import asyncio
import contextlib
import math
from collections import defaultdict

import anyio

from covey.protocol import BusError
from covey.protocol.members import TURN
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.waiting import is_set_within, persistently
from covey.runtime.durable.audit import Auditor
from covey.runtime.durable.expiry import Sweeper
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.tickets import FIRST
from covey.runtime.membership.view import View

_MAINTAINERS, _STAND_BY = 2, 1.0
# A recalled ticket may go to the lost worker's open pull, or to one that has not heard the news.
_RECALL_PAUSES = (0.0, 0.05, 0.15, 1.0)
_RELIST_EVERY, _AUDIT_EVERY = 30.0, 5.0
_SWEEP_EVERY = (1.0, 600.0)
_TIDY_EVERY = 10.0


class Maintenance:
    def __init__(self, storage: WorkStorage, role: str) -> None:
        self._storage, self._node, self._role = storage, storage.node, role
        self._view = self._node.registry.view
        self._buckets: set[int] = set()
        self._listed_at = -math.inf
        self._bucketed, self._lost, self._configured = (asyncio.Event() for _ in range(3))

    async def run(self) -> None:
        registry, connection = self._node.registry, self._node.connection
        registry.on_change(self._view_changed)
        connection.on_reconnect(self._catch_up)
        while True:
            await registry.until(lambda view: self._rank() < _MAINTAINERS)
            notices = await connection.subscribe(
                self._storage.queue.bucketed(self._role), self._noted
            )
            self._catch_up()
            async with anyio.create_task_group() as group:
                for duty in (
                    self._recall,
                    self._empty_bucket,
                    self._sweep,
                    self._tidy,
                    self._audit,
                ):
                    group.start_soon(duty)
                await registry.until(lambda view: self._rank() >= _MAINTAINERS)
                group.cancel_scope.cancel()
            await connection.unsubscribe(notices)

    def _rank(self) -> int:
        members = self._node.registry.view.roles.get(self._role, ())
        ready = [member.id for member in members if member.state == "ready"]
        return ready.index(self._node.me) if self._node.me in ready else _MAINTAINERS

    def _view_changed(self, view: View) -> None:
        before, self._view = self._view, view
        if any(before.members[id].role == self._role for id in view.lost_since(before)):
            self._lost.set()
            self._bucketed.set()
        if view.tasks.skips != before.tasks.skips:
            self._bucketed.set()
            self._configured.set()
        if view.tasks.keep != before.tasks.keep:
            self._configured.set()

    def _catch_up(self) -> None:
        self._listed_at = -math.inf
        self._bucketed.set()
        self._lost.set()

    def _noted(self, notice: BusMessage) -> None:
        self._buckets.add(int(notice.subject.rpartition(".")[2]))
        self._bucketed.set()

    async def _recall(self) -> None:
        recovered = defaultdict[str, set[str]](set)
        while await self._lost.wait():
            self._lost.clear()
            # Side by side, since finding a lost replica's actors and runs can take seconds.
            async with anyio.create_task_group() as group:
                for method in self._storage.settings.queues.get(self._role, ()):
                    group.start_soon(self._recall_method, method, recovered[method])

    async def _recall_method(self, method: str, recovered: set[str]) -> None:
        for pause in _RECALL_PAUSES[-1 if self._rank() else 0 :]:
            if await is_set_within(pause, self._lost):
                return
            if not method.startswith(TURN):
                for lane in (method + FIRST, method):
                    await persistently(self._storage.queue.recall, self._role, lane)
            # One more look is enough, for a lease that was still being written.
            elif pause in (_RECALL_PAUSES[0], _RECALL_PAUSES[-1]):
                await persistently(self._recover, method, recovered)

    async def _recover(self, method: str, recovered: set[str]) -> None:
        await self._storage.open_keyed()
        await self._storage.keyed.recover(method.removeprefix(TURN), self._role, recovered)

    async def _empty_bucket(self) -> None:
        storage, moving = self._storage, set[int]()

        async def move(bucket: int) -> None:
            await persistently(
                lambda: storage.queue.empty_bucket(self._role, bucket, now=storage.now())
            )
            moving.remove(bucket)
            self._bucketed.set()

        # Side by side, so that a crowded bucket holds up no other.
        async with anyio.create_task_group() as movers:
            while True:
                self._bucketed.clear()
                if storage.now() > self._listed_at + _RELIST_EVERY:
                    self._listed_at = storage.now()
                    listed = await persistently(storage.queue.buckets, self._role)
                    self._buckets |= listed
                now, pause = storage.now() - self._rank() * _STAND_BY, _RELIST_EVERY
                for bucket in self._buckets - moving:
                    if bucket / 1000 <= now:
                        self._buckets.remove(bucket)
                        moving.add(bucket)
                        movers.start_soon(move, bucket)
                    else:
                        pause = min(pause, bucket / 1000 - now)
                await is_set_within(pause, self._bucketed)

    async def _sweep(self) -> None:
        sweeper, (soonest, latest) = Sweeper(self._storage), _SWEEP_EVERY
        while True:
            self._configured.clear()
            pause = self._storage.settings.keep
            if self._is_sweeper():
                pause = await persistently(sweeper.sweep) - self._storage.now()
            await is_set_within(min(max(pause, soonest), latest), self._configured)

    async def _tidy(self) -> None:
        while True:
            queues = self._storage.settings.queues.values()
            if self._is_sweeper() and any(m.startswith(TURN) for some in queues for m in some):
                await persistently(self._storage.open_keyed)
                with contextlib.suppress(BusError):
                    await self._storage.keyed.tidy()
            await asyncio.sleep(_TIDY_EVERY)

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
