"""The other processes: two agents, and a gateway beside an empty Starlette application."""

import asyncio
import socket
import sys
import time
from typing import Any, TypedDict

import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from covey.agents.chat import TextWritten
from covey.gateway import serve
from covey.gateway.server import tune_gc
from covey.gateway.settings import LOOPBACK
from covey.runtime import Agent, connect
from covey.workflows import START, StateGraph, get_stream_writer

mirror = Agent("mirror")


@mirror.handler
async def echo(value: Any) -> Any:
    return value


class Speech(TypedDict):
    tokens: int
    pause: float


async def speak(speech: Speech) -> None:
    """Write tokens whose text is the time of writing, by a clock that all processes share."""
    write = get_stream_writer()
    for at in range(speech["tokens"]):
        await asyncio.sleep(speech["pause"])
        write(TextWritten("m", at, str(time.monotonic()), agent="speaker"))


def speaker() -> Agent:
    return StateGraph(Speech).add_node(speak).add_edge(START, "speak").compile().as_agent("speaker")


async def _empty(request: Request) -> Response:
    return Response(b"null", media_type="application/json")


async def _host() -> None:
    """Prints its two addresses, and serves until its standard input closes."""
    app, listener = Starlette(routes=[Route("/", _empty)]), socket.create_server((LOOPBACK, 0))
    quiet: Any = {"log_config": None, "access_log": False}
    plain = uvicorn.Server(uvicorn.Config(app, proxy_headers=False, server_header=False, **quiet))
    beside = asyncio.create_task(plain.serve([listener]))
    async with connect() as fleet, serve(fleet, port=0) as serving:
        tune_gc()
        print(serving.url, f"http://{LOOPBACK}:{listener.getsockname()[1]}", flush=True)
        await asyncio.to_thread(sys.stdin.read)
    plain.should_exit = True
    await beside


if __name__ == "__main__":
    uvloop.run(_host())
