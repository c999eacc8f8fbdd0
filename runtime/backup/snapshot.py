"""Encodes messages as a JetStream snapshot, the one way to give a server sequences and times.

It is the snapshot of a file store: a compressed tar of the stream's settings and its blocks of
records. Every supported server loads that kind, whereas 2.14 cannot load what 2.15 writes.
"""

import hashlib
import struct
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import cramjam
import msgspec

from covey.protocol.limits import MIB
from covey.runtime.backup.records import SavedMessage

# This plus one more message is the most that a server puts in a block.
_BLOCK_BYTES = 7 * MIB
# A server spends memory on each gap inside a block, and none on the gaps between blocks.
_BLOCK_SPAN = 32_768
_HAS_HEADERS, _ERASED = 1 << 31, 1 << 63
_RECORD_OVERHEAD = 30
# Snappy's stream identifier, which a reader skips wherever it comes between frames.
FILLER = b"\xff\x06\x00\x00sNaPpY"


def encode(
    config: Mapping[str, Any], messages: Iterable[SavedMessage], *, last_sequence: int
) -> Iterator[bytes]:
    """Yield the snapshot in pieces, so that only one block is in memory at a time."""
    name = config["name"]
    settings = msgspec.json.encode({"Created": datetime.now(UTC), **config})
    yield _file("meta.inf", settings)
    yield _file("meta.sum", _checksums(name, [settings])[0].hex().encode())
    for index, block in enumerate(_blocks(messages, last_sequence), 1):
        yield _file(f"msgs/{index}.blk", _records(f"{name}-{index}", block))
    yield bytes(cramjam.snappy.compress(bytes(2 * tarfile.BLOCKSIZE)))


def stored_size(message: SavedMessage) -> int:
    """What a message counts toward a stream's `max_bytes`."""
    headers, subject = len(_header_block(message)), len(message.subject.encode())
    return _RECORD_OVERHEAD + subject + (headers and headers + 4) + len(message.data)


def _blocks(messages: Iterable[SavedMessage], last_sequence: int) -> Iterator[list[SavedMessage]]:
    block: list[SavedMessage] = []
    size = 0
    for message in messages:
        if block and (size > _BLOCK_BYTES or message.sequence - block[0].sequence > _BLOCK_SPAN):
            yield block
            block, size = [], 0
        block.append(message)
        size += stored_size(message)
    if block:
        yield block
    if last_sequence > (block[-1].sequence if block else 0):
        # An erased record keeps the stream from giving out the sequences up to it again.
        yield [SavedMessage("", last_sequence | _ERASED, block[-1].time if block else 0, {}, b"")]


def _records(key: str, block: list[SavedMessage]) -> bytes:
    records, checked = [], []
    for message in block:
        subject, headers = message.subject.encode(), _header_block(message)
        place = struct.pack("<Qq", message.sequence, message.time)
        size = stored_size(message) | (_HAS_HEADERS if headers else 0)
        head = struct.pack("<I", size) + place + struct.pack("<H", len(subject)) + subject
        records.append(head + (headers and struct.pack("<I", len(headers)) + headers))
        checked.append(place + subject + headers + message.data)
    parts = zip(records, (m.data for m in block), _checksums(key, checked), strict=True)
    return b"".join(piece for part in parts for piece in part)


def _header_block(message: SavedMessage) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in message.headers.items())
    return f"NATS/1.0\r\n{lines}\r\n".encode() if lines else b""


def _checksums(key: str, texts: list[bytes]) -> list[bytes]:
    from covey.runtime.backup.highwayhash import digests  # NumPy is slow to import

    return digests(hashlib.sha256(key.encode()).digest(), texts)


def _file(name: str, data: bytes) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), 0o600
    padding = bytes(-len(data) % tarfile.BLOCKSIZE)
    return bytes(cramjam.snappy.compress(b"".join([entry.tobuf(), data, padding])))
