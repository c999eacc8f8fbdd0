"""Users' code can fail only its own work.

Handlers, nodes, reducers, tools, voters and hooks all run under this module. Left alone, their
`sys.exit()` would end the process, a stray CancelledError would look like a shutdown, and a broken
`__str__` would raise again inside the code that reports it.

    try:
        with Guard("The tool 'search'"):
            return await tool()
    except Exception as error:
        report(*describe(error))
        release(error)
"""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from covey.protocol.envelope import Failure
from covey.protocol.errors import Escaped, RemoteError
from covey.protocol.tracebacks import UNPRINTABLE, message_of

_ctrl_c_raises = True


def ignore_keyboard_interrupts() -> None:
    """For a process that handles SIGINT itself, where only users' code can raise one."""
    global _ctrl_c_raises
    _ctrl_c_raises = False


def is_shutdown(error: BaseException) -> bool:
    """Whether `error` is a request from outside to stop, and not a fault of the running code."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        return task is not None and task.cancelling() > 0
    if isinstance(error, KeyboardInterrupt):
        return _ctrl_c_raises and threading.current_thread() is threading.main_thread()
    return isinstance(error, GeneratorExit)


class Guard:
    """Lets only an Exception, a shutdown or a `passing` kind out. Anything else becomes Escaped.

    It must be inside the task that runs the code, because asyncio stops its whole loop when a
    task ends with SystemExit. It holds no state, so one Guard can serve many calls at once.
    """

    __slots__ = ("_passing", "_what")

    def __init__(self, what: str, passing: tuple[type[BaseException], ...] = ()) -> None:
        self._what, self._passing = what, passing

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None or isinstance(error, (Exception, *self._passing)) or is_shutdown(error):
            return
        if isinstance(error, BaseExceptionGroup) and error.subgroup(self._passing):
            return
        raise Escaped(self._what, *describe(error)) from error


async def guarded(
    what: str, call: Callable[[], Any], passing: tuple[type[BaseException], ...] = ()
) -> Any:
    """The result of `call`, awaited if need be. Whatever error comes out can also be printed."""
    with Guard(what, passing):
        try:
            result = call()
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            if message_of(error) == UNPRINTABLE:
                raise Escaped(what, *describe(error)) from error
            raise


def outlast_exits(run_loop: Callable[[], object]) -> None:
    """Run an event loop, and run it on when a task that users' code started calls `sys.exit()`.

    asyncio stops the loop for that, but also hands the error to whoever awaits the task.
    """
    while True:
        try:
            run_loop()
            return
        except (SystemExit, KeyboardInterrupt) as error:
            if is_shutdown(error):
                raise
            logging.getLogger("covey").warning(
                "A task or callback raised %s(%s).", *describe(error)
            )


def failure_of(error: BaseException, *, raised: bool) -> Failure:
    """Like `Failure.of`, but it also copes with an error whose traceback cannot be formatted."""
    try:
        return Failure.of(error, raised=raised)
    except Exception:
        return Failure(type(error).__name__, message_of(error)[:1000])


def describe(error: BaseException) -> tuple[str, str]:
    """Give an error's type name and message, or those of the original if it wraps another."""
    if isinstance(error, Escaped | RemoteError):
        return error.type_name, error.message
    return type(error).__name__, message_of(error)


def release(error: BaseException) -> None:
    """Let go of the frames, and so the locals, that `error` and its causes passed through.

    An error and its frames often form a cycle, which would keep a failed call's data until the
    next full collection. Format the traceback first, since this removes it.
    """
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        if (link := pending.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        pending += link.__cause__, link.__context__
        if isinstance(link, BaseExceptionGroup):
            pending += link.exceptions
        # Clearing the frames instead would close any suspended coroutine among them.
        BaseException.with_traceback(link, None)
