"""What a gather returns."""

from dataclasses import dataclass
from typing import Any

from covey.protocol import CallTimeout, CoveyError, Failure, decode
from covey.runtime.calls.scatter import Origin


class MemberLost(CoveyError):
    """A member died or stopped before it answered."""


@dataclass(frozen=True)
class Gathered:
    """`answers` holds each member's result, or with a reducer `value` holds their merge."""

    answers: dict[str, Any]
    value: Any
    contributors: tuple[str, ...]
    missing: dict[str, CoveyError]

    @property
    def complete(self) -> bool:
        return not self.missing


def absentees(origin: Origin) -> dict[str, CoveyError]:
    """Why each member that gave no answer did not, in the members' order."""
    failures = {p.members[0]: p.value for p in origin.results.pieces if p.failed}
    missing: dict[str, CoveyError] = {}
    for id in (member.id for member in origin.members):
        if id in failures:
            missing[id] = decode(failures[id], Failure).error(id)
        elif id in origin.results.missing:
            lost = MemberLost(f"{id} was lost before it answered.")
            late = CallTimeout(f"{id} did not answer in time. Raise `timeout`.")
            missing[id] = lost if id in origin.lost else late
    return missing
