"""HighwayHash-64, the checksum of a JetStream record. No library for it ships wheels.

Each text is hashed 32 bytes at a time, in order, so NumPy takes a step of all of them at once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_U64 = np.dtype("<u8")
_SEEDS = np.array(
    [
        [0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3],
        [0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377],
    ],
    _U64,
)
_ZIPPER = np.add.outer([0, 16], [3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7]).ravel()
_HALF, _LOW = np.uint64(32), np.uint64(0xFFFFFFFF)


def digests(key: bytes, texts: Sequence[bytes]) -> list[bytes]:
    """Eight bytes for each text, under a key of 32."""
    lanes = np.frombuffer(key, _U64)
    start = [_SEEDS[0] ^ lanes, _SEEDS[1] ^ _swap_halves(lanes), *_SEEDS]
    state = np.repeat(np.array(start, _U64)[:, None], len(texts), axis=1)
    # Longest first, so that the texts which still have packets are always the first rows.
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    ordered = [texts[index] for index in order]
    counts, rests = np.divmod([len(text) for text in ordered], 32)
    whole = b"".join(memoryview(text)[: len(text) & ~31] for text in ordered)
    packets, firsts = np.frombuffer(whole, _U64).reshape(-1, 4), np.cumsum(counts) - counts
    for step, rows in enumerate(np.searchsorted(-counts, -np.arange(counts[0])).tolist()):
        _update(state[:, :rows], packets[firsts[:rows] + step])

    uneven = np.flatnonzero(rests)
    part, sizes = state[:, uneven].copy(), rests[uneven, None].astype("<u4")
    part[0] += sizes.astype(_U64) << _HALF | sizes
    halves = part[1].view("<u4")
    halves[:] = halves << sizes | halves >> (32 - sizes)
    lasts = b"".join(_last_packet(ordered[index]) for index in uneven.tolist())
    _update(part, np.frombuffer(lasts, _U64).reshape(-1, 4))
    state[:, uneven] = part

    for _ in range(4):
        _update(state, _swap_halves(state[0][:, [2, 3, 0, 1]]))
    sums = np.empty(len(texts), _U64)
    sums[order] = state[:, :, 0].sum(axis=0)
    data = sums.tobytes()
    return [data[at : at + 8] for at in range(0, len(data), 8)]


def _update(state: NDArray[Any], packets: NDArray[Any]) -> None:
    v0, v1, mul0, mul1 = state
    v1 += mul0 + packets
    mul0 ^= (v1 & _LOW) * (v0 >> _HALF)
    v0 += mul1
    mul1 ^= (v0 & _LOW) * (v1 >> _HALF)
    v0 += v1.view(np.uint8).take(_ZIPPER, axis=1).view(_U64)
    v1 += v0.view(np.uint8).take(_ZIPPER, axis=1).view(_U64)


def _swap_halves(lanes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(lanes >> _HALF | lanes << _HALF)


def _last_packet(text: bytes) -> bytes:
    rest = text[len(text) & ~31 :]
    words, odd = rest[: len(rest) & ~3], rest[len(rest) & ~3 :]
    if len(rest) >= 16:
        return words.ljust(28, b"\0") + rest[-4:]
    ending = bytes([odd[0], odd[len(odd) // 2], odd[-1]]) if odd else b""
    return words.ljust(16, b"\0") + ending.ljust(16, b"\0")
