"""The envelope, and messages of envelopes as JSON Lines. docs/protocol.md is the reference."""

import itertools
import secrets
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from covey.protocol import errors
from covey.protocol.errors import CoveyError, InvalidEnvelope, RemoteError
from covey.protocol.limits import MAX_ENVELOPE
from covey.protocol.tracebacks import users_traceback
from covey.protocol.writing import Unfaithful

VERSION = 1

Kind = Literal["request", "response", "broadcast", "heartbeat"]
# Only the ingress takes "submit" and "result".
Action = Literal[
    "call", "stream", "gather", "poll", "repeat", "credit", "cancel", "submit", "result"
]
Status = Literal["ok", "error", "chunk", "end", "started", "busy", "sent", "unknown"]
# A call's place among its caller's calls to one actor: the caller's id, the call's number, and the
# numbers of the open call that it follows (or 0) and of the oldest open call.
Place = tuple[str, int, int, int]


class Envelope(Struct, omit_defaults=True, gc=False):
    """One request, response, broadcast or heartbeat. Unknown fields are ignored."""

    sender: str
    receiver: str
    type: Kind
    payload: Raw
    timestamp: float
    correlation_id: str
    method: str = ""
    time_left: float | None = None
    attempt: int = 1
    action: Action = "call"
    status: Status = "ok"
    load: int = 0
    max_load: int | None = None
    seq: int = 0
    crashes: int = 0
    incarnation: str = ""
    resent: bool = False
    idempotency_key: str = ""
    chain: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    reduce: str = ""
    hops: int = 0
    trace: str = ""
    version: int = VERSION
    key: str | None = None
    place: Place | None = None


# The runtime's own errors keep their type at the caller, instead of becoming a RemoteError.
_PASSED_ON = (
    errors.ActorMismatch,
    errors.CallTimeout,
    errors.Deadlock,
    errors.InvalidPayload,
    errors.OutcomeUnknown,
    errors.StorageFull,
)
_LONGEST_TEXT = 16_000


class Failure(Struct, omit_defaults=True):
    """The payload of a response whose status is "error"."""

    type: str
    message: str
    traceback: str = ""
    suggestions: tuple[str, ...] = ()

    @classmethod
    def of(cls, error: BaseException, *, raised: bool = False) -> "Failure":
        """Describe an exception so that it can be sent. Long text is cut to 16,000 characters.

        Args:
            error: The exception.
            raised: Whether a handler raised it, in which case its traceback is sent too.
        """
        described = traceback.TracebackException.from_exception(error)  # survives a broken __str__
        # A value that would arrive changed is refused by the runtime. A retry cannot help.
        is_refusal = isinstance(error.__cause__, Unfaithful)
        trace = users_traceback(error) if raised and not is_refusal else ""
        return cls(
            type(error).__name__,
            _printable(str(described)[:_LONGEST_TEXT]),
            _printable(trace[-_LONGEST_TEXT:]),
            tuple(map(_printable, error.suggestions)) if isinstance(error, CoveyError) else (),
        )

    def error(self, member: str) -> CoveyError:
        """Build the exception that the caller should raise.

        Args:
            member: The id of the replica that reported the failure.

        Returns:
            ActorMismatch, CallTimeout, Deadlock, InvalidPayload, OutcomeUnknown or StorageFull
            if the runtime itself reported one of those, and otherwise RemoteError.
        """
        for kind in _PASSED_ON:
            if kind.__name__ == self.type and not self.traceback:
                return kind(self.message)
        return RemoteError(
            member=member,
            type_name=self.type,
            message=self.message,
            traceback=self.traceback,
            suggestions=self.suggestions,
        )


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def correlation_ids(token: Callable[[int], str] = secrets.token_hex) -> Iterator[str]:
    """Globally unique ids: a random prefix, then a count.

    They are hexadecimal because people pass them to commands, where a leading "-" is an option.
    """
    return map(f"{token(12)}%x".__mod__, itertools.count())


encode_envelopes = msgspec.json.Encoder().encode_lines
"""Write an iterable of envelopes as the bytes of one NATS message, one envelope on each line."""

_decoder = msgspec.json.Decoder(Envelope)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode_envelope(line: bytes) -> Envelope:
    if len(line) > MAX_ENVELOPE:
        raise InvalidEnvelope(
            f"An envelope has {len(line):,} bytes; the limit is {MAX_ENVELOPE:,}."
        )
    try:
        return _decoder.decode(line)
    except _UNREADABLE as error:
        raise InvalidEnvelope(f"Not an envelope: {error}. Send one JSON object a line.") from None


def decode_envelopes(data: bytes) -> tuple[list[Envelope], list[InvalidEnvelope]]:
    """Read one NATS message, which holds one envelope on each line.

    Args:
        data: The body of the message.

    Returns:
        The valid envelopes, and an error for each line that is not one. Nothing is raised, so
        one bad line does not lose the others.
    """
    if len(data) <= MAX_ENVELOPE:
        try:
            return _decoder.decode_lines(data), []
        except _UNREADABLE:
            pass
    if data.startswith(b"\0{"):
        try:
            return [_decode_large(data)], []
        except InvalidEnvelope as error:
            return [], [error]
    envelopes, refused = [], []
    for line in filter(bytes.strip, data.split(b"\n")):
        try:
            envelopes.append(decode_envelope(line))
        except InvalidEnvelope as error:
            refused.append(error)
    return envelopes, refused


def encode_head(envelope: Envelope) -> bytes:
    """What precedes a large payload, which then follows as it is, so that nobody scans it."""
    return b"\0" + encode_envelopes([msgspec.structs.replace(envelope, payload=Raw(b"null"))])


def _decode_large(data: bytes) -> Envelope:
    end = data.find(b"\n") + 1
    if not end or end == len(data):
        raise InvalidEnvelope("A message that begins with a zero byte needs a line and a payload.")
    envelope = decode_envelope(data[1:end])
    envelope.payload = Raw(memoryview(data)[end:])
    return envelope


def json_schema() -> dict[str, Any]:
    """JSON Schema for an envelope, with an error's payload under `$defs`."""
    (envelope, _), definitions = msgspec.json.schema_components([Envelope, Failure])
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **envelope,
        "$defs": definitions,
    }
