"""Runs a launcher as a program's main job, until it is signalled."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from covey.protocol import BusError
from covey.runtime.core.services import first_of
from covey.runtime.launcher.launcher import Launcher


async def until_signalled(
    running: AbstractAsyncContextManager[Launcher], on_ready: Callable[[Launcher], None]
) -> None:
    """The first Ctrl-C or SIGTERM drains; a second, or one during start-up, stops at once."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    stop_requested: asyncio.Future[None] = loop.create_future()
    launcher: Launcher | None = None

    def signalled() -> None:
        if launcher is None:
            task.cancel()
        elif stop_requested.done():
            launcher.replicas.kill()
        else:
            launcher.say("covey", "draining; signal again to stop at once")
            stop_requested.set_result(None)

    for signum in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signum, signalled)
    try:
        async with running as launcher:
            on_ready(launcher)
            await first_of(stop_requested, failure := launcher.node.services.failure)
    except asyncio.CancelledError:
        return
    if failure.done():
        raise BusError(f"The launcher failed: {failure.result()}")
