"""Tracebacks that begin in the user's own code."""

import sys
import traceback

from covey.protocol.errors import CoveyError

UNPRINTABLE = "<exception str() failed>"
_MACHINERY = {"covey", "uvloop", *sys.stdlib_module_names}


def message_of(error: BaseException) -> str:
    """`str(error)`, even if its `__str__` is broken, and fit to be encoded."""
    try:
        return str(error).encode(errors="backslashreplace").decode()
    except BaseException:
        return UNPRINTABLE


def users_traceback(error: BaseException) -> str:
    """Format a traceback without its leading frames in covey and the standard library."""
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _MACHINERY:
        start = start.tb_next
    explains_itself = not start and isinstance(error, CoveyError | SyntaxError)
    if not start and not explains_itself:  # covey's own fault, so its frames matter
        start = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, start, chain=not explains_itself))
