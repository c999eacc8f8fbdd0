"""Matches stored answers to the questions of `interrupt()`, and pauses on the rest. No I/O."""

import hashlib
import json
import logging
from collections.abc import Mapping, Set
from enum import EnumType
from typing import Any, Literal, get_args, get_origin

from covey.protocol import decode, encode
from covey.protocol.signatures import json_schema
from covey.protocol.values import attributes_of
from covey.workflows.codec import Codec
from covey.workflows.control import Interrupt
from covey.workflows.copies import detached
from covey.workflows.engine.deadlines import Deadline, Duration
from covey.workflows.engine.scope import NodeAttempt
from covey.workflows.errors import GraphInterrupt, InvalidAnswer, InvalidValue, PauseTimeout
from covey.workflows.log.records import Paused
from covey.workflows.log.thread import Frame

_QUESTION = Codec("The value given to interrupt()")


def ask(asker: NodeAttempt, value: Any, response_schema: Any, timeout: Duration | None) -> Any:
    """Return the stored answer to `value`, or else note a pause and unwind the node."""
    deadline = None if timeout is None else Deadline.of(timeout)
    id = place = asker.key_for("<pause>")
    choices, record = _choices(response_schema), None
    unwind: BaseException = GraphInterrupt()
    if recorder := asker.run.recorder:
        stored, question = recorder.stored, _QUESTION.encode(value)
        # The id comes from what is asked, so an answer can reach no other question.
        id = asker.key_for(f"<pause>={fingerprint(value)}")
        if _is_known_by_place(stored, place, question):
            id = place
        if id in stored.timed_out:
            raise PauseTimeout(f"The question of {asker.node!r} was not answered in time.")
        if (answer := stored.answers.get(id)) is not None:
            try:
                return Codec("The answer", response_schema or Any).load(answer)
            except InvalidValue as error:
                unwind = InvalidAnswer(f"{error}.", [id])
        elif stored.places.get(place, place) in stored.answers:
            logging.getLogger("covey").warning(
                "%r now asks another question than the one that was answered, so it pauses "
                "again. If the question varies between attempts, build it in a @task.",
                asker.node,
            )
        listed = _QUESTION.encode(choices)
        record = Paused(asker.run.frame, asker.index, asker.node, id, question, listed, place)
        if response_schema is not None and choices is None:
            record.schema = _QUESTION.encode(json_schema(response_schema))
    asker.run.pause(asker, Interrupt(detached(value), id, choices), record, deadline)
    raise unwind


def _choices(kind: Any) -> list[Any] | None:
    if kind is bool:
        return [True, False]
    if isinstance(kind, EnumType):
        return [member.value for member in list[Any](kind)]
    return list(get_args(kind)) if get_origin(kind) is Literal else None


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


def _is_known_by_place(frame: Frame, place: str, question: bytes) -> bool:
    """Threads from 0.1.0 name a pause by its place alone. Says whether this question is one."""
    if pause := frame.pauses.get(place) or frame.answered.get(place):
        return bool(decode(pause.value) == decode(question))
    return place in frame.answers
