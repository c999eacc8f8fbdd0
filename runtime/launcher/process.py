"""The main of an agent's process. Its launcher writes one Assignment to its standard input."""

import asyncio
import gc
import os
import signal
import socket
import sys
from functools import partial

import msgspec
import uvloop

from covey.protocol import Member
from covey.protocol.guard import ignore_keyboard_interrupts, outlast_exits
from covey.protocol.tracebacks import users_traceback
from covey.runtime.bus.access import Access
from covey.runtime.client.home import FleetAddress
from covey.runtime.connecting import own_fleet
from covey.runtime.core.services import log
from covey.runtime.launcher.loading import Source, code_version, load
from covey.runtime.membership.joining import open_node
from covey.runtime.observability import logs
from covey.runtime.observability.tracing import tracer_for
from covey.runtime.observability.vitals import Vitals
from covey.runtime.worker.agent import Agent
from covey.runtime.worker.worker import Worker

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Assignment(msgspec.Struct):
    source: Source
    access: Access
    fleet: str
    member: Member
    drain_timeout: float


async def work(agent: Agent, assignment: Assignment, ticks: int) -> int:
    member = msgspec.structs.replace(
        assignment.member, code_version=code_version(assignment.source)
    )
    async with open_node(assignment.access, assignment.fleet, member.id, tracer=tracer_for) as node:
        worker = Worker(agent, node, member, Vitals, ticks=ticks)
        failure = node.services.failure
        failure.add_done_callback(lambda _: _exit(1))
        async with worker.serving():
            told = asyncio.Event()
            for signum in _STOP_SIGNALS:
                node.services.loop.add_signal_handler(signum, told.set)
            ignore_keyboard_interrupts()
            worker.unfit.add_done_callback(lambda _: told.set())
            await told.wait()
            if worker.unfit.done():
                log.error("Draining to be replaced, because %s.", worker.unfit.result())
            await worker.drain(assignment.drain_timeout)
    if node.tracer:
        node.tracer.flush()
    return int(worker.unfit.done())


def _exit(status: int) -> None:
    """Without waiting for threads, since a handler may be stuck in one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _keep_signals_from_forks() -> None:
    """A fork would hand its signals to this process's loop: ending a Pool would end the agent."""
    release = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        release()

    hold = partial(signal.pthread_sigmask, signal.SIG_BLOCK, _STOP_SIGNALS)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=reset)


def _debug_through(door: int | None, member: str) -> None:
    """Make `breakpoint()` use the launcher's terminal, unless PYTHONBREAKPOINT says otherwise."""
    if os.environ.get("PYTHONBREAKPOINT") or sys.breakpointhook is not sys.__breakpointhook__:
        return
    terminal = None if door is None else socket.socket(fileno=door)

    def stop(*, header: str | None = None, **_: object) -> None:
        if terminal is None:
            log.warning("breakpoint() was skipped. For a debugger, run the fleet with `covey up`.")
            return
        from covey.runtime.launcher.remote_pdb import for_this_thread

        pdb = for_this_thread(terminal, member)
        if header:
            pdb.message(header)
        pdb.set_trace(sys._getframe(1))

    sys.breakpointhook = stop


def main(ticks: int, debugger_door: int | None = None) -> None:
    """`ticks` is a pipe to the launcher, for the heartbeat."""
    assignment = msgspec.json.decode(sys.stdin.buffer.read(), type=Assignment)
    own_fleet.append(FleetAddress(assignment.access, assignment.fleet))
    _keep_signals_from_forks()
    _debug_through(debugger_door, assignment.member.id)
    status = 1
    try:
        agent = load(assignment.source)
        logs.configure(assignment.member.id)
        # What has been imported lives for ever, and requests leave few cycles behind.
        gc.freeze()
        gc.set_threshold(10_000)
        loop = uvloop.new_event_loop()
        working = loop.create_task(work(agent, assignment, ticks))
        outlast_exits(lambda: working.done() or loop.run_until_complete(working))
        status = working.result()
    except BaseException as error:
        sys.stderr.write(users_traceback(error))
    _exit(status)
