"""A served run holds a slot of its replica, except while all of its code waits for others."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol


class SlotOwner(Protocol):
    """What a run needs of the turn that drives it."""

    @property
    def stopping(self) -> bool: ...
    def waiting(self) -> AbstractAsyncContextManager[None]: ...


class Slot:
    """Nodes, durable calls and waits form a tree. The slot is free while every leaf is a wait."""

    def __init__(self, turn: SlotOwner) -> None:
        self.turn, self.loop = turn, asyncio.get_running_loop()
        self._parents: dict[object, object] = {}
        self._children: Counter[object] = Counter()
        self._waits = 0
        # The task that keeps the slot given up, until the event is set.
        self._release: tuple[asyncio.Task[None], asyncio.Event] | None = None

    def enter(self, code: object, parent: object) -> bool:
        """Count `code` as running. Returns whether it must `retake` the slot first."""
        if parent in self._parents:
            self._children[parent] += 1
        else:
            parent = None
        self._parents[code] = parent
        return self._release is not None

    def leave(self, code: object) -> None:
        parent = self._parents.pop(code, None)
        self._children.pop(code, None)
        if parent in self._children:
            self._children[parent] -= 1
            if not self._children[parent]:
                del self._children[parent]
        if self._waits:
            self._release_if_idle()

    @asynccontextmanager
    async def waiting(self, code: object) -> AsyncIterator[None]:
        """A block in which `code` only waits. It has the slot again when the block ends."""
        wait = object()
        self.enter(wait, code)
        self._waits += 1
        self._release_if_idle()
        try:
            yield
        finally:
            self._waits -= 1
            self.leave(wait)
            task = asyncio.current_task()
            if not (task and task.cancelling()):
                await self.retake()

    async def retake(self) -> None:
        while release := self._release:
            release[1].set()
            await asyncio.shield(release[0])

    def let_return(self) -> None:
        """End any release, without waiting for the slot."""
        if self._release:
            self._release[1].set()

    def _is_idle(self) -> bool:
        return 0 < self._waits == len(self._parents) - len(self._children)

    def _release_if_idle(self) -> None:
        if self._release is None and self._is_idle():
            needed = asyncio.Event()
            self._release = self.loop.create_task(self._go_without(needed)), needed

    async def _go_without(self, needed: asyncio.Event) -> None:
        try:
            if not needed.is_set():
                async with self.turn.waiting():
                    await needed.wait()
        finally:
            self._release = None
