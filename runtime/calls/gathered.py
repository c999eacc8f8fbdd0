"""What a gather returns."""

from dataclasses import dataclass
from typing import Generic

from covey.protocol import CallTimeout, CoveyError, Failure, decode
from covey.runtime.calls.scatter import Origin
from covey.runtime.core.results import Result


class MemberLost(CoveyError):
    """A member died or stopped before it answered."""


@dataclass(frozen=True)
class Gathered(Generic[Result]):
    """The outcome of a gather.

    Attributes:
        answers: Each member's result, by its id. Empty if a reducer merged them.
        value: The merged result, if a reducer was given.
        contributors: The ids of the members whose results are included.
        missing: For each other member, the error that says why it gave no result.
    """

    answers: dict[str, Result]
    value: Result
    contributors: tuple[str, ...]
    missing: dict[str, CoveyError]

    @property
    def complete(self) -> bool:
        """Whether every member answered."""
        return not self.missing


def absentees(origin: Origin) -> dict[str, CoveyError]:
    """Why each member that gave no answer did not, in the members' order."""
    failures = {p.members[0]: p.value for p in origin.results.pieces if p.failed}
    missing: dict[str, CoveyError] = {}
    if not failures and not origin.results.missing:
        return missing
    for id in (member.id for member in origin.members):
        if id in failures:
            missing[id] = decode(failures[id], Failure).error(id)
        elif id in origin.results.missing:
            lost = MemberLost(f"{id} was lost before it answered.")
            late = CallTimeout(f"{id} did not answer in time. Raise `timeout`.")
            missing[id] = lost if id in origin.lost else late
    return missing
