"""Every error that covey raises. Each says what happened, then what to do."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def suggest(name: str, known: Iterable[str]) -> str:
    """Write the end of an error message about an unknown name.

    Args:
        name: The name that was not found.
        known: The names that exist.

    Returns:
        Sentences that offer the closest known name, if one is close, and list them all.
    """
    names = sorted(known)
    folded = {candidate.lower(): candidate for candidate in names}
    guess = get_close_matches(name.lower(), folded, n=1)
    hint = f"Did you mean {folded[guess[0]]!r}? " if guess else ""
    return f"{hint}Known: {', '.join(names) or 'none'}."


class CoveyError(Exception):
    """The base of every covey error.

    Attributes:
        suggestions: Names that the caller may have meant. Most errors have none.
    """

    suggestions: Sequence[str] = ()


class ConfigError(CoveyError):
    """A fleet file, an agent's definition or an option is wrong."""


class InvalidName(CoveyError, ValueError):
    """A name that cannot be part of a subject."""


class InvalidPayload(CoveyError, ValueError):
    """A value that is not JSON, or does not fit the declared type."""


class InvalidEnvelope(CoveyError):
    """A peer sent something that is not an envelope."""


class LimitExceeded(CoveyError):
    """Something is past one of covey's limits. The message names `what`, and gives the `remedy`.

    Attributes:
        size: The size or count that was refused.
        limit: The most that is allowed, in the same unit.
    """

    def __init__(self, what: str, *, size: int, limit: int, remedy: str) -> None:
        self.size, self.limit = size, limit
        super().__init__(f"{what} is {size:,}; the limit is {limit:,}. {remedy}")


class BusError(CoveyError):
    """The NATS server is unreachable, unsuitable, or refused an operation."""


class StorageFull(BusError):
    """JetStream has no room for a write."""


class Conflict(CoveyError):
    """A compare-and-set write lost to another writer."""


class LaunchError(CoveyError):
    """An agent or the private server did not start."""


class UnknownTarget(CoveyError, LookupError):
    """The fleet has no role or member of that name.

    Attributes:
        target: The name that was asked for.
        known: The names that the fleet has, sorted.
    """

    def __init__(self, target: str, known: Iterable[str]) -> None:
        self.target, self.known = target, sorted(known)
        super().__init__(f"No role or member is named {target!r}. {suggest(target, self.known)}")


class UnknownMethod(CoveyError, LookupError):
    """The target has no handler, listener or reducer of that name. `what` says which was sought.

    Attributes:
        target: The role or member that was asked.
        method: The name that it lacks.
        known: The names that it offers, sorted.
    """

    def __init__(
        self, target: str, method: str, known: Iterable[str], what: str = "method"
    ) -> None:
        self.target, self.method, self.known = target, method, sorted(known)
        super().__init__(f"{target} has no {what} {method!r}. {suggest(method, self.known)}")


class UnknownActor(CoveyError, LookupError):
    """No turn has committed on a key, or its actor was deleted.

    Attributes:
        role: The role that was asked.
        key: The key that has no actor.
    """

    def __init__(self, role: str, key: str) -> None:
        self.role, self.key = role, key
        super().__init__(f"{role} has no actor {key!r:.80}. `covey actors list {role}` shows them.")


class ActorMismatch(CoveyError):
    """An actor's stored state does not fit its agent's present class. It is left as it was."""


class RemoteError(CoveyError):
    """A handler raised an exception in another agent.

    Attributes:
        member: The id of the replica that ran the handler.
        type_name: The name of the original exception's class.
        message: The original exception's message.
        traceback: The original traceback as text, which may be empty.
        suggestions: The original's, if it was a covey error.
    """

    def __init__(
        self,
        *,
        member: str,
        type_name: str,
        message: str,
        traceback: str = "",
        suggestions: Sequence[str] = (),
    ) -> None:
        self.member, self.type_name, self.suggestions = member, type_name, suggestions
        self.message, self.traceback = message, traceback
        super().__init__(f"{member} raised {type_name}: {message}")
        if traceback:
            self.add_note(f"\nOn {member}:\n{traceback.rstrip()}")


class Escaped(CoveyError):
    """Users' code raised what cannot be passed on, such as SystemExit. That is the `__cause__`."""

    def __init__(self, what: str, type_name: str, message: str) -> None:
        self.type_name, self.message = type_name, message
        remedy = (
            "It awaited something that was cancelled. Catch the CancelledError there, or do not "
            "cancel what it waits for."
            if type_name == "CancelledError"
            else "Raise an ordinary exception there instead."
        )
        super().__init__(f"{what} raised {type_name}({message}). {remedy}")


class CallTimeout(CoveyError, TimeoutError):
    """No answer came within the time limit."""


class OutcomeUnknown(CoveyError):
    """An at-most-once handler may or may not have run."""


class StreamInterrupted(CoveyError):
    """A stream's producer was lost after some chunks had arrived."""


class CrashLimit(CoveyError):
    """Several agents died while running the same work, so it is not tried again (a poison task).

    Attributes:
        members: The ids of the agents that died.
    """

    def __init__(self, work: str, members: Sequence[str]) -> None:
        self.members = list(members)
        super().__init__(
            f"{work} was running on {len(members)} agents as they died ({', '.join(members)}), "
            "so it is not tried again. Look in their logs for what this input does to them."
        )


class Deadlock(CoveyError):
    """Agents wait on each other, and none has a free slot."""


def check_limit(limit: int) -> None:
    """For the size of a page or of a window."""
    if limit < 1:
        raise ConfigError(f"The limit is {limit}. Give 1 or more.")
