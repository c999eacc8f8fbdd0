"""Escapes for what JSON strings cannot hold: lone surrogates and the names of time zones.

A mark begins with an escape that encoders do not write, so no text can be taken for one, and
the whole is still JSON that anyone can read. Then comes DEL, a rare byte that is quick to look for.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import datetime
from pathlib import PurePath
from typing import Any, TypeVar, cast
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Raw

from covey.protocol.values import map_leaves

T = TypeVar("T")

DEL = 0x7F
SURROGATE_MARK, ZONE_MARK = b"\\uFfFd\x7f", b"\\u005B\x7f"

# While msgspec or pydantic has the text, a character for private use stands in for a surrogate.
_SHIFT = 0x10F800 - 0xD800
_HIDE = {code: code + _SHIFT for code in range(0xD800, 0xE000)}
_STAND_IN = re.compile("[\U0010f800-\U0010ffff]")
_STAND_IN_BYTES = re.compile(rb"\xf4\x8f[\xa0-\xbf][\x80-\xbf]")
_MARKED = re.compile(rb"\\\\|\\uFfFd\x7f(d[89a-f][0-9a-f]{2})")

_MOMENT = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)"
_is_moment = re.compile(_MOMENT, re.ASCII).fullmatch
find_clock = re.compile(rb":\d\d:\d\d[.Z+-]").search
_ZONED = re.compile(rb'"(?<!\\")(%b)(?:\\u005B\x7f([^"\]]+)\])?"' % _MOMENT.encode())


def _on_text(change: Callable[[str], str], leaf: Any) -> Any:
    if not isinstance(leaf, str | PurePath) or str(leaf).isascii():
        return leaf
    text = str.__str__(leaf) if isinstance(leaf, str) else str(leaf)
    if (changed := change(text)) == text:
        return leaf
    return changed if isinstance(leaf, str) else type(leaf)(changed)


def mark_surrogates(data: bytes) -> bytes:
    return _STAND_IN_BYTES.sub(
        lambda found: b"%b%x" % (SURROGATE_MARK, ord(found[0].decode()) - _SHIFT), data
    )


def hide_surrogates(value: Any) -> Any:
    """`value` with stand-ins for its surrogates, or itself if it already holds such characters."""
    clashes: list[str] = []

    def hide(text: str) -> str:
        clashes.extend(_STAND_IN.findall(text))
        return text.translate(_HIDE)

    hidden = map_leaves(value, lambda leaf: _on_text(hide, leaf))
    return value if clashes else hidden


def load_surrogates(load: Callable[[bytes], Any], data: bytes) -> Any:
    shown: dict[int, int] = {}

    def stand_in(found: re.Match[bytes]) -> bytes:
        if not found[1]:
            return found[0]
        code = int(found[1], 16)
        shown[code + _SHIFT] = code
        return chr(code + _SHIFT).encode()

    def show(leaf: Any) -> Any:
        if isinstance(leaf, Raw):
            return Raw(mark_surrogates(bytes(leaf)))
        return _on_text(lambda text: text.translate(shown), leaf)

    value = load(_MARKED.sub(stand_in, data))
    return map_leaves(value, show) if shown else value


def well_formed(value: T) -> T:
    """`value` for a reader that takes only Unicode: halves are joined, and a lone one is U+FFFD."""

    def mend(text: str) -> str:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")

    return cast(T, map_leaves(value, lambda leaf: _on_text(mend, leaf)))


def _moment(leaf: Any) -> str | None:
    """One spelling for a time with an offset, whether it is a datetime or only reads like one."""
    if isinstance(leaf, datetime):
        return leaf.isoformat()
    try:
        is_text = isinstance(leaf, str) and _is_moment(leaf)
        return datetime.fromisoformat(leaf).isoformat() if is_text else None
    except ValueError:
        return None


def zone_of(leaf: Any) -> str | None:
    """The name of a datetime's zone, from zoneinfo or pytz."""
    zone = leaf.tzinfo if isinstance(leaf, datetime) else None
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def with_zones(value: Any, data: bytes) -> bytes:
    """`data`, the JSON of `value`, with the name of each zone in brackets after its time."""
    if type(value) is str or not find_clock(data):
        return data
    # Equal times may be in different zones, so they are told apart by their order.
    zones: defaultdict[str | None, deque[str | None]] = defaultdict(deque)

    def note(leaf: Any) -> Any:
        if moment := _moment(leaf):
            zones[moment].append(zone_of(leaf))
        return leaf

    def mark(found: re.Match[bytes]) -> bytes:
        due = zones[_moment(found[1].decode())]
        zone = due.popleft() if due else None
        return b'"%b%b%b]"' % (found[1], ZONE_MARK, zone.encode()) if zone else found[0]

    map_leaves(value, note)
    return _ZONED.sub(mark, data)


def without_zones(data: bytes) -> bytes:
    """JSON for a reader outside covey, whose parser of times would refuse a zone's name."""
    return _ZONED.sub(rb'"\1"', data) if DEL in data and ZONE_MARK in data else data


def load_zones(load: Callable[[bytes], Any], data: bytes, *, untyped: bool = False) -> Any:
    """With `untyped`, a time that has a zone becomes a datetime even where no type asks for one."""
    zones: defaultdict[str | None, deque[bytes | None]] = defaultdict(deque)

    def unmark(found: re.Match[bytes]) -> bytes:
        zones[_moment(found[1].decode())].append(found[2])
        return b'"%b"' % found[1]

    def place(leaf: Any) -> Any:
        due = zones[moment] if (moment := _moment(leaf)) else None
        if (zone := due.popleft() if due else None) and untyped and type(leaf) is str:
            leaf = datetime.fromisoformat(leaf)
        if not zone or not isinstance(leaf, datetime):
            return leaf
        try:
            there = ZoneInfo(zone.decode())
        except (ZoneInfoNotFoundError, OSError):
            raise ValueError(f"the time zone {zone.decode()} is unknown; install tzdata") from None
        # Converting would move a time that the clocks skip, so the wall clock is tried first.
        same = (leaf.replace(tzinfo=there, fold=fold) for fold in (0, 1))
        return next((t for t in same if t.utcoffset() == leaf.utcoffset()), leaf.astimezone(there))

    return map_leaves(load(_ZONED.sub(unmark, data)), place)
