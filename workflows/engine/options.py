"""How one run is to be carried out, apart from its state."""

import asyncio
from dataclasses import dataclass
from typing import Any

from covey.workflows.control import RunnableConfig
from covey.workflows.engine.slot import Slot
from covey.workflows.engine.streams import RunStream
from covey.workflows.errors import InvalidGraph

DEFAULT_RECURSION_LIMIT = 10_007


@dataclass(slots=True)
class RunOptions:
    config: RunnableConfig
    context: Any = None
    interrupt_before: frozenset[str] = frozenset()
    interrupt_after: frozenset[str] = frozenset()
    stream: RunStream | None = None
    loop: asyncio.AbstractEventLoop | None = None
    slot: Slot | None = None  # of a served run

    def _count(self, key: str) -> int | None:
        count = self.config.get(key)
        if count is not None and (type(count) is not int or count < 1):
            raise InvalidGraph(f"`{key}` is {count!r:.40}. Use a whole number, 1 or more.")
        return count

    def check(self) -> None:
        self._count("recursion_limit")
        self._count("max_concurrency")

    @property
    def recursion_limit(self) -> int:
        return self._count("recursion_limit") or DEFAULT_RECURSION_LIMIT

    @property
    def max_concurrency(self) -> int | None:
        return self._count("max_concurrency")


def configurable(config: RunnableConfig | None, key: str) -> str | None:
    """A thread or checkpoint id, from under "configurable" or beside it."""
    config = config or {}
    value = config.get("configurable", {}).get(key, config.get(key))
    return None if value is None else str(value)


def merged(outer: RunnableConfig, inner: RunnableConfig | None) -> RunnableConfig:
    if not inner:
        return outer
    if not isinstance(outer.get("configurable", {}), dict):
        raise InvalidGraph("`configurable` is not a dict. Give one, of names and values.")
    settings = dict(outer.get("configurable", {}))
    for id in inner.keys() & {"thread_id", "checkpoint_id"}:  # given beside "configurable"
        settings.pop(id, None)
    settings.update(inner.get("configurable", {}))
    return {**outer, **inner, "configurable": settings}
