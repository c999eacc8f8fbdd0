"""Cuts JSON Lines into messages that the server accepts, and joins them again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

from msgspec import Raw

from covey.protocol import InvalidEnvelope
from covey.protocol.limits import MAX_ENVELOPE

PART = "Covey-Part"
ABANDON_AFTER = 120.0


def frames(lines: bytes, limit: int) -> Iterator[tuple[bytes, str]]:
    """Whole lines where they fit, else parts of one line, each with its "index/count" label."""
    start = 0
    while start < len(lines):
        if end := lines.rfind(b"\n", start, start + limit) + 1:
            yield lines[start:end], ""
        else:
            end = lines.index(b"\n", start) + 1
            cuts = range(start, end, limit)
            for index, cut in enumerate(cuts):
                yield lines[cut : min(cut + limit, end)], f"{index}/{len(cuts)}"
        start = end


def large_frames(head: bytes, payload: Raw, limit: int) -> list[tuple[bytes, str]]:
    """The messages for a payload that follows its envelope. Parts of it are not copied."""
    view = memoryview(payload)
    if len(head) + len(view) <= limit:
        return [(head + view, "")]
    parts = [
        whole[cut : cut + limit] for whole in (head, view) for cut in range(0, len(whole), limit)
    ]
    return [(cast(bytes, part), f"{index}/{len(parts)}") for index, part in enumerate(parts)]


@dataclass
class _Assembly:
    touched: float
    size: int = 0
    parts: list[bytes] = field(default_factory=list)


class Assembler:
    """Each sender's parts arrive in order. A line with a part missing is dropped, and resent."""

    def __init__(self) -> None:
        self._open: dict[str, _Assembly] = {}

    def add(self, sender: str, label: str, part: bytes, *, now: float) -> bytes | None:
        try:
            index, count = map(int, label.split("/"))
        except ValueError:
            raise InvalidEnvelope(f"{PART} must read index/count, not {label!r:.40}.") from None
        if index == 0:
            self._open = {s: a for s, a in self._open.items() if now - a.touched < ABANDON_AFTER}
            self._open[sender] = _Assembly(now)
        assembly = self._open.pop(sender, None)
        if assembly is None or len(assembly.parts) != index:
            return None
        assembly.parts.append(part)
        assembly.size += len(part)
        assembly.touched = now
        if assembly.size > MAX_ENVELOPE:
            raise InvalidEnvelope(f"An envelope is over the limit of {MAX_ENVELOPE:,} bytes.")
        if index + 1 == count:
            return b"".join(assembly.parts)
        self._open[sender] = assembly
        return None
