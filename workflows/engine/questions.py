"""Matches stored answers to the questions of `interrupt()`. No I/O."""

import hashlib
import json
from collections.abc import Mapping, Set
from typing import Any

from covey.protocol import decode, encode
from covey.workflows.codec import attributes_of
from covey.workflows.log.thread import Frame


def fingerprint(question: Any) -> str:
    """The same in every process, whatever the order of the question's sets and keys."""
    return hashlib.blake2b(_text(question).encode(), digest_size=16).hexdigest()


def _text(value: Any) -> str:
    if not isinstance(value, type) and (attributes := attributes_of(value)) is not None:
        value = attributes
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{_text(k)}:{_text(v)}" for k, v in value.items())) + "}"
    if isinstance(value, Set):
        return "[" + ",".join(sorted(map(_text, value))) + "]"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_text, value)) + "]"
    try:
        return json.dumps(decode(encode(value)), sort_keys=True)
    except ValueError:  # Only the model around it knows how to store it.
        return ascii(value)


def is_known_by_place(frame: Frame, place: str, question: bytes) -> bool:
    """Threads from 0.1.0 name a pause by its place alone. Says whether this question is one."""
    if pause := frame.pauses.get(place) or frame.answered.get(place):
        return bool(decode(pause.value) == decode(question))
    return place in frame.answers
