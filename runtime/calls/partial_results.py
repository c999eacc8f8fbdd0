"""The answers to one gather or broadcast, as they are collected on the way up."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Raw, Struct


class Piece(Struct, frozen=True):
    """The answer of one member, or the merged answer of several."""

    members: tuple[str, ...]
    value: Raw
    failed: bool = False


@dataclass
class PartialResults:
    """Pieces never overlap, so no resend can count a member twice."""

    missing: set[str] = field(default_factory=set)
    pieces: list[Piece] = field(default_factory=list)

    def add(self, piece: Piece) -> bool:
        if not piece.members or not self.missing.issuperset(piece.members):
            return False
        self.missing.difference_update(piece.members)
        self.pieces.append(piece)
        return True

    def want(self, members: Iterable[str]) -> None:
        """Collect for exactly these members, keeping the pieces that are still of use."""
        self.missing, held = set(members), self.pieces
        self.pieces = []
        for piece in held:
            self.add(piece)


def batches(values: list[Raw], most_bytes: int) -> list[list[Raw]]:
    """Group values for merging: at least two to a group, and more while they fit."""
    groups: list[list[Raw]] = [[]]
    size = 0
    for value in values:
        if len(groups[-1]) >= 2 and size + len(value) > most_bytes:
            groups.append([])
            size = 0
        groups[-1].append(value)
        size += len(value)
    return groups
