"""Numbers one process's calls to actors, so that each runs once and in order. No I/O."""

import itertools

from covey.protocol import ConfigError, InvalidName
from covey.protocol.envelope import Place
from covey.protocol.limits import MAX_KEY
from covey.protocol.names import check_unicode


def check_key(key: str) -> str:
    if not isinstance(key, str) or len(key) > MAX_KEY:
        raise InvalidName(f"{key!r:.80} is not a key. Give text of up to {MAX_KEY} characters.")
    return key if key.isascii() else check_unicode(key, "a key")


def needs_key(role: str, method: str) -> ConfigError:
    return ConfigError(f"{role}.{method} belongs to an actor. Say which one with `key=`, or --key.")


class CallOrder:
    """Knows which calls are still open on each actor, which is a role and a key."""

    def __init__(self, caller: str) -> None:
        self._caller, self._numbers = caller, itertools.count(1)
        self._open: dict[tuple[str, str], dict[int, None]] = {}

    def first(self, actor: tuple[str, str]) -> Place:
        """The place of a new call."""
        number, open = next(self._numbers), self._open.get(actor)
        if open is None:
            self._open[actor] = {number: None}
            return self._caller, number, 0, number
        previous = next(reversed(open))
        open[number] = None
        return self._caller, number, previous, next(iter(open))

    def again(self, actor: tuple[str, str], place: Place) -> Place:
        """The place of a call that is resent. It no longer follows one that has been closed."""
        open, (_, number, previous, _) = self._open[actor], place
        if previous and previous not in open:
            previous = max(itertools.takewhile(number.__gt__, open), default=0)
        return self._caller, number, previous, next(iter(open))

    def close(self, actor: tuple[str, str], place: Place) -> None:
        open = self._open[actor]
        del open[place[1]]
        if not open:
            del self._open[actor]
