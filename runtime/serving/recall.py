"""What an agent remembers of finished requests, so that a resend does not run them again."""

from collections import OrderedDict

from covey.protocol import Envelope
from covey.protocol.limits import DEFAULT_TIMEOUT, MIB

KEEP_FOR = 30.0
_MOST_ANSWERS, _MOST_BYTES = 4096, 16 * MIB
_MOST_IDS = 100_000


class Answers:
    """Recent answers, in two generations: the older is dropped whole, which costs least."""

    def __init__(self) -> None:
        self._young: dict[str, list[Envelope]] = {}
        self._old: dict[str, list[Envelope]] = {}
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._young or self._old)

    def keep(self, id: str, responses: list[Envelope], size: int) -> None:
        self._young[id] = responses
        self._bytes += size
        if self._bytes > _MOST_BYTES or len(self._young) >= _MOST_ANSWERS:
            self.age()

    def get(self, id: str) -> list[Envelope] | None:
        return self._young.get(id) or self._old.get(id)

    def age(self) -> None:
        self._old, self._young, self._bytes = self._young, {}, 0


class Once:
    """The ids of requests that must not run twice."""

    def __init__(self) -> None:
        self._deadlines: OrderedDict[str, float] = OrderedDict()
        self._unsure_until = 0.0

    def __contains__(self, id: str) -> bool:
        return id in self._deadlines

    def add(self, id: str, *, deadline: float, now: float) -> None:
        self._deadlines[id] = deadline
        while len(self._deadlines) > _MOST_IDS:
            self._unsure_until = max(self._unsure_until, self._deadlines.popitem(last=False)[1])
        while next(iter(self._deadlines.values())) < now - DEFAULT_TIMEOUT:
            self._deadlines.popitem(last=False)

    def unsure(self, *, now: float) -> bool:
        """Whether an id was forgotten while its request might still be resent."""
        return now < self._unsure_until
