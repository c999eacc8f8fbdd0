"""Values to JSON and back: JSON values, dataclasses, msgspec structs and pydantic models."""

import contextlib
import math
import re
import sys
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, get_args

import msgspec
from msgspec import Raw

from covey.protocol.defaults import completing
from covey.protocol.errors import InvalidPayload, LimitExceeded
from covey.protocol.limits import MAX_NESTING, MAX_PAYLOAD

Decode = Callable[[bytes | Raw], Any]

NULL = Raw(b"null")

_SHORT = 2 * MAX_NESTING  # too short to be too deep
_find_null = re.compile(b"null").search
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NEWLINE, _PACKED_FLOAT = 0x0A, 0xCB
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")


def _is_pydantic(kind: object) -> bool:
    # By attribute, so that an agent that does not use pydantic never imports it.
    return hasattr(kind, "__pydantic_validator__")


def _dump_foreign(value: Any) -> Any:
    if _is_pydantic(type(value)):
        return Raw(value.__pydantic_serializer__.to_json(value, by_alias=True))
    hint = " (is an `await` missing?)" if isinstance(value, Awaitable) else ""
    raise TypeError(f"{type(value).__name__} has no JSON form{hint}")


def _load_foreign(kind: Any, value: Any) -> Any:
    if _is_pydantic(kind):
        return kind.__pydantic_validator__.validate_json(msgspec.json.encode(value))
    if isinstance(value, kind):
        return value
    if isinstance(value, dict) and kind.__init__ is dict.__init__:  # a dict with added methods
        return kind(value)
    raise TypeError(f"{kind.__name__} cannot be read from JSON")


def _fields_of(value: Any) -> Any:
    return list(vars(value).values()) if _is_pydantic(type(value)) else None


_dump = msgspec.json.Encoder(enc_hook=_dump_foreign).encode
_pack = msgspec.msgpack.Encoder(enc_hook=_fields_of).encode


def encode(value: Any) -> bytes:
    """`value` as JSON, within the limits on size and nesting."""
    try:
        data = _dump(value)
    except (TypeError, ValueError, RecursionError) as error:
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
    """Through long text, `find` is many times quicker than `count`."""
    at = 0
    return all(at := data.find(byte, at) + 1 for _ in range(most + 1))


def _refuse_non_finite(value: Any) -> None:
    """JSON would turn NaN and infinity into null. MessagePack keeps them, and is a quick sieve."""
    try:
        packed = _pack(value)
        if _PACKED_FLOAT not in packed or not _PACKED_NON_FINITE.search(packed):
            return
    except OverflowError:  # an integer past 64 bits: no sieve, so look at everything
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


def _through_pydantic(kind: Any, refusal: Exception) -> Decode:
    """msgspec cannot tell the members of a union of models apart. Their own library can."""
    if pydantic := sys.modules.get("pydantic"):
        with contextlib.suppress(TypeError, NameError, pydantic.PydanticUserError):
            adapter = pydantic.TypeAdapter(kind)
            if adapter.pydantic_complete and _mentions_pydantic(kind):
                return lambda data: adapter.validate_json(bytes(data))
    raise InvalidPayload(f"{kind} cannot describe a payload: {refusal}") from refusal


def _mentions_pydantic(kind: Any) -> bool:
    return _is_pydantic(kind) or any(map(_mentions_pydantic, get_args(kind)))


@lru_cache(maxsize=1024)
def decoder(kind: Any = Any) -> Decode:
    """A function that reads JSON as `kind`, or raises InvalidPayload naming the field."""
    load: Decode
    if isinstance(kind, type) and _is_pydantic(kind):
        validate = kind.__pydantic_validator__.validate_json  # type: ignore[attr-defined]
        load = lambda data: validate(bytes(data))  # noqa: E731
    else:
        try:
            load = completing(kind, msgspec.json.Decoder(kind, dec_hook=_load_foreign).decode)
        except (TypeError, NameError) as error:
            load = _through_pydantic(kind, error)
    name = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
    expected = "JSON value" if kind is Any else name

    def decode(data: bytes | Raw) -> Any:
        try:
            return load(data)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise InvalidPayload(f"The payload is not a valid {expected}: {error}") from None

    return decode


def decode(data: bytes | Raw, kind: Any = Any) -> Any:
    return decoder(kind)(data)
