"""Values to JSON and back: JSON values, dataclasses, msgspec structs and pydantic models."""

import math
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec import Raw

from covey.protocol.errors import InvalidPayload, LimitExceeded
from covey.protocol.limits import MAX_NESTING, MAX_PAYLOAD
from covey.protocol.marks import (
    DEL,
    SURROGATE_MARK,
    ZONE_MARK,
    hide_surrogates,
    load_surrogates,
    load_zones,
    mark_surrogates,
)
from covey.protocol.reading import loader
from covey.protocol.values import is_pydantic, types_in
from covey.protocol.writing import Unfaithful, dump_foreign, simpler

Decode = Callable[[bytes | Raw], Any]

NULL = Raw(b"null")

_SHORT = 2 * MAX_NESTING  # JSON of this length cannot be nested past the limit.
_find_null = re.compile(b"null").search
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NEWLINE, _PACKED_FLOAT = 0x0A, 0xCB
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")


_dump = msgspec.json.Encoder(enc_hook=dump_foreign).encode


def _fields_of(value: Any) -> Any:
    if is_pydantic(type(value)):
        return [*vars(value).values(), value.__pydantic_extra__]
    try:
        return simpler(value)
    except TypeError:  # a part of a model that only pydantic can write
        return None


_pack = msgspec.msgpack.Encoder(enc_hook=_fields_of).encode


def encode(value: Any) -> bytes:
    """Write a payload as JSON on one line.

    Args:
        value: A JSON value, dataclass, msgspec struct or pydantic model, or any nesting of them.

    Raises:
        InvalidPayload: The value has no JSON form, would arrive changed, holds NaN or infinity,
            or is nested more than 200 deep.
        LimitExceeded: The JSON is larger than 64 MiB.
    """
    try:
        data = _dump(value)
    except Unfaithful as error:
        raise InvalidPayload(
            f"The payload cannot be sent: {error}. Send what should travel in plain fields, "
            'or send `model_dump(mode="json")`.'
        ) from error
    except (TypeError, ValueError, RecursionError) as error:
        if "surrogate" in str(error) and (hidden := hide_surrogates(value)) is not value:
            return mark_surrogates(encode(hidden))
        raise InvalidPayload(
            f"The payload cannot be sent: {error}. Use JSON values, dataclasses, msgspec structs "
            f"or pydantic models, nested at most {MAX_NESTING} deep."
        ) from error
    if len(data) > _SHORT:
        _check_long(value, data)
    elif _find_null(data):
        _refuse_non_finite(value)
    # Only a msgspec.Raw brings line breaks, and on the bus one would end its envelope.
    return data.replace(b"\n", b" ") if _NEWLINE in data else data


def _check_long(value: Any, data: bytes) -> None:
    if len(data) > MAX_PAYLOAD:
        raise LimitExceeded(
            "The payload's size in bytes",
            size=len(data),
            limit=MAX_PAYLOAD,
            remedy="Send it in pieces, or send a reference to it.",
        )
    if type(value) is str:
        return
    if _too_deep(data):
        raise InvalidPayload(f"The payload is nested more than {MAX_NESTING} deep. Flatten it.")
    _refuse_non_finite(value)


def _too_deep(data: bytes) -> bool:
    if not _has_more(data, b"[", MAX_NESTING // 2) and not _has_more(data, b"{", MAX_NESTING // 2):
        return False
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(_SQUARE, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if b"[" * (MAX_NESTING + 1) in brackets:
        return True
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")  # peels off the innermost level
        if not brackets:
            return False
    return True


def _has_more(data: bytes, byte: bytes, most: int) -> bool:
    """Whether `byte` occurs more than `most` times. On long text, `find` beats `count` by far."""
    at = 0
    return all(at := data.find(byte, at) + 1 for _ in range(most + 1))


def _refuse_non_finite(value: Any) -> None:
    """Refuse NaN and infinity, which JSON would turn into null.

    MessagePack keeps them, so a search of its bytes rules out most values without walking them.
    """
    try:
        packed = _pack(value)
        if _PACKED_FLOAT not in packed or not _PACKED_NON_FINITE.search(packed):
            return
    except OverflowError:  # MessagePack has no integers past 64 bits, so walk the value.
        pass
    stack = [msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=_fields_of)]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            stack.extend(item.values())
        elif isinstance(item, list | tuple):
            stack.extend(item)
        elif isinstance(item, float) and not math.isfinite(item):
            raise InvalidPayload(
                f"The payload holds {item}, which JSON cannot carry. Send None or a string instead."
            )


@lru_cache(maxsize=1024)
def decoder(kind: Any = Any) -> Decode:
    """Make a function that reads JSON as one type. The function is cached.

    Args:
        kind: The type to read. By default, the result is a plain JSON value.

    Returns:
        A function of bytes. It raises InvalidPayload, naming the field, if they do not fit.

    Raises:
        InvalidPayload: `kind` cannot be read from JSON.
    """
    return _decoder(kind, first=False)


def stored_decoder(kind: Any) -> Decode:
    """Like `decoder`, but data that fits several members of a union is read as the first.

    That is safe for stored data, because its writer checked that it reads back unchanged.
    """
    return _decoder(kind, first=True)


def _decoder(kind: Any, *, first: bool) -> Decode:
    try:
        load = loader(kind, first)
    except (TypeError, NameError) as error:
        raise InvalidPayload(f"{kind} cannot describe a payload: {error}") from error
    name = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
    expected = "JSON value" if kind is Any else name
    # A Raw part is read later, by a decoder that needs to find its zones still there.
    zones = not any(part is Raw for part in types_in(kind))

    def load_marked(data: bytes) -> Any:
        read = partial(load_surrogates, load) if SURROGATE_MARK in data else load
        return load_zones(read, data) if zones and ZONE_MARK in data else read(data)

    def decode(data: bytes | Raw) -> Any:
        try:
            # Concatenation is the quickest way to get the bytes of a Raw.
            return load_marked(b"" + data) if DEL in b"" + data else load(data)
        except (ValueError, OverflowError, msgspec.DecodeError, RecursionError) as error:
            raise InvalidPayload(f"The payload is not a valid {expected}: {error}") from None

    return decode


def decode(data: bytes | Raw, kind: Any = Any) -> Any:
    """Read a payload from JSON.

    Args:
        data: The JSON.
        kind: The type to read. By default, the result is a plain JSON value.

    Raises:
        InvalidPayload: The data is not JSON or does not fit `kind`, or `kind` cannot be read.
    """
    return decoder(kind)(data)
