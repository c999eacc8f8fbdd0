"""Values to JSON, with proof that they will come back as they are."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec

from covey.protocol import InvalidPayload, LimitExceeded, decoder, encode
from covey.workflows.errors import InvalidValue


class Codec:
    """Stores one declared thing, such as a state field. The first of `kinds` that fits is used."""

    def __init__(self, label: str, *kinds: Any) -> None:
        self.label, self._kinds = label, kinds or (Any,)

    @cached_property
    def _decoders(self) -> list[Callable[[Any], Any]]:
        # Built on first use: a graph without checkpoints may hold values of any type.
        return [decoder(kind) for kind in self._kinds]

    def encode(self, value: Any) -> bytes:
        try:
            return encode(value)
        except (InvalidPayload, LimitExceeded) as error:
            raise InvalidValue(f"{self.label} cannot be stored. {error}") from None

    def load(self, data: bytes | bytearray) -> Any:
        if data == b"null":
            return None
        problems = []
        try:
            for decode in self._decoders:
                try:
                    return decode(data)
                except InvalidPayload as error:
                    problems.append(error)
        except InvalidPayload as error:
            problems.append(error)
        raise InvalidValue(f"{self.label} does not fit its declared type. {problems[0]}")

    def convert(self, plain: Any) -> Any:
        """A plain JSON value, as the declared type."""
        return self.load(self.encode(plain))

    def dump(self, value: Any) -> tuple[bytes, Any]:
        """The JSON, and the value to go on with: the one a resumed run would see."""
        data = self.encode(value)
        back = self.load(data)
        if (back == value) is True:
            return data, value
        if lost := _first_loss(value, back):
            was, becomes = lost
            raise InvalidValue(
                f"{self.label} holds {was!r:.80}, which would come back from a checkpoint as "
                f"{becomes!r:.80}. Declare its exact type, or store plain JSON values."
            )
        return data, back


def _first_loss(value: Any, back: Any) -> tuple[Any, Any] | None:
    """The first part of `value` that `back` fails to preserve. Gaining a type is no loss."""
    if isinstance(value, list | tuple) and isinstance(back, list | tuple):
        pairs = zip(value, back, strict=True)
    elif isinstance(value, dict) and isinstance(back, dict):
        if len(back) < len(value) or any(type(k) is not str and k not in back for k in value):
            return value, back
        pairs = zip(value.values(), map(back.get, value, value.values()), strict=True)
    elif type(value) in (dict, list, str, int) or value == back:
        return None
    elif type(value) is type(back) and (attributes := attributes_of(value)):
        return _first_loss(attributes, attributes_of(back))
    else:
        return value, back
    return next(filter(None, (_first_loss(*pair) for pair in pairs)), None)


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, struct or pydantic model."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if hasattr(value, "model_fields_set") else None
