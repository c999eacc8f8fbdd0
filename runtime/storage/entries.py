"""What a store holds: entries, their keys, and the headers that describe them."""

import re
from functools import lru_cache

from msgspec import Struct

from covey.protocol import CoveyError, InvalidName

FORMAT = "Covey-Format"
PARTS = "Covey-Parts"  # On a large value's pointer: how many parts it has.
TOMBSTONE = "Covey-Erased"

_KEY = re.compile(r"[\w=-]+(?:\.[\w=-]+)*", re.ASCII)
_PATTERN = re.compile(r"(?:(?:[\w=-]+|\*)\.)*(?:[\w=-]+|\*|>)", re.ASCII)
_LONGEST_KEY = 512


class Entry(Struct, frozen=True):
    """One write to a store.

    Args:
        key: The key that was written.
        value: The bytes that were stored.
        revision: A number that grows with every write to the store.
        time: When it was stored, in Unix time by the server's clock.
        format: The version of the value's format.
    """

    key: str
    value: bytes
    revision: int
    time: float
    format: int


class NewerFormat(CoveyError):
    """Stored data was written by a later version of covey."""


@lru_cache(maxsize=1024)  # A busy log's key is checked at every append.
def check_key(key: str) -> str:
    if len(key) > _LONGEST_KEY or not _KEY.fullmatch(key):
        raise _invalid(key)
    return key


def check_pattern(pattern: str) -> str:
    if len(pattern) > _LONGEST_KEY or not _PATTERN.fullmatch(pattern):
        raise _invalid(pattern)
    return pattern


def _invalid(key: str) -> InvalidName:
    return InvalidName(f"{key!r:.80} is not a valid key. Pass free text through key_token().")


def is_wild(pattern: str) -> bool:
    return "*" in pattern or ">" in pattern


def overlap(one: str, other: str) -> bool:
    """Whether some key matches both patterns."""
    ours, theirs = one.split("."), other.split(".")
    for a, b in zip(ours, theirs, strict=False):
        if a == ">" or b == ">":
            return True
        if a != b and a != "*" and b != "*":
            return False
    return len(ours) == len(theirs)
