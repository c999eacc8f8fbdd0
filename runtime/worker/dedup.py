"""Deduplication: remembers finished requests, so that a resend does not run them again."""

from collections import OrderedDict
from typing import Generic, TypeVar

from covey.protocol.limits import MIB

T = TypeVar("T")

KEEP_FOR = 30.0
_MOST_ANSWERS, _MOST_BYTES = 4096, 16 * MIB
_MOST_IDS = 100_000


class AnswerCache(Generic[T]):
    """Recent answers, in two generations: dropping the older one whole is the cheapest expiry."""

    def __init__(self) -> None:
        self.young: dict[str, T] = {}
        self.old: dict[str, T] = {}
        self._bytes = 0

    def keep(self, id: str, answer: T, size: int) -> None:
        self.young[id] = answer
        self._bytes += size
        if self._bytes > _MOST_BYTES or len(self.young) >= _MOST_ANSWERS:
            self.age()

    def get(self, id: str) -> T | None:
        return self.young.get(id) or self.old.get(id)

    def age(self) -> None:
        self.old, self.young, self._bytes = self.young, {}, 0


class SeenRequests:
    """The ids of requests that must not run twice."""

    def __init__(self) -> None:
        self._deadlines: OrderedDict[str, float] = OrderedDict()
        self._unsure_until = 0.0

    def __contains__(self, id: str) -> bool:
        return id in self._deadlines

    def add(self, id: str, *, deadline: float, now: float) -> None:
        held = self._deadlines
        while held and (len(held) >= _MOST_IDS or next(iter(held.values())) < now - KEEP_FOR):
            self._unsure_until = max(self._unsure_until, held.popitem(last=False)[1])
        held[id] = deadline

    def unsure(self, *, now: float) -> bool:
        """Whether an id was forgotten while its request might still be resent."""
        return now < self._unsure_until
