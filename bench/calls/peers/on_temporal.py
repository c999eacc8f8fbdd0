"""Temporal at its quickest: a standalone activity, on the in-memory development server."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import AsyncIterator
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import Worker

from covey.bench.calls.peers import FOR_EVER, Call, PeerWork, perform

_HEARTBEAT_TIMEOUT = 2


@activity.defn
async def echo(work: PeerWork) -> PeerWork:
    done = asyncio.ensure_future(perform(work))
    while (await asyncio.wait([done], timeout=_HEARTBEAT_TIMEOUT / 4))[1]:
        activity.heartbeat()
    return done.result()


async def host(address: str) -> object:
    ip, _, port = address.partition(":")
    server = await asyncio.create_subprocess_exec(
        *("temporal", "server", "start-dev", "--headless", "--ip", ip, "--port", port),
        stdout=asyncio.subprocess.PIPE,
        env={**os.environ, "TEMPORAL_VERSION_CHECK_DISABLED": "1"},  # or it would call its makers
    )
    assert server.stdout
    await server.stdout.readline()  # its banner comes once it listens
    return server


async def serve(address: str) -> object:
    worker = Worker(await Client.connect(address), task_queue="echo", activities=[echo])
    return asyncio.create_task(worker.run())


@contextlib.asynccontextmanager
async def client(address: str) -> AsyncIterator[Call]:
    temporal = await Client.connect(address)
    yield lambda work: temporal.execute_activity(
        echo,
        work,
        id=uuid.uuid4().hex,
        task_queue="echo",
        start_to_close_timeout=timedelta(seconds=FOR_EVER),
        heartbeat_timeout=timedelta(seconds=_HEARTBEAT_TIMEOUT),
        retry_policy=RetryPolicy(initial_interval=timedelta(milliseconds=10)),
    )
