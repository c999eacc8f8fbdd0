"""The difference between two versions of a stored value."""

from collections.abc import Callable, Iterator

from msgspec import Struct

# Shorter values are cheaper to store again than to compare.
WORTH_COMPARING = 128


class Splice(Struct, array_like=True, gc=False, omit_defaults=True):
    """Keep `head` bytes at the start and `tail` at the end, and put `middle` between them.

    Where a value changed in several places, `further` holds the others, each applied in turn.
    """

    middle: bytes
    head: int = 0
    tail: int = 0
    further: "tuple[Splice, ...]" = ()

    def apply(self, data: bytearray) -> None:
        data[self.head : len(data) - self.tail] = self.middle
        for edit in self.further:
            edit.apply(data)

    def inverse(self, data: bytearray) -> "Splice":
        """What undoes this splice, which is about to be applied to `data`."""
        undo, shift = [], 0
        for edit in (self, *self.further):
            removed = bytes(data[edit.head - shift : len(data) - edit.tail])
            undo.append(Splice(removed, edit.head, edit.tail))
            shift += len(edit.middle) - len(removed)
        return _joined(*reversed(undo))


def _joined(first: Splice, *further: Splice) -> Splice:
    return Splice(first.middle, first.head, first.tail, further)


def splice(old: bytes | bytearray | None, new: bytes) -> Splice:
    if not old or len(new) < WORTH_COMPARING:
        return Splice(new)
    return _joined(*_edits(old, memoryview(new), range(len(old)), range(len(new))))


def _edits(old: bytes | bytearray, new: memoryview, was: range, now: range) -> Iterator[Splice]:
    """What turns the part `was` of `old` into the part `now` of `new`, from left to right."""

    def same_start(low: int, high: int) -> bool:
        return old.startswith(new[now.start + low : now.start + high], was.start + low)

    def same_end(low: int, high: int) -> bool:
        return old.startswith(new[now.stop - high : now.stop - low], was.stop - high)

    shorter = min(len(was), len(now))
    head = _common(shorter, same_start)
    tail = _common(shorter - head, same_end)
    was, now = was[head : len(was) - tail], now[head : len(now) - tail]
    # A sliding window changes at both ends, so look for a long piece that survives between them.
    if (size := min(len(was), len(now)) // 8) >= WORTH_COMPARING // 2:
        for at in (now[len(now) * quarters // 4] for quarters in (2, 1, 3)):
            # Text that repeats throughout is matched where it stands, not at the first chance.
            piece, in_place = new[at : at + size], min(was.start + at - now.start, was.stop)
            if (found := old.find(piece, in_place, was.stop)) < 0:
                found = old.find(piece, was.start, min(in_place + size, was.stop))
            if found >= 0:
                yield from _edits(old, new, range(was.start, found), range(now.start, at))
                yield from _edits(old, new, range(found, was.stop), range(at, now.stop))
                return
    yield Splice(bytes(new[now.start : now.stop]), now.start, len(old) - was.stop)


def _common(most: int, same: Callable[[int, int], bool]) -> int:
    """How far two texts agree. Halving lets C do the comparing, and no byte is passed twice."""
    low, high = 0, most
    while low < high:
        middle = (low + high + 1) // 2
        if same(low, middle):
            low = middle
        else:
            high = middle - 1
    return low


def extension(old: bytearray, items: bytes) -> Splice:
    """Adds the JSON list or object `items` to the end of `old`, which is one too."""
    comma = b"," if len(old) > 2 and len(items) > 2 else b""
    return Splice(comma + items[1:], len(old) - 1)


def apply_changes(values: dict[str, bytearray], changes: dict[str, Splice]) -> None:
    """No JSON text is empty, so an empty one stands for a field that is absent."""
    for key, change in changes.items():
        if key not in values:
            values[key] = bytearray()
        change.apply(values[key])
        if not values[key]:
            del values[key]
