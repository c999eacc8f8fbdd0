"""Threads that this process ran lately, so that their next run need not read them again."""

from typing import Generic, TypeVar

from covey.protocol.limits import MIB

T = TypeVar("T")

_BUDGET = 32 * MIB
_LEAST_SIZE = 16 * 1024


class RecentCache(Generic[T]):
    def __init__(self) -> None:
        self._items: dict[str, tuple[T, int]] = {}
        self._size = 0

    def keep(self, key: str, item: T, size: int) -> None:
        self.take(key)
        self._items[key] = item, size + _LEAST_SIZE
        self._size += size + _LEAST_SIZE
        while self._size > _BUDGET:
            self.take(next(iter(self._items)))

    def take(self, key: str) -> T | None:
        item, size = self._items.pop(key, (None, 0))
        self._size -= size
        return item
