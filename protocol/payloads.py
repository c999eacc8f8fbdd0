"""Values to JSON and back: JSON values, dataclasses, msgspec structs and pydantic models."""

import contextlib
import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import islice
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw

from covey.protocol.arrays import ARRAY_MARK, load_arrays, without_marked_arrays
from covey.protocol.buffers import has_buffers, inlined, load_buffers, takes_tokens, with_buffers
from covey.protocol.errors import InvalidPayload, LimitExceeded
from covey.protocol.limits import LARGE, MAX_NESTING, MAX_PAYLOAD
from covey.protocol.marks import (
    DEL,
    SURROGATE_MARK,
    ZONE_MARK,
    find_clock,
    hide_surrogates,
    load_surrogates,
    load_zones,
    mark_surrogates,
    with_zones,
    without_zones,
    zone_of,
)
from covey.protocol.reading import loader
from covey.protocol.subclasses import refusing_subclasses
from covey.protocol.values import SCALARS, attributes_of, is_pydantic, parts_in, types_in
from covey.protocol.writing import Unfaithful, dump_foreign, dump_whole, simpler

Decode = Callable[[bytes | Raw], Any]

NULL = Raw(b"null")

_SHORT = 2 * MAX_NESTING  # JSON of this length cannot be nested past the limit.
_WORTH_WALKING, _FEW = 2048, 16
_MOST_KINDS, _FEW_KEYS = 1024, 8
_NOTHING_TO_CHECK = frozenset({str, int, bool, type(None), bytes, Raw})
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NEWLINE, _PACKED_FLOAT, _PACKED_TIME = 0x0A, 0xCB, 0xFF
_PACKED_AWARE_TIME = re.compile(rb"\xff(?<=[\xd6\xd7\x0c]\xff)")
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")


_dump = msgspec.json.Encoder(enc_hook=dump_foreign).encode
_dump_whole = msgspec.json.Encoder(enc_hook=dump_whole).encode


def _fields_of(value: Any) -> Any:
    if is_pydantic(type(value)):
        fields = vars(value)
        if len(fields) > len(type(value).__pydantic_fields__):  # A cached property is no field.
            fields = attributes_of(value) or {}
        return [*fields.values(), value.__pydantic_extra__]
    try:
        return simpler(value)
    except TypeError:  # a part of a model that only pydantic can write
        return None


# In this order, msgspec raises TypeError at a key that is not text.
_pack = msgspec.msgpack.Encoder(enc_hook=_fields_of, order="deterministic").encode
_pack_any_keys = msgspec.msgpack.Encoder(enc_hook=_fields_of).encode


def encode(value: Any, *, whole: bool = False) -> bytes:
    """Write a payload as JSON on one line.

    Args:
        value: A JSON value, dataclass, msgspec struct or pydantic model, or any nesting of them.
        whole: Whether covey will read it, as in a call or task. Each time then keeps the name of
            its zone, and a private attribute that is set is refused.

    Raises:
        InvalidPayload: The value has no JSON form, would arrive changed, holds NaN or infinity,
            or is nested more than 200 deep.
        LimitExceeded: The JSON is larger than 64 MiB.
    """
    try:
        data = _dump_whole(value) if whole else _dump(value)
    except Unfaithful as error:
        raise InvalidPayload(
            f"The payload cannot be sent: {error}. Send what should travel in plain fields, "
            'or send `model_dump(mode="json")`.'
        ) from error
    except (TypeError, ValueError, RecursionError) as error:
        if "surrogate" in str(error) and (hidden := hide_surrogates(value)) is not value:
            return mark_surrogates(encode(hidden, whole=whole))
        raise InvalidPayload(
            f"The payload cannot be sent: {error}. Use JSON values, dataclasses, msgspec structs "
            f"or pydantic models, nested at most {MAX_NESTING} deep."
        ) from error
    if len(data) > _SHORT:
        _check_long(value, data)
    if type(value) not in _NOTHING_TO_CHECK:
        # MessagePack keeps what JSON loses, so its bytes rule out most values without a walk.
        try:
            unsorted = len(data) > _WORTH_WALKING and _keys_are_text(value, data)
            packed = _pack_any_keys(value) if unsorted else _pack(value)
        except (TypeError, OverflowError):
            packed = _pack_unusual(value, data)
        if _PACKED_FLOAT in packed and _PACKED_NON_FINITE.search(packed):
            _refuse_non_finite(value)
        if whole and _PACKED_TIME in packed and _PACKED_AWARE_TIME.search(packed):
            data = _zoned(value, data)
    # Only a msgspec.Raw brings line breaks, and on the bus one would end its envelope.
    return data.replace(b"\n", b" ") if _NEWLINE in data else data


def encode_whole(value: Any) -> bytes:
    return encode(value, whole=True)


class _FieldGetters(dict[type, Callable[[Any], Any] | None]):
    """For a dataclass or struct that has been flat so far, what lists the values of its fields."""

    def __missing__(self, kind: type) -> Callable[[Any], Any] | None:
        getter: Callable[[Any], Any] | None = None
        if issubclass(kind, msgspec.Struct):
            getter = msgspec.structs.astuple
        elif dataclasses.is_dataclass(kind) and not is_pydantic(kind):
            names = [field.name for field in dataclasses.fields(kind)]
            # With one name, attrgetter would not give a tuple.
            getter = attrgetter(*names, names[0]) if names else None
        if len(self) > _MOST_KINDS:
            self.clear()
        return self.setdefault(kind, getter)


_getters = _FieldGetters()
_FLAT = frozenset({str, int, bool, type(None)})
# The types that have held long buffers. Only their values are searched before they are written.
_with_buffers: set[type] = set()


def encode_for_bus(value: Any) -> bytes:
    """Like `encode_whole`, but long buffers go beside the JSON. Only a `decoder` reads that."""
    kind = type(value)
    # Text and integers, alone or in one record or dict, have nothing that JSON could lose.
    try:
        flat = True
        if fields := _getters[kind]:
            for part in fields(value):
                if type(part) not in _FLAT:
                    flat, _getters[kind] = False, None
                    break
        elif kind is dict and len(value) <= _FEW_KEYS:
            for key, part in value.items():
                if type(key) is not str or type(part) not in _FLAT:
                    flat = False
                    break
        else:
            flat = kind in _FLAT
        if flat and len(data := _dump(value)) <= MAX_PAYLOAD:
            return data
    except (AttributeError, ValueError):
        pass  # The general path mends it, or says what is wrong.
    if kind in _with_buffers and (packed := _beside(value)):
        return packed
    try:
        data = encode(value, whole=True)
    except LimitExceeded:  # It may fit without base64.
        if packed := _beside(value):
            return packed
        raise
    return (_beside(value) or data) if len(data) > LARGE and kind not in _with_buffers else data


def _beside(value: Any) -> bytes | None:
    try:
        packed = with_buffers(value, encode_whole)
    except (TypeError, RecursionError):
        return None  # `encode` says what is wrong.
    if packed:
        _check_size(packed)
        if len(_with_buffers) < _MOST_KINDS:
            _with_buffers.add(type(value))
    return packed


def _check_size(data: bytes) -> None:
    if len(data) > MAX_PAYLOAD:
        raise LimitExceeded(
            "The payload's size in bytes",
            size=len(data),
            limit=MAX_PAYLOAD,
            remedy="Send it in pieces, or send a reference to it.",
        )


def _check_long(value: Any, data: bytes) -> None:
    _check_size(data)
    if type(value) is not str and _too_deep(data):
        raise InvalidPayload(f"The payload is nested more than {MAX_NESTING} deep. Flatten it.")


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


def _keys_are_text(value: Any, data: bytes) -> bool:
    """True if a look at a few containers proves it. That spares `_pack` sorting a long dict."""
    if b"{" not in data:
        return True
    found, objects = [value], 0
    for item in found:
        parts = item
        if isinstance(item, dict):
            "".join(item)  # raises TypeError, as `_pack` would
            parts = item.values()
            if not _has_more(data, b"{", objects := objects + 1):
                return True
        elif type(item) is not list:
            if (attributes := attributes_of(item)) is None:
                return False
            parts = attributes.values()
        found += islice((part for part in parts if type(part) not in SCALARS), _FEW)
        if len(found) > _FEW:
            return False
    return True


def _pack_unusual(value: Any, data: bytes) -> bytes:
    """Pack a value with keys that are not text, a set with no order, or a huge integer."""
    _refuse_equal_keys(value, data)
    try:
        return _pack_any_keys(value)
    except OverflowError:  # MessagePack has no integers past 64 bits, so nothing is ruled out.
        return _pack([math.nan, datetime.now(UTC)])


def _refuse_equal_keys(value: Any, data: bytes) -> None:
    """Refuse keys such as 1 and "1". JSON writes them alike, and a reader keeps only the last."""
    with contextlib.suppress(msgspec.DecodeError, ValueError):
        if _dump(msgspec.json.decode(data)) == data:
            return
    for part in parts_in(value):
        if isinstance(part, Mapping) and len(set(map(type, part))) > 1:
            with contextlib.suppress(TypeError):  # Only pydantic can write these keys.
                ((key, count),) = Counter(_dump({key: 0})[1:-3] for key in part).most_common(1)
                if count > 1:
                    raise InvalidPayload(
                        f"The payload has {count} keys in one dict that JSON writes as "
                        f"{key.decode():.80}, so only one would arrive. Use keys of one type."
                    )


def _leaves(value: Any) -> Iterator[Any]:
    stack = [msgspec.to_builtins(value, builtin_types=[bytes, datetime], enc_hook=_fields_of)]
    while stack:
        if (kind := type(item := stack.pop())) is dict:
            stack += item
            stack += item.values()
        elif kind is list or kind is tuple:
            stack += item
        elif kind is not str:
            yield item


def _refuse_non_finite(value: Any) -> None:
    """Refuse NaN and infinity, which JSON would turn into null."""
    for leaf in _leaves(value):
        if isinstance(leaf, float) and not math.isfinite(leaf):
            raise InvalidPayload(
                f"The payload holds {leaf}, which JSON cannot carry. Send None or a string instead."
            )


def _zoned(value: Any, data: bytes) -> bytes:
    # A number can pack like a time, so the text is searched before the value is walked.
    if find_clock(data) and any(map(zone_of, _leaves(value))):
        _check_long(value, data := with_zones(value, data))
    return data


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
        if not first:  # Stored data is checked for every kind of loss by its reader.
            load = refusing_subclasses(kind, load)
    except (TypeError, NameError) as error:
        raise InvalidPayload(f"{kind} cannot describe a payload: {error}") from error
    name = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
    expected = "JSON value" if kind is Any else name
    # A Raw part is read later, by a decoder that needs to find its zones still there.
    zones = not any(part is Raw for part in types_in(kind))
    # Some parts of such a type are given their own types later, and must keep their zones.
    untyped = getattr(kind, "_typed_later", False)

    open_ended = any(part in (Any, object, dict, list, tuple) for part in types_in(kind))
    direct = takes_tokens(kind)

    def load_marked(data: bytes) -> Any:
        if kind is Raw and not first:  # It is for a reader outside covey, such as an HTTP client.
            data = without_marked_arrays(without_zones(data))
        read = partial(load_surrogates, load) if SURROGATE_MARK in data else load
        zoned = zones and ZONE_MARK in data
        value = load_zones(read, data, untyped=untyped) if zoned else read(data)
        return load_arrays(value, data, untyped=open_ended) if ARRAY_MARK in data else value

    def decode(data: bytes | Raw) -> Any:
        try:
            if len(data) > LARGE and has_buffers(data):
                return load_buffers(load_marked, data) if direct else load_marked(inlined(data))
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
