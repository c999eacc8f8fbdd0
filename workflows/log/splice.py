"""The difference between two versions of a stored value."""

from collections.abc import Callable

from msgspec import Struct

# Shorter values are cheaper to store again than to compare.
WORTH_COMPARING = 128


class Splice(Struct, array_like=True, gc=False):
    """Keep `head` bytes at the start and `tail` at the end, and put `middle` between them."""

    middle: bytes
    head: int = 0
    tail: int = 0

    def apply(self, data: bytearray) -> None:
        data[self.head : len(data) - self.tail] = self.middle

    def inverse(self, data: bytearray) -> "Splice":
        """What undoes this splice, once it has been applied to `data`."""
        return Splice(bytes(data[self.head : len(data) - self.tail]), self.head, self.tail)


def splice(old: bytes | bytearray | None, new: bytes) -> Splice:
    if not old or len(new) < WORTH_COMPARING:
        return Splice(new)
    view, shorter = memoryview(new), min(len(old), len(new))
    head = _common(shorter, lambda low, high: old.startswith(view[low:high], low))
    tail = _common(
        shorter - head,
        lambda low, high: old.startswith(view[len(new) - high : len(new) - low], len(old) - high),
    )
    return Splice(new[head : len(new) - tail], head, tail)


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
    """Adds the JSON list `items` to the end of the JSON list `old`."""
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
