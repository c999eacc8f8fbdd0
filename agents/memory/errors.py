"""What graph memory raises."""

from collections.abc import Sequence

from covey.protocol import CoveyError


class InvalidFact(CoveyError, ValueError):
    """A fact, entity or relation that cannot be stored. Nothing of its change was written."""


class InvalidQuery(CoveyError, ValueError):
    """A query that cannot be run."""


class UnknownEntity(CoveyError):
    """A query starts from nothing that memory holds.

    The `message` says what was sought, and `suggestions` are names that come close.
    """

    def __init__(self, message: str, suggestions: Sequence[str] = ()) -> None:
        self.suggestions = suggestions
        hint = f" Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
        super().__init__(message + hint)


class AmbiguousEntity(CoveyError):
    """The alias `mention` may mean any of `candidates`, and the context does not say which."""

    def __init__(self, mention: str, candidates: Sequence[str]) -> None:
        self.mention = mention
        self.candidates = self.suggestions = candidates
        super().__init__(
            f"{mention!r} may mean {' or '.join(map(repr, candidates))}, and the context does not "
            "say which. Use one of those names, or give more context."
        )
