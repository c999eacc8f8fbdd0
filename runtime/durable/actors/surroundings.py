"""What all of one replica's actors share."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from covey.protocol import Member
from covey.runtime.core.job import HandlerSpec, JobRunner
from covey.runtime.durable.actors.storage import ActorStorage
from covey.runtime.durable.actors.turn import StateCodec
from covey.runtime.durable.client import Tasks

# The ids of the tasks that actors make begin with one of these.
SEND, TIMER = "send~", "timer~"


class Surroundings:
    def __init__(
        self,
        tasks: Tasks,
        storage: ActorStorage,
        executor: JobRunner,
        handlers: Mapping[str, HandlerSpec],
        kind: Any,
        me: Callable[[], Member],
    ) -> None:
        self.tasks, self.storage, self.node = tasks, storage, tasks.storage.node
        self.executor, self.handlers, self.me, self.role = executor, handlers, me, me().role
        self.services, self.stats = self.node.services, self.node.stats
        self.code_version = me().code_version
        self.codec = StateCodec(self.role, kind)
        self.now, self.monotonic = tasks.storage.now, self.services.clock.monotonic
        self._prefix = self.services.system.token(8)
        self._counts = {SEND: itertools.count(), TIMER: itertools.count()}

    @property
    def draining(self) -> bool:
        return self.me().state != "ready"

    @property
    def paused(self) -> bool:
        return self.role in self.node.registry.view.tasks.paused

    def runs_elsewhere(self, code_version: str) -> bool:
        """Whether that is other code than this replica's, and a ready replica has it."""
        replicas = self.node.registry.view.roles.get(self.role, ())
        return code_version != self.code_version and any(
            replica.state == "ready" and replica.code_version == code_version
            for replica in replicas
        )

    def task_id(self, kind: str) -> str:
        """Ids count up, so that tasks which are sent together share a page."""
        return f"{kind}{self._prefix}-{next(self._counts[kind])}"
