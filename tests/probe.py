"""An agent whose handlers misbehave on request. Each notes what it does in a journal."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from covey.runtime import Agent, Context
from covey.runtime.observability import vitals
from covey.runtime.worker import worker
from tests.support import Journal

probe = Agent("probe")


@dataclass
class Work:
    journal: str
    seconds: float = 0
    until: str = ""  # a file whose appearance ends the wait

    def note(self, event, ctx):
        Journal(self.journal).write(
            event, member=ctx.fleet.id, attempt=ctx.attempt, key=ctx.idempotency_key
        )

    async def wait(self):
        await asyncio.sleep(self.seconds)
        while self.until and not Path(self.until).exists():
            await asyncio.sleep(0.01)


@probe.handler
async def echo(payload):
    return payload


@probe.handler
async def who(ctx: Context):
    return ctx.fleet.id


@probe.handler
async def say(text: str):
    print(text)


@probe.handler
async def spawn():
    return subprocess.Popen(["sleep", "600"]).pid


@probe.handler
async def work(work: Work, ctx: Context):
    work.note("start", ctx)
    try:
        await work.wait()
    except asyncio.CancelledError:
        work.note("cancelled", ctx)
        raise
    work.note("finish", ctx)
    return {"member": ctx.fleet.id, "attempt": ctx.attempt}


probe.handler(work, name="work_once", at_most_once=True)


@probe.handler
async def work_through(order: tuple[str, Work], ctx: Context):
    target, work = order
    work.note("outer", ctx)
    await asyncio.sleep(work.seconds)
    return await ctx.fleet.call(target, "work", work)


@probe.handler
async def tally(work: Work, ctx: Context):
    work.note("start", ctx)
    await work.wait()
    return [ctx.fleet.id]


@probe.reducer
def concatenate(a: list[str], b: list[str]):
    return a + b


@probe.on("news")
async def hear(work: Work, ctx: Context):
    work.note("heard", ctx)


@probe.handler
async def count(work: Work, ctx: Context):
    work.note("start", ctx)
    for number in range(3):
        yield number
    await work.wait()
    for number in range(3, 2000):
        yield number


@probe.handler
async def block_loop(work: Work, ctx: Context):
    work.note("start", ctx)
    time.sleep(work.seconds)


@probe.handler
async def block_loop_in_subtask(work: Work, ctx: Context):
    await asyncio.gather(block_loop(work, ctx))


@probe.handler
async def block_loop_later(limit: float):
    worker.STALL_LIMIT, vitals.LAG_SHOWS_FOR = limit, 0
    asyncio.get_running_loop().call_later(0.1, time.sleep, 600)


@probe.handler
def fork_and_terminate():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
    child.start()
    child.terminate()
    child.join()
    return child.exitcode


@probe.handler
async def hold_gil_idle(work: Work, ctx: Context):
    work.note("start", ctx)
    ctypes.PyDLL(None).sleep(int(work.seconds))


@probe.handler
async def hold_gil_computing(work: Work, ctx: Context):
    began = time.process_time()
    sum(range(3_000_000))
    rounds = int(3_000_000 * work.seconds / (time.process_time() - began))
    work.note("start", ctx)
    sum(range(rounds))


@probe.handler
async def hold_gil_repeatedly(work: Work, ctx: Context):
    work.note("start", ctx)
    for _ in range(int(work.seconds / 0.9)):
        ctypes.PyDLL(None).usleep(900_000)


@probe.handler
async def burn(work: Work, ctx: Context):
    work.note("start", ctx)
    end = time.monotonic() + work.seconds
    while time.monotonic() < end:
        pass


@probe.handler
def sleep_in_thread(work: Work, ctx: Context):
    work.note("start", ctx)
    time.sleep(work.seconds)


@probe.handler
async def ignore_cancellation(work: Work, ctx: Context):
    while True:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            work.note("ignored", ctx)


@probe.handler
async def poison(work: Work, ctx: Context):
    work.note("poison", ctx)
    await work.wait()
    os.kill(os.getpid(), signal.SIGKILL)


@probe.on("break")
async def break_background(ctx: Context):
    await asyncio.sleep(0.1)
    ctx.state.broken.set()


@probe.on_start
async def prepare(ctx: Context):
    ctx.state.broken = asyncio.Event()


@probe.background
async def fragile(ctx: Context):
    await ctx.state.broken.wait()
    raise RuntimeError("broken on request")
