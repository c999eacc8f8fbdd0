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
    longest = _MAX_ROLE if what == "role" else MAX_NAME
    if not is_name(name, longest):
        raise InvalidName(
            f"{name!r:.80} is not a valid {what} name. "
            f"Use 1 to {longest} characters from A-Z, a-z, 0-9, '_' and '-'."
        )
    return name


def key_token(text: str) -> str:
    """One subject token for any text: the text itself if it is a name, else its digest."""
    if is_name(text):
        return text
    return "=" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:40]


def member_id(role: str, index: int) -> str:
    return f"{role}-{index}"


@lru_cache(maxsize=16_384)  # every node sorts the members at every change
def natural_order(member: str) -> tuple[str, int, str]:
    """A sort key that puts reader-2 before reader-10."""
    role, _, index = member.rpartition("-")
    return role, len(index), index


class Subjects:
    """Every subject of one fleet. They share a prefix, so fleets on one server stay apart."""

    def __init__(self, fleet: str) -> None:
        self.fleet = check_name(fleet, "fleet")
        self.prefix = f"covey.{fleet}"
        self.door = f"{self.prefix}.door"

    def hop(self, receiver: str, sender: str) -> str:
        """One edge of the topology, in one direction."""
        return f"{self.prefix}.to.{receiver}.{sender}"

    def beat(self, member: str) -> str:
        return f"{self.prefix}.beat.{member}"

    def probe(self, member: str) -> str:
        return f"{self.prefix}.probe.{member}"

    def control(self, peer: str, command: str) -> str:
        return f"{self.prefix}.control.{peer}.{command}"

    def stream(self, store: str) -> str:
        # No name holds the separator, so two fleets can never spell the same stream.
        return f"covey~{self.fleet}~{store}"

    def stored(self, store: str, key: str) -> str:
        return f"{self.prefix}.store.{store}.{key}"

    def changed(self, store: str, key: str) -> str:
        """Where the server repeats a write once it is stored."""
        return f"{self.prefix}.changed.{store}.{key}"
