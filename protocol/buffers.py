"""Long `bytes` and arrays travel beside a call's JSON, which spares them base64.

Such a payload is a zero byte, a JSON list of sizes, a line break, and then the JSON and each
buffer. In the JSON, a short token stands where each buffer's base64 would be. It is a form for the
bus alone: `inlined` gives the JSON that everything else stores and reads.
"""

import re
from binascii import b2a_base64
from collections.abc import Callable
from itertools import accumulate, pairwise
from types import UnionType
from typing import Any, Literal, Union, get_origin

import msgspec
from msgspec import Raw

from covey.protocol.arrays import beside, buffer_of, is_array_type, marked_array
from covey.protocol.limits import LARGE
from covey.protocol.values import (
    SCALARS,
    attributes_of,
    is_pydantic,
    is_record,
    map_leaves,
    types_in,
)

BINARY = (bytes, bytearray)
# Looking through a value with more parts than this could cost more than base64 does.
_MOST_PARTS = 256
_TOKEN = b"covey-buffer%06d"
_TOKEN_START = b2a_base64(_TOKEN[:12], newline=False)
_TOKENS = re.compile(b"(%b.{8})" % _TOKEN_START)
_PASSIVE = (*SCALARS, *BINARY, Any, None, ..., list, dict, tuple, Union, UnionType, Literal)


def _base64(content: bytes | memoryview) -> str:
    return b2a_base64(content, newline=False).decode()


def _long_buffers(value: Any) -> set[int]:
    """The ids of the long buffers in a value that has few parts."""
    parts, found = [value], set()
    for part in parts:
        if (kind := type(part)) in SCALARS:
            continue
        if kind in BINARY or is_array_type(kind):
            if (len(part) if kind in BINARY else part.nbytes) > LARGE:
                found.add(id(part))
            continue
        if isinstance(part, dict):
            part = part.values()
        elif not isinstance(part, list | tuple):
            if is_pydantic(kind) or isinstance(part, set | frozenset):
                return set()  # A model writes its bytes in its own way.
            part = (attributes_of(part) or {}).values()
        if len(parts) + len(part) > _MOST_PARTS:
            return set()
        parts += part
    return found


def with_buffers(value: Any, encode: Callable[[Any], bytes]) -> bytes | None:
    """The payload with its long buffers beside it, or None if it is to be plain JSON."""
    if not (long := _long_buffers(value)):
        return None
    buffers: list[bytes | memoryview] = []

    def take(leaf: Any) -> Any:
        if id(leaf) not in long:
            return leaf
        token, is_binary = _TOKEN % len(buffers), type(leaf) in BINARY
        buffers.append(leaf if is_binary else buffer_of(leaf))
        return token if is_binary else marked_array(leaf, token)

    data = encode(map_leaves(value, take))
    if data.count(_TOKEN_START) != len(buffers):  # The value itself holds what reads as a token.
        return None
    sizes = msgspec.json.encode([len(data), *map(len, buffers)])
    return b"".join((b"\0", sizes, b"\n", data, *buffers))


def has_buffers(payload: bytes | Raw) -> bool:
    return memoryview(payload)[0] == 0


def _opened(payload: bytes | Raw) -> tuple[bytes, dict[str, memoryview]]:
    view = memoryview(payload)
    line, _, _ = bytes(view[: 10 * _MOST_PARTS]).partition(b"\n")
    sizes = msgspec.json.decode(line[1:], type=list[int])
    cuts = list(accumulate(sizes, initial=len(line) + 1))
    if cuts[-1] != len(view):
        raise ValueError("its buffers are not of the sizes that it states")
    data, *buffers = (view[start:end] for start, end in pairwise(cuts))
    return bytes(data), {_base64(_TOKEN % n): buffer for n, buffer in enumerate(buffers)}


def inlined(payload: bytes | Raw) -> bytes:
    """The same payload as JSON alone."""
    data, buffers = _opened(payload)
    pieces = _TOKENS.split(data)
    if sorted(tokens := [token.decode() for token in pieces[1::2]]) != sorted(buffers):
        raise ValueError("its buffers are not those that it names")
    pieces[1::2] = [b2a_base64(buffers[token], newline=False) for token in tokens]
    return b"".join(pieces)


def takes_tokens(kind: Any) -> bool:
    """Whether reading as `kind` runs no validator or hook, which would see a token as the data."""

    def is_passive(part: Any) -> bool:
        cls = get_origin(part) or part
        if cls in _PASSIVE or type(cls) in SCALARS or getattr(cls, "__module__", "") == "numpy":
            return True
        hooks = ("__post_init__", "__attrs_attrs__", "__pydantic_validator__")
        return is_record(cls) and not any(hasattr(cls, hook) for hook in hooks)

    return all(map(is_passive, types_in(kind)))


def load_buffers(load: Callable[[bytes], Any], payload: bytes | Raw) -> Any:
    """Read the JSON with its tokens, and then put each buffer in the place of its token."""
    data, buffers = _opened(payload)

    def place(leaf: Any) -> Any:
        kind = type(leaf)
        if kind is str and leaf in buffers:
            return _base64(buffers[leaf])
        if kind in BINARY and len(leaf) == len(_TOKEN % 0) and _base64(leaf) in buffers:
            return kind(buffers[_base64(leaf)])
        return leaf

    before = beside.set(buffers)
    try:
        return map_leaves(load(data), place)
    finally:
        beside.reset(before)
