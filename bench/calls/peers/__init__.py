"""The same echo service on each peer. A module has `serve(url)` and `client(url)`.

Nothing here imports covey's runtime, so a peer's memory and start-up time are its own.
"""

import asyncio
import importlib
import os
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import uvloop

TEXT = "x" * 200
# Longer than any benchmark waits.
FOR_EVER = 3600

Call = Callable[["PeerWork"], Awaitable[object]]


@dataclass
class PeerWork:
    text: str
    journal: str = ""


async def perform(work: PeerWork) -> PeerWork:
    """Echo; or with a journal, note who started and when, and never finish."""
    if work.journal:
        with Path(work.journal).open("a") as journal:
            journal.write(f"{os.getpid()} {time.monotonic()}\n")
        await asyncio.sleep(FOR_EVER)
    return work


def main() -> None:
    module, _, function = sys.argv[1].partition(":")

    async def serve(url: str) -> None:
        service = await getattr(importlib.import_module(f"{__name__}.{module}"), function)(url)
        print("ready", flush=True)
        await asyncio.sleep(FOR_EVER, service)

    uvloop.run(serve(sys.stdin.read()))
