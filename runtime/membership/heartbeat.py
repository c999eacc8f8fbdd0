"""An agent's heartbeat, on a thread and a connection of its own, out of its handlers' way."""

import asyncio
import contextlib
import os
import struct
from collections.abc import Callable
from functools import partial

from covey.protocol import Envelope, Subjects, encode_envelopes
from covey.protocol.payloads import NULL
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.transport import BusMessage
from covey.runtime.membership.commands import Commands
from covey.runtime.membership.detector import BEAT_EVERY
from covey.runtime.membership.registry import Registry
from covey.runtime.membership.watcher import Watcher

TICK = struct.Struct("d")


class Heartbeat:
    """`check` runs on the heartbeat's thread at every beat; `ticks` is a pipe to the launcher."""

    def __init__(
        self,
        main: Connection,
        subjects: Subjects,
        me: str,
        registry: Registry,
        check: Callable[[float], None],
        ticks: int | None,
    ) -> None:
        self._main, self._subjects, self._me = main, subjects, me
        self._registry, self._check, self._ticks = registry, check, ticks
        self._on_main_loop = asyncio.get_running_loop().call_soon_threadsafe
        # These commands are answered even while the main loop is blocked.
        self.commands = Commands()
        self._ids = main.services.system.ids()
        self._thread = main.services.system.side_loop("covey-heartbeat")
        self._exits = contextlib.AsyncExitStack()

    async def start(self) -> None:
        await self._thread.run(self._start())

    async def stop(self) -> None:
        await self._thread.run(self._exits.aclose())
        self._thread.stop()

    async def _start(self) -> None:
        main = self._main
        connection = await self._exits.enter_async_context(main.secondary(f"{self._me} pulse"))
        connection.services.failure.add_done_callback(
            lambda failed: self._on_main_loop(main.services.fail, failed.result())
        )
        await connection.subscribe(
            self._subjects.probe(self._me), partial(self._answer, connection)
        )
        dispatch = partial(self.commands.dispatch, connection)
        for name in self.commands:
            await connection.subscribe(self._subjects.control(self._me, name), dispatch)
        connection.services.start(partial(self._beat, connection))

    def _answer(self, connection: Connection, probe: BusMessage) -> None:
        if probe.reply:
            connection.publish(probe.reply)

    async def _beat(self, connection: Connection) -> None:
        def behind(sequence: int) -> None:
            self._on_main_loop(self._registry.catch_up, sequence)

        watcher = Watcher(connection, self._subjects, self._me, self._registry, behind)
        subject, clock = self._subjects.beat(self._me), connection.services.clock
        while True:
            began, stamp = clock.monotonic(), clock.wall()
            beat = Envelope(self._me, "*", "heartbeat", NULL, stamp, next(self._ids))
            beat.seq = self._registry.view.sequence
            connection.publish(subject, encode_envelopes([beat]))
            # A tick tells the launcher that the beat begun at that time has left the process,
            # which takes two turns of the loop.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            if self._ticks is not None:
                with contextlib.suppress(BlockingIOError):
                    os.write(self._ticks, TICK.pack(began))
            self._check(began)
            # Beats must share the work's fate when one server is cut off from its cluster.
            if self._main.server not in ("", connection.server):
                connection.move(off=connection.server)
            await watcher.rest_until(began + BEAT_EVERY)
