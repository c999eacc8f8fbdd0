"""Names of fleets, roles, members and methods, and the subjects built from them."""

import hashlib
import re
from functools import lru_cache

from covey.protocol.errors import InvalidName
from covey.protocol.limits import MAX_NAME

_NAME = re.compile(r"[A-Za-z0-9_-]+")
# Room is kept after a role for the "-N" of its members.
_MAX_ROLE = MAX_NAME - 8


def is_name(name: object, longest: int = MAX_NAME) -> bool:
    return isinstance(name, str) and len(name) <= longest and bool(_NAME.fullmatch(name))


def check_name(name: str, what: str) -> str:
    """Return `name` if it can be part of a NATS subject.

    Args:
        name: Up to 64 characters (56 for a role) from A-Z, a-z, 0-9, `_` and `-`.
        what: What is being named, such as "role" or "method", for the error message.

    Raises:
        InvalidName: The name is empty, is too long, or has another character.
    """
    longest = _MAX_ROLE if what == "role" else MAX_NAME
    if not is_name(name, longest):
        raise InvalidName(
            f"{name!r:.80} is not a valid {what} name. "
            f"Use 1 to {longest} characters from A-Z, a-z, 0-9, '_' and '-'."
        )
    return name


def check_unicode(text: str, what: str) -> str:
    """Refuse a lone surrogate, as in a file's name that is not UTF-8. Only payloads carry one."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidName(
                f"{text!a:.80} is not {what}: it holds half a character. Give valid Unicode."
            ) from None
    return text


def key_token(text: str) -> str:
    """Turn any text into one token of a NATS subject.

    Returns:
        The text itself if it is a valid name, and otherwise `=` followed by its digest.
    """
    if is_name(text):
        return text
    return "=" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:40]


def member_id(role: str, index: int) -> str:
    return f"{role}-{index}"


@lru_cache(maxsize=16_384)  # a caller sorts the members at every change
def natural_order(member: str) -> tuple[str, int, str]:
    """A sort key that puts reader-2 before reader-10."""
    role, _, index = member.rpartition("-")
    return role, len(index), index


class Subjects:
    """The NATS subjects of one fleet. They share a prefix, so fleets on one server stay apart.

    Args:
        fleet: The name of the fleet.

    Attributes:
        prefix: What every subject of the fleet begins with.
        door: The ingress subject, where plain NATS clients send their requests.

    Raises:
        InvalidName: `fleet` is not a valid name.
    """

    def __init__(self, fleet: str) -> None:
        self.fleet = check_name(fleet, "fleet")
        self.prefix = f"covey.{fleet}"
        self.door = f"{self.prefix}.door"

    def hop(self, receiver: str, sender: str) -> str:
        """The subject on which `sender` hands envelopes to its neighbour `receiver`."""
        return f"{self.prefix}.to.{receiver}.{sender}"

    def role(self, role: str, sender: str) -> str:
        """The subject on which `sender` hands one envelope to several neighbours of one `role`."""
        return f"{self.prefix}.role.{role}.{sender}"

    def beat(self, member: str) -> str:
        """The subject on which `member` publishes its heartbeats."""
        return f"{self.prefix}.beat.{member}"

    def probe(self, member: str) -> str:
        """The subject on which `member` is asked whether it is still alive."""
        return f"{self.prefix}.probe.{member}"

    def control(self, peer: str, command: str) -> str:
        """The subject on which `peer` takes `command`, without going through the topology."""
        return f"{self.prefix}.control.{peer}.{command}"

    def stream(self, store: str) -> str:
        """The name of the JetStream stream that holds `store`."""
        # No name holds the separator, so two fleets can never spell the same stream.
        return f"covey~{self.fleet}~{store}"

    def stored(self, store: str, key: str) -> str:
        """The subject to which `key` of `store` is written."""
        return f"{self.prefix}.store.{store}.{key}"

    def changed(self, store: str, key: str) -> str:
        """The subject on which the server republishes a write to `key` of `store`, once stored."""
        return f"{self.prefix}.changed.{store}.{key}"
