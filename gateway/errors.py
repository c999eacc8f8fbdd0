"""Errors as callers see them: a status, a type and a message, and never a traceback."""

import logging

from msgspec import Struct

from covey import protocol, workflows
from covey.consensus import AlreadyConfirmed
from covey.protocol import ConfigError, CoveyError
from covey.protocol.errors import Escaped
from covey.runtime.durable.errors import TaskCancelled, TaskIdInUse

log = logging.getLogger("covey.gateway")


class Refusal(CoveyError):
    """The gateway itself turns a request down."""

    status = 400

    def headers(self) -> list[tuple[bytes, bytes]]:
        return []


class Unauthenticated(Refusal):
    status = 401

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"www-authenticate", b"Bearer")]


class Forbidden(Refusal):
    status = 403


class NotFound(Refusal):
    status = 404


class WrongMethod(Refusal):
    status = 405

    def __init__(self, method: str, allowed: list[str]) -> None:
        self.allowed = ", ".join(allowed)
        super().__init__(f"This route does not take {method}. Use {self.allowed}.")

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"allow", self.allowed.encode())]


class ClientLeft(Refusal):
    """The client disconnected. No response is read, but metrics count it apart from faults."""

    status = 499


class Unavailable(Refusal):
    status = 503


class Problem(Struct, frozen=True, omit_defaults=True):
    """An error. If a handler or a node raised it, `type` is the name of that exception.

    `suggestions` are names that the caller may have meant.
    """

    type: str
    message: str
    status: int
    suggestions: tuple[str, ...] = ()

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        if not isinstance(error, CoveyError) or isinstance(error, Escaped):
            log.error("A request failed.", exc_info=error)
            return cls("InternalError", "The gateway failed. Its log has the cause.", 500)
        if isinstance(error, protocol.RemoteError | workflows.RunFailed):
            too_large = error.type_name == protocol.LimitExceeded.__name__  # a retry would not help
            return cls(
                error.type_name, error.message, 413 if too_large else 502, (*error.suggestions,)
            )
        return cls(type(error).__name__, str(error), _status_of(error))


class Failed(Struct, frozen=True):
    error: Problem


# The first row that matches gives the status. Any other error arose in the fleet, and is a 502.
_STATUSES: list[tuple[int, tuple[type[Exception], ...]]] = [
    (404, (LookupError,)),
    (409, (protocol.Conflict, AlreadyConfirmed, TaskCancelled, TaskIdInUse)),
    (409, (workflows.InvalidAnswer, workflows.RunCancelled, workflows.ThreadTaken)),
    (413, (protocol.LimitExceeded,)),
    (422, (ValueError, ConfigError, workflows.InvalidUpdateError)),
    (504, (TimeoutError,)),
    (507, (protocol.StorageFull,)),
    (503, (protocol.BusError,)),
]


def _status_of(error: CoveyError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return next((status for status, kinds in _STATUSES if isinstance(error, kinds)), 502)


def closing() -> Unavailable:
    return Unavailable("This gateway is closing. Connect again; runs and tasks carry on.")
