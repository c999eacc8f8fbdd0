"""Values to JSON, with proof that they will come back as they are."""

import contextlib
import marshal
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any, get_origin

from covey.protocol import InvalidPayload, LimitExceeded, decode, encode
from covey.protocol.losses import first_dropped, first_loss
from covey.protocol.marks import with_zones
from covey.protocol.payloads import stored_decoder
from covey.protocol.values import types_in
from covey.workflows.errors import InvalidValue

_KEEP_ALL = (Any, str, int, bool, None, type(None), list, dict)


class Codec:
    """Stores one declared thing, such as a state field. The first of `kinds` that fits is used."""

    def __init__(self, label: str, *kinds: Any) -> None:
        self.label, self._kinds = label, kinds or (Any,)
        # Values of these types are sure to come back as they are, so they need no proof.
        first = self._kinds[0]
        self._exact = {kind for kind in (str, int, bool) if first is kind or first is Any}

    @cached_property
    def _decoders(self) -> list[tuple[Any, Callable[[Any], Any], bool]]:
        # Built on first use: a graph without checkpoints may hold values of any type.
        return [(kind, stored_decoder(kind), _may_drop(kind)) for kind in self._kinds]

    @cached_property
    def _equal_is_enough(self) -> bool:
        """`==` is much quicker than a walk, but overlooks zones, factories and maximum lengths."""
        parts = [get_origin(part) or part for kind in self._kinds for part in types_in(kind)]
        subtle = (datetime, defaultdict, deque)
        return parts != [Any] and not any(part in subtle for part in parts)

    def encode(self, value: Any) -> bytes:
        try:
            return encode(value) if type(value) in self._exact else with_zones(value, encode(value))
        except (InvalidPayload, LimitExceeded) as error:
            raise InvalidValue(f"{self.label} cannot be stored. {error}") from None

    def load(self, data: bytes | bytearray, *, lenient: bool = False) -> Any:
        """Raises InvalidValue if the type refuses the data or, unless `lenient`, drops any."""
        if data == b"null":
            return None
        problems: list[Any] = []
        dropped = None
        try:
            for kind, read, may_drop in self._decoders:
                if dropped and kind is Any:
                    break
                try:
                    value = read(data)
                except InvalidPayload as error:
                    problems.append(error)
                    continue
                if lenient or not may_drop or (path := _dropped(data, value)) is None:
                    return value
                dropped = dropped or f"It has no place for `${path}`, which would be lost"
        except InvalidPayload as error:
            problems.append(error)
        raise InvalidValue(f"{self.label} does not fit its declared type. {dropped or problems[0]}")

    def convert(self, plain: Any) -> Any:
        """A plain JSON value, as the declared type."""
        return self.load(self.encode(plain))

    def dump(self, value: Any) -> tuple[bytes, Any]:
        """The JSON, and the value to go on with: the one a resumed run would see."""
        data = self.encode(value)
        if type(value) in self._exact:
            return data, value
        back = self.load(data)
        if _same_builtins(value, back):
            return data, value
        if self._equal_is_enough and (back == value) is True:
            return data, back
        if lost := first_loss(value, back):
            _, was, becomes = lost
            raise InvalidValue(
                f"{self.label} holds {was!r:.80}, which would come back from a checkpoint as "
                f"{becomes!r:.80}. Declare its exact type, or store plain JSON values."
            )
        # A type that was gained may have filled in defaults, such as a random id. They must last.
        with contextlib.suppress(InvalidValue):
            if (whole := self.encode(back)) != data and not first_loss(
                back, last := self.load(whole)
            ):
                return whole, last
        return data, back


def _may_drop(kind: Any) -> bool:
    return any(getattr(part, "__origin__", part) not in _KEEP_ALL for part in types_in(kind))


def _dropped(data: bytes | bytearray, value: Any) -> str | None:
    try:
        if encode(value) == data:
            return None
    except InvalidPayload:  # what cannot be written again can still be compared
        pass
    return first_dropped(decode(bytes(data)), value)


def _same_builtins(value: Any, back: Any) -> bool:
    """Unlike `==`, marshal tells a dict from a Counter and 1 from 1.0. Its bytes are not kept."""
    try:
        return type(value) is type(back) and marshal.dumps(value, 2) == marshal.dumps(back, 2)
    except ValueError:
        return False
