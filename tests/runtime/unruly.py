"""An agent whose handlers do what users' code should not."""

import asyncio
import os
import subprocess
import sys

from covey.runtime import Agent

unruly = Agent("unruly")


class Unprintable(Exception):
    def __str__(self):
        raise ValueError("no text")


class Lookup(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


FAULTS = {
    kind.__name__: kind
    for kind in (SystemExit, asyncio.CancelledError, Unprintable, Lookup, BaseException)
}
ALL_FAULTS = {**FAULTS, "KeyboardInterrupt": KeyboardInterrupt, "GeneratorExit": GeneratorExit}


@unruly.handler
async def fail(kind: str):
    raise ALL_FAULTS[kind]


@unruly.handler
def fail_in_thread(kind: str):
    raise ALL_FAULTS[kind]


@unruly.handler
async def fail_in_subtask(kind: str):
    await asyncio.create_task(fail(kind))


@unruly.handler
def start_children() -> list[int]:
    sleep = [sys.executable, "-c", "import time; time.sleep(60)"]
    children = [
        subprocess.Popen(sleep, env={}),
        subprocess.Popen(sleep, start_new_session=True),
    ]
    grandchild = subprocess.check_output("sleep 60 >/dev/null & echo $!", shell=True)
    return [int(grandchild), *(child.pid for child in children)]


@unruly.handler
async def pid() -> int:
    return os.getpid()
