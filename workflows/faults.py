"""Keeps a failure in users' code, such as `sys.exit()`, from affecting other runs."""

import asyncio
from contextlib import suppress
from types import TracebackType

from covey.protocol.guard import Guard, is_shutdown
from covey.workflows.errors import GraphInterrupt, Unwinding, WorkflowError


class UserCodeGuard:
    """Runs users' code under the handlers' guard. A pause or a Command to a parent passes."""

    __slots__ = ("_what",)

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None or isinstance(error, Exception | Unwinding):
            return
        if isinstance(error, asyncio.CancelledError) and not is_shutdown(error):
            raise WorkflowError(
                f"{self._what} awaited something that was cancelled. Catch the "
                "CancelledError there, or do not cancel what it waits for."
            ) from error
        Guard(self._what, (GraphInterrupt,)).__exit__(kind, error, trace)


def add_note(error: BaseException, note: str) -> None:
    with suppress(AttributeError, TypeError):  # An exception that is frozen takes no note.
        error.add_note(note)
